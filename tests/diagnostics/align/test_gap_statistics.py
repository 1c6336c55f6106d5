import math

import pytest

from megatron_fp4.config.training import AlgorithmConfig
from megatron_fp4.diagnostics.align.gap_statistics import measure_gap
from megatron_fp4.rollouts.record import Rollout


def gap_of(*rows):
    rollouts = [Rollout([1], [2] * len(row), [-1.0] * len(row)) for row in rows]
    return measure_gap(rollouts, [[gap - 1 for gap in row] for row in rows], AlgorithmConfig())


def test_gap_statistics_match_a_worked_example():
    # The ratios are 1, 1.25, 0.5 and 2, and the clip range is 0.8 to 1.28.
    gap = gap_of([0, math.log(1.25), math.log(0.5)], [math.log(2)])
    assert (gap.tokens, gap.differing, gap.past_clip) == (4, 3, 0.5)
    assert gap.mean == pytest.approx(math.log(1.25) / 4)
    assert gap.mean_abs == pytest.approx(math.log(5) / 4)
    assert gap.max_abs == pytest.approx(math.log(2))
    assert gap.kl == pytest.approx((0.75 - math.log(1.25)) / 4)
    by_position = [bin_.mean_abs for bin_ in gap.by_position]
    assert by_position == pytest.approx([math.log(2) / 2, math.log(1.25), math.log(2)])
    assert {size: count for size, count in gap.by_size.items() if count} == {"0": 1, "1e-1": 3}


def test_a_non_finite_gap_counts_as_differing_and_is_left_out_of_the_mean():
    gap = gap_of([math.nan, -math.inf, 0.125, 0])
    assert (gap.differing, gap.not_finite, gap.past_clip, gap.mean_abs) == (3, 2, 0.5, 0.0625)
