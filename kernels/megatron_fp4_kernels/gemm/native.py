"""The W4A4 grouped GEMM on Blackwell's block-scaled FP4 tensor cores.

It has the streamed GEMM's shape: the weights are the left operand, because those cores need 128
rows there. Each output is one FP32 sum over K ascending, 64 values at a time in the hardware's
own order, scaled and then rounded once.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..formats.nvfp4 import Quantized
from ..formats.weights import RowMajorWeights
from ..moe.grouping import load_tile
from ..runtime.launch import quick_launch
from ..runtime.pdl import admit_next_kernel, await_inputs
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
    await_inputs(BRIEF=False)
    STRIPS: tl.constexpr = (N + BN - 1) // BN
    expert, first, height = load_tile(tiles, tl.program_id(0) // STRIPS)
    if height == 0:
        return
    m, real = first + tl.arange(0, BM), tl.arange(0, BM) < height
    n = tl.program_id(0) % STRIPS * BN + tl.arange(0, BN)
    source = tl.where(real, m, first) if gather is None else tl.load(gather + m, real, 0)
    x_row, weight_row = source.to(tl.int64), expert.to(tl.int64) * N + n % N

    acc = tl.zeros((BN, BM), tl.float32)
    for step in range(tl.cdiv(K, BK)):
        pair = step * (BK // 2) + tl.arange(0, BK // 2)
        block = step * (BK // 16) + tl.arange(0, BK // 16)[None, :]
        pairs, blocks = pair < K // 2, block < K // 16
        left = tl.load(codes + weight_row[:, None] * (K // 2) + pair[None, :], pairs[None, :], 0)
        right = tl.load(x_codes + x_row[None, :] * (K // 2) + pair[:, None], pairs[:, None], 0)
        left_scales = tl.load(scales + weight_row[:, None] * (K // 16) + block, blocks, 0.0)
        right_scales = tl.load(x_scales + x_row[:, None] * (K // 16) + block, blocks, 0.0)
        acc = tl.dot_scaled(left, left_scales, "e2m1", right, right_scales, "e2m1", acc)
    admit_next_kernel()

    scale = load_scales(row_scales, source, real, expert_scales, expert)
    target = out + m.to(tl.int64)[None, :] * N + n[:, None]
    tl.store(target, acc * scale[None, :], real[None, :] & (n < N)[:, None])
