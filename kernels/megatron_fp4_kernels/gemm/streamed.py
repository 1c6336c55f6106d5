"""The portable GEMM for few rows: a program streams BN rows of the weights past one tile of `x`.

The operands are swapped, so that the weights are operand A and can be unpacked in registers.
Reduction order: one FP32 sum over K ascending, which is then scaled and rounded once.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..formats.shift_mask import ShiftMaskWeights, load_weights, packed_row_index
from ..moe.grouping import load_tile
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs, launch_dependents
from ..runtime.sizes import cdiv
from ..runtime.tiles import Tile


def streamed_gemm(
    x: Tensor,
    weights: Tensor | ShiftMaskWeights,
    out: Tensor,
    tile: Tile,
    tiles: Tensor | None = None,
    gather: Tensor | None = None,
    row_scales: Tensor | None = None,
    scatter: Tensor | None = None,
) -> None:
    """Write `x[gather] @ weights[expert].T` to `out[scatter]`.

    x: [rows or tokens, K] BF16.
    weights: [experts, N, K], BF16 or packed.
    out: [rows, N] BF16 or FP32.
    tiles: [tiles, 4] int32, from `Grouping.tiles`. Without it, all rows use the first matrix.
    gather, scatter: [rows] int32, each row's index in `x` and in `out`.
    row_scales: [len(x)] FP32, the global scales of the rows of `x`.
    """
    _, columns, depth = weights.shape
    row_tiles = cdiv(len(out), tile.rows) if tiles is None else len(tiles)
    parts = (
        (weights.words, weights.scales, weights.global_scale)
        if isinstance(weights, ShiftMaskWeights)
        else (weights, None, None)
    )
    _streamed_gemm[(row_tiles * cdiv(columns, tile.columns),)](
        x, gather, row_scales, *parts, tiles, out, scatter, len(out), columns, depth,
        tile.rows, tile.columns, tile.depth, **tile.launch, launch_pdl=True,
    )  # fmt: skip


@triton.jit
def load_scales(
    row_scales: tl.tensor, source: tl.tensor, valid: tl.tensor,
    expert_scales: tl.tensor, expert: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Return the epilogue's factor for each row: its global scale times its expert's."""
    scale = tl.full(source.shape, 1.0, tl.float32)
    if row_scales is not None:
        scale = tl.load(row_scales + source, valid, 0.0)
    if expert_scales is not None:
        scale *= tl.load(expert_scales + expert)
    return scale


@quick_launch
@triton.jit(do_not_specialize=["rows"])
def _streamed_gemm(
    x: tl.tensor, gather: tl.tensor, row_scales: tl.tensor,
    weights: tl.tensor, block_scales: tl.tensor, expert_scales: tl.tensor,
    tiles: tl.tensor, out: tl.tensor, scatter: tl.tensor, rows: tl.int32,
    N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(LAUNCH_DEPENDENTS=False)
    N_TILES: tl.constexpr = (N + BN - 1) // BN
    tile = tl.program_id(0) // N_TILES
    if tiles is None:
        expert, first, height = tile * 0, tile * BM, rows - tile * BM
    else:
        expert, first, height = load_tile(tiles, tile)
        if height == 0:
            return
    m, valid = first + tl.arange(0, BM), tl.arange(0, BM) < height
    n = tl.program_id(0) % N_TILES * BN + tl.arange(0, BN)
    k = tl.arange(0, BK)
    source = m if gather is None else tl.load(gather + m, valid, 0)
    if scatter is not None:
        m = tl.load(scatter + m, valid, 0)
    scale = load_scales(row_scales, source, valid, expert_scales, expert)
    x += source.to(tl.int64)[None, :] * K + k[:, None]
    if block_scales is None:
        weights += (expert.to(tl.int64) * N + n % N)[:, None] * K + k[None, :]
    else:
        packed_rows = packed_row_index(expert, n, N, K)

    acc = tl.zeros((BN, BM), tl.float32)
    for start in range(0, K, BK):
        in_bounds = (k < K - start) if K % BK else (k < BK)
        if block_scales is None:
            left = tl.load(weights + start, in_bounds[None, :], 0.0)
        else:
            left = load_weights(weights, block_scales, packed_rows + start // 2)
        acc = tl.dot(left, tl.load(x + start, in_bounds[:, None] & valid[None, :], 0.0), acc)
    launch_dependents()

    if block_scales is not None:
        acc *= 256.0
    target = out + m.to(tl.int64)[None, :] * N + n[:, None]
    tl.store(target, acc * scale[None, :], valid[None, :] & (n < N)[:, None])
