"""A row sum with a fixed order, so that a fused kernel and a separate one give equal bits."""

import triton
import triton.language as tl


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def pairwise_sum(x: tl.tensor) -> tl.tensor:
    """Sum each row of `x` [rows, N] as a binary tree of neighbours. Every column gets the sum.

    The order of a plain `tl.sum` follows the register layout, which Triton chooses for each kernel.
    """
    LEVELS: tl.constexpr = _log2(x.shape[1])
    tree = tl.reshape(x, [x.shape[0]] + [2] * LEVELS)
    sums = tree
    for level in tl.static_range(LEVELS):
        sums = tl.sum(sums, LEVELS - level, keep_dims=True)
    # Returning to the shape of `x` keeps its layout. A smaller shape would cost conversions.
    return tl.reshape(tl.broadcast_to(sums, tree.shape), x.shape)
