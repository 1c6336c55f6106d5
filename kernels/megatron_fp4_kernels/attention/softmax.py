"""The online softmax, and the reduction order that every forward attention kernel keeps.

Keys are divided into blocks of KEY_BLOCK and segments of KEY_SEGMENT, both at fixed absolute
positions. A row starts each segment from an empty state and accumulates the segment's blocks in
ascending order, and one warp sums the whole row. The segments' states are then merged in ascending
order. This is split-KV with splits that never move. A fully masked block or segment leaves the
state unchanged. So a row's bits do not depend on the other rows of its tile, on where its keys are
stored, or on which program computed which segment.

A state is the tuple `(acc, row_max, row_sum)`, in FP32. `acc` [rows, D] is the sum of the values,
each weighted by 2 ** (score - row_max), and `row_sum` [rows] is the sum of those weights. SCALE is
the softmax scale times log2(e), so that exp2 can replace exp.
"""

import triton
import triton.language as tl

# The `row_max` of an empty state. It is finite, so that two empty states merge without a NaN.
EMPTY_MAX = tl.constexpr(-1e30)


@triton.jit
def empty_state(ROWS: tl.constexpr, D: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    row_max = tl.full((ROWS,), EMPTY_MAX, tl.float32)
    return tl.zeros((ROWS, D), tl.float32), row_max, tl.zeros((ROWS,), tl.float32)


@triton.jit
def softmax_step(
    row_max: tl.tensor, row_sum: tl.tensor, scores: tl.tensor, SCALE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Take one online softmax step over the unscaled `scores` [rows, keys] FP32.

    Returns the unnormalised probabilities [rows, keys], the factor [rows] by which to rescale
    `acc`, and the new `row_max` and `row_sum`.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
    probs = tl.exp2(tl.fma(scores, SCALE, -new_max[:, None]))
    rescale = tl.exp2(row_max - new_max)
    return probs, rescale, new_max, tl.fma(row_sum, rescale, tl.sum(probs, 1))


@triton.jit
def accumulate_block(
    state: tl.tuple, scores: tl.tensor, v: tl.tensor, SCALE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a block of keys to `state`, given unscaled `scores` [rows, keys] and `v` [keys, D]."""
    probs, rescale, row_max, row_sum = softmax_step(state[1], state[2], scores, SCALE)
    return tl.dot(probs.to(tl.bfloat16), v, state[0] * rescale[:, None]), row_max, row_sum


@triton.jit
def merge_statistics(
    row_max: tl.tensor, row_sum: tl.tensor, later_max: tl.tensor, later_sum: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return two states' merged maximum and sum, and the factors that rescale their `acc`s."""
    new_max = tl.maximum(row_max, later_max)
    old_factor, new_factor = tl.exp2(row_max - new_max), tl.exp2(later_max - new_max)
    return (
        new_max,
        tl.fma(later_sum, new_factor, row_sum * old_factor),
        old_factor,
        new_factor,
    )


@triton.jit
def merge_segment(state: tl.tuple, segment: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Merge the next `segment`'s state into the `state` of all the segments before it."""
    row_max, row_sum, old_factor, new_factor = merge_statistics(
        state[1], state[2], segment[1], segment[2]
    )
    return (
        tl.fma(segment[0], new_factor[:, None], state[0] * old_factor[:, None]),
        row_max,
        row_sum,
    )
