"""Statistics of the log-prob gap, which is the learner's value minus the sampler's, in nats."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megatron_fp4.config.training import AlgorithmConfig
from megatron_fp4.rollouts.gap import logprob_gaps
from megatron_fp4.rollouts.record import Rollout

_POSITION_BINS = 16
_DECADES = range(-7, 2)
# Keeps the KL estimate finite when a file's log-probs have nothing to do with the model.
_MAX_LOG_RATIO = 80.0


@dataclass(frozen=True)
class PositionBin:
    """The mean absolute gap at response positions `first` to `last`, counted from 0."""

    first: int
    last: int
    tokens: int
    mean_abs: float


@dataclass(frozen=True)
class Gap:
    """The distribution of the gap over sampled tokens.

    A gap that is not finite counts in `differing`, `not_finite` and `past_clip`, and is left out of
    the other statistics.

    kl: the k3 estimate of KL(sampler ‖ learner).
    past_clip: the share of tokens whose importance ratio the gap alone puts outside the clip range.
    by_size: a histogram of the absolute gap, with a bin for 0 and one for each power of ten.
    """

    tokens: int
    differing: int
    not_finite: int
    mean: float
    mean_abs: float
    p99_abs: float
    p999_abs: float
    max_abs: float
    kl: float
    past_clip: float
    by_position: list[PositionBin]
    by_size: dict[str, int]


def measure_gap(
    rollouts: Sequence[Rollout], learner_logprobs: Sequence[ArrayLike], algorithm: AlgorithmConfig
) -> Gap:
    all_gaps = logprob_gaps(rollouts, learner_logprobs)
    positions = np.concatenate([np.flatnonzero(rollout.response_mask) for rollout in rollouts])
    is_finite = np.isfinite(all_gaps)
    gaps = all_gaps[is_finite] if is_finite.any() else np.zeros(1)
    abs_gaps, bounded = np.abs(gaps), gaps.clip(max=_MAX_LOG_RATIO)
    ratios = np.exp(all_gaps.clip(max=_MAX_LOG_RATIO))
    is_inside = (ratios >= 1 - algorithm.clip_low) & (ratios <= 1 + algorithm.clip_high)
    return Gap(
        tokens=len(all_gaps),
        differing=int(np.count_nonzero(all_gaps)),
        not_finite=int((~is_finite).sum()),
        mean=float(gaps.mean()),
        mean_abs=float(abs_gaps.mean()),
        p99_abs=float(np.quantile(abs_gaps, 0.99)),
        p999_abs=float(np.quantile(abs_gaps, 0.999)),
        max_abs=float(abs_gaps.max()),
        kl=float((np.expm1(bounded) - bounded).mean()),
        past_clip=float(1 - (is_inside & is_finite).mean()),
        by_position=_by_position(positions[is_finite], np.abs(all_gaps[is_finite])),
        by_size=_by_size(np.abs(all_gaps[is_finite])),
    )


def _by_position(positions: NDArray[np.int64], abs_gaps: NDArray[np.float64]) -> list[PositionBin]:
    width = int(positions.max(initial=0)) // _POSITION_BINS + 1
    masks = (positions // width == index for index in np.unique(positions // width))
    bins = ((positions[mask], abs_gaps[mask]) for mask in masks)
    return [PositionBin(int(at.min()), int(at.max()), len(at), float(g.mean())) for at, g in bins]


def _by_size(abs_gaps: NDArray[np.float64]) -> dict[str, int]:
    """Count gaps by power of ten. The first and last bins also take everything beyond them."""
    decades = np.floor(np.log10(abs_gaps[abs_gaps > 0])).clip(_DECADES[0], _DECADES[-1])
    counts = {f"1e{decade}": int((decades == decade).sum()) for decade in _DECADES}
    return {"0": int((abs_gaps == 0).sum()), **counts}
