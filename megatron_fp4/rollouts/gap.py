"""Measure the gap between the learner's log-probs and the sampler's."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megatron_fp4.parallel import world
from megatron_fp4.rollouts.record import Floats, Rollout

Gaps = NDArray[np.float64]


def logprob_gaps(rollouts: Sequence[Rollout], learned: Sequence[ArrayLike]) -> Gaps:
    """Return learner minus sampler for all sampled tokens: [sampled tokens] float64.

    learned: the learner's log-probs for each rollout, [response tokens]. The subtraction is in
        float64, so a gap is zero only if the two values are equal.
    """
    return np.concatenate([_gaps(*pair) for pair in zip(rollouts, learned, strict=True)])


def merged_gaps(rollouts: Sequence[Rollout], learned: Sequence[Floats]) -> Gaps:
    """Return the `logprob_gaps` of all ranks' rollouts, on every rank.

    Each rank's `learned` is empty for the rollouts that other ranks scored. If a rollout's gaps are
    all zero, only their count is sent.
    """
    own = {i: _gaps(rollouts[i], row) for i, row in enumerate(learned) if len(row)}
    parts = world.merge({i: gaps if gaps.any() else len(gaps) for i, gaps in own.items()})
    assert len(parts) == len(rollouts), "Some rollouts were not scored."
    return np.concatenate([np.zeros(part) if isinstance(part, int) else part for part in parts])


def mismatch_metrics(gaps: Gaps) -> dict[str, float]:
    return {
        "mismatch/max_abs": float(np.abs(gaps).max()),
        "mismatch/mean_abs": float(np.abs(gaps).mean()),
        "mismatch/tokens": len(gaps),
    }


def _gaps(rollout: Rollout, learned: ArrayLike) -> Gaps:
    return (np.asarray(learned, np.float64) - rollout.logprobs)[rollout.response_mask]
