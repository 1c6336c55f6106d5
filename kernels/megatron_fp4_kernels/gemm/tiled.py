"""The portable GEMMs for many rows, with both operands tiled through shared memory.

The forward has the streamed GEMM's reduction order, and so gives the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import load_ragged, store_ragged

from ..moe.grouping import load_tile
from ..runtime.descriptors import ragged_descriptor, tile_descriptor
from ..runtime.kernel_path import multiprocessors
from ..runtime.launch import quick_launch
from ..runtime.sizes import cdiv
from ..runtime.tiles import tuning
from .streamed import load_scales


def tiled_gemm(
    x: Tensor,
    weights: Tensor,
    out: Tensor,
    tiles: Tensor | None = None,
    gather: Tensor | None = None,
    row_scales: Tensor | None = None,
    expert_scales: Tensor | None = None,
    *,
    transpose: bool = True,
) -> None:
    """Write `x[gather] @ weights[expert].T` to `out` [rows, N].

    x: [rows or tokens, K], BF16 or FP8.
    weights: [experts, N, K] in the dtype of `x`, or [experts, K, N] without `transpose`.
    tiles: [tiles, 4] int32, from `Grouping.tiles`. Without it, all rows use the first matrix.
    gather: [rows] int32, each output's row of `x`.
    row_scales, expert_scales: [len(x)] and [experts] FP32, which multiply the finished sums.
    """
    tile = tuning(x.device).tiled
    depth = tile.depth * 2 // x.itemsize
    block = (1, tile.columns, depth) if transpose else (1, depth, tile.columns)
    source = x if gather is not None else tile_descriptor(x, (tile.rows, depth))
    _tiled_gemm[(multiprocessors(x.device),)](
        source, gather, row_scales, tile_descriptor(weights, block), expert_scales, tiles,
        ragged_descriptor(out, (tile.rows, tile.columns // 2)), *out.shape, x.shape[1], transpose,
        tile.rows, tile.columns, depth, **tile.launch,
    )  # fmt: skip


def add_weight_gradient(
    acc: Tensor, grad: Tensor, x: Tensor, offsets: Tensor, gather: Tensor, *, gather_x: bool
) -> None:
    """Add each expert's `grad.T @ x` to `acc` [experts, N, K] FP32.

    grad, x: [..., N] and [..., K] BF16.
    offsets: [experts + 1] int32, each expert's first row.
    gather: [rows] int32, which indexes the rows of `x` if `gather_x`, and otherwise those of
        `grad`.
    """
    assert acc.dtype == torch.float32
    tile = tuning(x.device).weight_gradient
    # Gathering is slower than TMA, so the gathered operand takes the tile's narrow side.
    left, right = (x, grad) if gather_x else (grad, x)
    grid = (cdiv(right.shape[1], tile.columns), cdiv(left.shape[1], tile.rows))
    half = (tile.columns // 2, tile.rows) if gather_x else (tile.rows, tile.columns // 2)
    _weight_gradient[(*grid, len(acc))](
        tile_descriptor(acc, (1, *half)), left, gather,
        ragged_descriptor(right, (tile.depth, tile.columns)), offsets, left.shape[1],
        gather_x, tile.rows, tile.columns, tile.depth, **tile.launch,
    )  # fmt: skip


@triton.jit
def halves(acc: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Split a tile into its left and right half, whose stores need half the shared memory."""
    return tl.split(tl.permute(tl.reshape(acc, (acc.shape[0], 2, acc.shape[1] // 2)), 0, 2, 1))


@quick_launch
@triton.jit(do_not_specialize=["rows"])
def _tiled_gemm(
    x: tl.tensor, gather: tl.tensor, row_scales: tl.tensor,
    weights: tl.tensor, expert_scales: tl.tensor, tiles: tl.tensor, out: tl.tensor,
    rows: tl.int32, N: tl.constexpr, K: tl.constexpr, TRANSPOSE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """A persistent GEMM. Reduction order: one FP32 sum over K ascending."""
    N_TILES: tl.constexpr = (N + BN - 1) // BN
    row_tiles = tl.cdiv(rows, BM) if tiles is None else tl.load(tiles + 3)
    for work_index in tl.range(
        tl.program_id(0), row_tiles * N_TILES, tl.num_programs(0), flatten=True
    ):
        # Tiles are visited in groups of 8 along M, so that concurrent programs share operands in
        # L2.
        tile, n_tile = tl.swizzle2d(
            work_index // N_TILES, work_index % N_TILES, row_tiles, N_TILES, 8
        )
        if tiles is None:
            expert, first, height = 0, tile * BM, tl.minimum(rows - tile * BM, BM)
        else:
            expert, first, height = load_tile(tiles, tile)
        m, valid = first + tl.arange(0, BM), tl.arange(0, BM) < height
        source = m if gather is None else tl.load(gather + m, valid, 0)

        acc = tl.zeros((BM, BN), tl.float32)
        for start in range(0, K, BK):
            if gather is None:
                left = x.load([first, start])
            else:
                k = start + tl.arange(0, BK)[None, :]
                left = tl.load(x + source.to(tl.int64)[:, None] * K + k, k < K, 0.0)
            if TRANSPOSE:
                right = weights.load([expert, n_tile * BN, start]).reshape(BN, BK).T
            else:
                right = weights.load([expert, start, n_tile * BN]).reshape(BK, BN)
            acc = tl.dot(left, right, acc)

        if row_scales is not None or expert_scales is not None:
            m, valid = first + tl.arange(0, BM), tl.arange(0, BM) < height
            source = m if gather is None else tl.load(gather + m, valid, 0)
            acc *= load_scales(row_scales, source, valid, expert_scales, expert)[:, None]
        low, high = halves(acc)
        store_ragged(out, first, height, [0, n_tile * BN], low.to(out.dtype))
        store_ragged(out, first, height, [0, n_tile * BN + BN // 2], high.to(out.dtype))


@quick_launch
@triton.jit(do_not_specialize_on_alignment=["offsets"])
def _weight_gradient(
    out: tl.tensor, left: tl.tensor, gather: tl.tensor, right: tl.tensor, offsets: tl.tensor,
    WIDTH: tl.constexpr, TRANSPOSE: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Add one tile of an expert's gradient. Reduction order: its rows ascending, in FP32."""
    k, n, expert = tl.program_id(0) * BK, tl.program_id(1) * BN, tl.program_id(2)
    first = tl.load(offsets + expert)
    count = tl.load(offsets + expert + 1) - first
    if count == 0:
        return
    acc, column = tl.zeros((BN, BK), tl.float32), n + tl.arange(0, BN)[None, :]
    for start in range(0, count, ROWS):
        m = start + tl.arange(0, ROWS)
        source = tl.load(gather + first + m, m < count, 0).to(tl.int64)[:, None]
        rows = tl.load(left + source * WIDTH + column, (m < count)[:, None] & (column < WIDTH), 0.0)
        acc = tl.dot(rows.T, load_ragged(right, first, count, [start, k]), acc)
    # One program owns each element, so the atomic adds do not race and the result repeats.
    low, high = halves(acc)
    if TRANSPOSE:
        out.atomic_add([expert, k, n], low.T[None, :, :])
        out.atomic_add([expert, k + BK // 2, n], high.T[None, :, :])
    else:
        out.atomic_add([expert, n, k], low[None, :, :])
        out.atomic_add([expert, n, k + BK // 2], high[None, :, :])
