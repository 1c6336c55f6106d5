"""Results before and after training, with 95% intervals from a paired bootstrap."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

_RESAMPLES = 10_000

# A statistic on the original sample, followed by its value on each bootstrap resample.
Estimates = NDArray[np.float64]


class Outcomes(NamedTuple):
    """For each prompt, whether a model was right. With several seeds, each is [seeds, prompts].

    free: in its greedy response.
    forced: when it could only pick among the prompt's choices, so that format plays no part.
    """

    free: ArrayLike
    forced: ArrayLike


def describe(arms: Mapping[str, tuple[Outcomes, Outcomes]]) -> str:
    """Return a Markdown table of each arm before and after, and how the first arm compares."""
    rows = [
        "| Arm | Before | After | Gain | Forced choice, before | After | Gain | Only format |",
        "|---|---|---|---|---|---|---|---|",
    ]
    finals = {}
    for name, (before, after) in arms.items():
        free, forced = ([_mean(old), _mean(new)] for old, new in zip(before, after, strict=True))
        gain, forced_gain = free[1] - free[0], forced[1] - forced[0]
        cells = [
            *map(_in_percent, (*free, gain, *forced, forced_gain)),
            _format_share(gain, forced_gain),
        ]
        rows.append(f"| {' | '.join([name, *cells])} |")
        finals[name] = free[1]
    first, *others = finals
    seeds, prompts = np.atleast_2d(arms[first][1].free).shape
    runs = "of one seed's runs" if seeds == 1 else f"and the {seeds} seeds"
    rows += ["", f"Percent, with 95% intervals over the {prompts:,} prompts {runs}."]
    for other in others:
        rows.append(
            f"After training, {first} minus {other}: {_in_percent(finals[first] - finals[other])}."
        )
    return "\n".join(rows)


def describe_kl(before: Sequence[float], after: Sequence[float], tokens: Sequence[int]) -> str:
    """Compare two models' KL for each token, given each sequence's sums and its `tokens`."""
    old, new = (_mean(sums) / _mean(tokens) for sums in (before, after))
    return (
        f"KL from the reference, in nats, on {sum(tokens):,} tokens of {len(tokens)} sequences: "
        f"{_with_interval(old, '.4f')} before, and {_with_interval(new, '.4f')} after.\n"
        f"It fell by {_in_percent(1 - new / old)} percent. The 95% intervals are over sequences."
    )


def _mean(values: ArrayLike) -> Estimates:
    """Bootstrap the mean of `values`, [prompts] or [seeds, prompts], over each axis.

    Every call draws the same resamples, so differences are paired.
    """
    table = np.atleast_2d(np.asarray(values, np.float64))
    seeds, prompts = table.shape
    generator = np.random.default_rng(0)
    by_seed = table[:, generator.integers(prompts, size=(_RESAMPLES, prompts))].mean(2)
    picked = generator.integers(seeds, size=(seeds, _RESAMPLES))
    return np.append(table.mean(), np.take_along_axis(by_seed, picked, 0).mean(0))


def _format_share(gain: Estimates, forced_gain: Estimates) -> str:
    """Return the share of the gain that is format alone, and vanishes under forced choice."""
    if _interval(gain)[0] <= 0:
        return "no clear gain"
    return _in_percent(1 - forced_gain[gain > 0] / gain[gain > 0])


def _interval(estimates: Estimates) -> Estimates:
    return np.quantile(estimates[1:], (0.025, 0.975))


def _in_percent(estimates: Estimates) -> str:
    return _with_interval(100 * estimates, ".1f")


def _with_interval(estimates: Estimates, form: str) -> str:
    low, high = _interval(estimates)
    return f"{estimates[0]:{form}} ({low:{form}} to {high:{form}})"
