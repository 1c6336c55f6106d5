"""The W4A4 grouped GEMM on Blackwell's block-scaled FP4 tensor cores.

As in the streamed GEMM, the weights are operand A, which these cores need to have 128 rows.
Reduction order: one FP32 sum over K ascending, with each 64 values added in the hardware's own
order. The sum is then scaled and rounded once.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..formats.nvfp4 import Quantized
from ..formats.weights import RowMajorWeights
from ..moe.grouping import load_tile
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs, launch_dependents
from ..runtime.sizes import cdiv
from ..runtime.tiles import Tile
from .streamed import load_scales


def native_gemm(
    x: Quantized,
    weights: RowMajorWeights,
    out: Tensor,
    tile: Tile,
    tiles: Tensor,
    gather: Tensor | None,
) -> None:
    """Write `x[gather] @ weights[expert].T` to `out` [rows, N] BF16.

    x: [rows or tokens, K] NVFP4.
    tiles: [tiles, 4] int32, from `Grouping.tiles`.
    gather: [rows] int32, each output's row of `x`.
    """
    _, columns, depth = weights.shape
    _native_gemm[(len(tiles) * cdiv(columns, tile.columns),)](
        x.codes, x.scales, x.global_scale, gather, weights.codes, weights.scales,
        weights.global_scale, tiles, out, columns, depth, tile.rows, tile.columns, tile.depth,
        **tile.launch, launch_pdl=True,
    )  # fmt: skip


@quick_launch
@triton.jit
def _native_gemm(
    x_codes: tl.tensor, x_scales: tl.tensor, row_scales: tl.tensor, gather: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, expert_scales: tl.tensor,
    tiles: tl.tensor, out: tl.tensor, N: tl.constexpr, K: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(LAUNCH_DEPENDENTS=False)
    N_TILES: tl.constexpr = (N + BN - 1) // BN
    expert, first, height = load_tile(tiles, tl.program_id(0) // N_TILES)
    if height == 0:
        return
    m, valid = first + tl.arange(0, BM), tl.arange(0, BM) < height
    n = tl.program_id(0) % N_TILES * BN + tl.arange(0, BN)
    source = tl.where(valid, m, first) if gather is None else tl.load(gather + m, valid, 0)
    x_row, weight_row = source.to(tl.int64), expert.to(tl.int64) * N + n % N

    acc = tl.zeros((BN, BM), tl.float32)
    for step in range(tl.cdiv(K, BK)):
        pair = step * (BK // 2) + tl.arange(0, BK // 2)
        block = step * (BK // 16) + tl.arange(0, BK // 16)[None, :]
        pair_mask, block_mask = pair < K // 2, block < K // 16
        left = tl.load(
            codes + weight_row[:, None] * (K // 2) + pair[None, :], pair_mask[None, :], 0
        )
        right = tl.load(x_codes + x_row[None, :] * (K // 2) + pair[:, None], pair_mask[:, None], 0)
        left_scales = tl.load(scales + weight_row[:, None] * (K // 16) + block, block_mask, 0.0)
        right_scales = tl.load(x_scales + x_row[:, None] * (K // 16) + block, block_mask, 0.0)
        acc = tl.dot_scaled(left, left_scales, "e2m1", right, right_scales, "e2m1", acc)
    launch_dependents()

    scale = load_scales(row_scales, source, valid, expert_scales, expert)
    target = out + m.to(tl.int64)[None, :] * N + n[:, None]
    tl.store(target, acc * scale[None, :], valid[None, :] & (n < N)[:, None])
