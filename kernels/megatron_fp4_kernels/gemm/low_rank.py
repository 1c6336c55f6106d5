"""LoRA's arithmetic: merging two factors into a weight, and the factors' gradients."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..moe.combine import combine
from ..moe.grouping import Grouping
from ..runtime.kernel_path import uses_reference
from ..runtime.sizes import cdiv
from .grouped import input_gradient, weight_gradient
from .linear import add_linear_weight_gradient, linear_input_gradient

_TILE_ROWS, _TILE_COLUMNS = 32, 128
# The reference merges this many elements at a time, so that their sums stay in the CPU's cache.
_REFERENCE_BLOCK = 1 << 17
# The grouped GEMMs need a matrix's width to be a multiple of this.
_RANK_MULTIPLE = 16


def merge_factors(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> None:
    """Add `scale * b @ a` to `weight` [N, K] or [experts, N, K], in place. All are BF16.

    a: [rank, K] or [experts, rank, K].
    b: [N, rank] or [experts, N, rank].

    Reduction order: one FP32 sum over the rank ascending. It is multiplied by `scale`, added to the
    weight, and rounded to BF16. The products are exact and no tensor core is used, so every device
    gives the same bits, however the weight is sharded. A sum of zero keeps a weight of -0 as it is.
    """
    weight = weight.view(-1, *weight.shape[-2:])
    (experts, rows, columns), rank = weight.shape, b.shape[-1]
    a, b = a.expand(experts, rank, columns), b.expand(experts, rows, rank)
    if uses_reference(weight):
        for matrices in zip(weight, a.float(), b.float(), strict=True):
            _merge_reference(*matrices, scale)
        return
    grid = (cdiv(columns, _TILE_COLUMNS), cdiv(rows, _TILE_ROWS), experts)
    _merge[grid](
        weight, a, b, scale, a.stride(0), b.stride(0), rows, columns, rank,
        _TILE_ROWS, _TILE_COLUMNS, enable_fp_fusion=False,
    )  # fmt: skip


def linear_factor_gradients(x: Tensor, grad: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the FP32 gradients of `a` [rank, K] and `b` [N, rank] in `x @ (b @ a).T`.

    `x` is [rows, K] and `grad` [rows, N]. All arguments are BF16.
    """
    return (
        _summed_outer_products(linear_input_gradient(grad, b, b.dtype), x),
        _summed_outer_products(grad, linear_input_gradient(x, a.T, a.dtype)),
    )


def expert_factor_gradients(
    tokens: Tensor, rows: Tensor, shared: Tensor, own: Tensor, grouping: Grouping
) -> tuple[Tensor, Tensor]:
    """Return the FP32 gradients of `shared` [rank, H] and of the experts' `own` [experts, M, rank].

    Expert e's matrix is `own[e] @ shared`, or its transpose. One of `tokens` [tokens, H] and
    `rows` [rows, M] is the GEMM's input and the other is its output's gradient. All are BF16.
    """
    rank = len(shared)
    padding = -rank % _RANK_MULTIPLE
    shared, own = F.pad(shared, (0, 0, 0, padding)), F.pad(own, (0, padding)).contiguous()
    own_grad = torch.zeros_like(own, dtype=torch.float32)
    projected = linear_input_gradient(tokens, shared.T, shared.dtype)
    weight_gradient(own_grad, rows, projected, grouping, gather_x=True)
    # Summing a token's rows first makes the last product top-k times smaller.
    summed = combine(input_gradient(rows, own, grouping), grouping.positions)
    return _summed_outer_products(summed, tokens)[:rank], own_grad[..., :rank]


def _summed_outer_products(left: Tensor, right: Tensor) -> Tensor:
    total = left.new_zeros(left.shape[1], right.shape[1], dtype=torch.float32)
    add_linear_weight_gradient(total, left, right)
    return total


def _merge_reference(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> None:
    height = cdiv(_REFERENCE_BLOCK, weight.shape[1])
    for block, b_rows in zip(weight.split(height), b.split(height), strict=True):
        total = torch.zeros_like(block, dtype=torch.float32)
        for b_column, a_row in zip(b_rows.T[..., None], a, strict=True):
            total.addcmul_(b_column, a_row)
        change = total.mul_(scale)
        block.copy_(torch.where(change == 0, block, block + change))


@triton.jit
def _merge(
    weight: tl.tensor, a: tl.tensor, b: tl.tensor, scale: tl.float32,
    a_stride: tl.int64, b_stride: tl.int64,
    N: tl.constexpr, K: tl.constexpr, RANK: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    expert = tl.program_id(2).to(tl.int64)
    row = tl.program_id(1) * BN + tl.arange(0, BN)[:, None]
    column = tl.program_id(0) * BK + tl.arange(0, BK)[None, :]
    total = tl.zeros((BN, BK), tl.float32)
    for index in range(RANK):
        b_column = tl.load(b + expert * b_stride + row * RANK + index, row < N, 0.0)
        a_row = tl.load(a + expert * a_stride + index * K + column, column < K, 0.0)
        total = tl.fma(b_column.to(tl.float32), a_row.to(tl.float32), total)
    place, inside = weight + (expert * N + row) * K + column, (row < N) & (column < K)
    base, change = tl.load(place, inside).to(tl.float32), total * scale
    tl.store(place, tl.where(change == 0, base, base + change).to(tl.bfloat16), inside)
