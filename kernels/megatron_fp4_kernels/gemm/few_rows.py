"""The grouped GEMM on packed weights for few rows, on sm_90. It has the streamed GEMM's bits.

Each warp unpacks 16 rows of the weights in registers, and multiplies them with `mma.sync`. That
takes fewer instructions and registers than the streamed GEMM, whose `wgmma` pads the rows to 16.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ..formats.shift_mask import (
    TILE_COLUMNS,
    TILE_ROWS,
    ShiftMaskWeights,
    tile_rows,
    unpack_codes,
    unpack_scales,
)
from ..moe.grouping import Grouping, load_tile
from ..runtime.launch import quick_launch
from ..runtime.pdl import admit_next_kernel, await_inputs
from ..runtime.sizes import cdiv
from ..runtime.tiles import SPARSE_TILES
from ..runtime.triton_compat import async_load, thread_barrier

_STRIP, _DEPTH = gl.constexpr(TILE_ROWS), gl.constexpr(TILE_COLUMNS)
_PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
_LEFT = gl.constexpr(gl.DotOperandLayout(0, _PRODUCT.value, 2))
_RIGHT = gl.constexpr(gl.DotOperandLayout(1, _PRODUCT.value, 2))
_COPY_WORDS = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))
_COPY_SCALES = gl.constexpr(gl.BlockedLayout([1, 4], [16, 2], [4, 1], [1, 0]))
_COPY_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
# A launch that starts early crowds onto the first free multiprocessors. Larger programs spread out.
_STAGES, _SPARSE_STAGES = 4, 8


class _Operands(NamedTuple):
    """A tile of the weights and the same columns of the rows: pointers to the first, or stages."""

    words: gl.base_value
    block_scales: gl.base_value
    x: gl.base_value


def few_rows_gemm(
    x: Tensor,
    weights: ShiftMaskWeights,
    out: Tensor,
    grouping: Grouping,
    gather: Tensor | None,
    row_scales: Tensor | None,
    scatter: Tensor | None = None,
) -> None:
    """Write `x[gather] @ weights[expert].T` to `out[scatter]`, for tiles of up to 16 rows."""
    assert grouping.tiles is not None
    _, columns, depth = weights.shape
    tiles = len(grouping.tiles)
    _few_rows_gemm[(tiles * cdiv(columns, TILE_ROWS),)](
        x, gather, row_scales, *weights.tensors(), grouping.tiles, out, scatter, columns, depth,
        _SPARSE_STAGES if tiles <= SPARSE_TILES else _STAGES, num_warps=4, launch_pdl=True,
    )  # fmt: skip


@quick_launch
@gluon.jit
def _few_rows_gemm(
    x: gl.tensor, gather: gl.tensor, row_scales: gl.tensor,
    words: gl.tensor, block_scales: gl.tensor, expert_scales: gl.tensor,
    tiles: gl.tensor, out: gl.tensor, scatter: gl.tensor,
    N: gl.constexpr, K: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    await_inputs(BRIEF=False)
    STRIPS: gl.constexpr = (N + _STRIP - 1) // _STRIP
    expert, first, height = load_tile(tiles, gl.program_id(0) // STRIPS)
    column = gl.program_id(0) % STRIPS * _STRIP
    packed_row = tile_rows(expert, column, N, K)
    words += packed_row * 32 + _offsets(32, _COPY_WORDS)
    block_scales += packed_row * 8 + _offsets(8, _COPY_SCALES)

    # Most tiles need only one of the tensor cores' blocks of 8 rows, and unused ones none.
    for ROWS in gl.static_range(8, 17, 8):
        if (height > ROWS - 8) & (height <= ROWS):
            # The last row also stands in for those that the tile lacks.
            row = gl.arange(0, ROWS, gl.SliceLayout(1, _COPY_ROWS))
            rows = x + _indexed(gather, first + gl.minimum(row, height - 1))[:, None] * K
            row = gl.arange(0, ROWS, gl.SliceLayout(0, _PRODUCT))
            m, real = first + gl.minimum(row, height - 1), row < height
            scale = gl.load(expert_scales + expert)
            if row_scales is not None:
                scale *= gl.load(row_scales + _indexed(gather, m))[None, :]
            target = out + _indexed(scatter, m)[None, :] * N

            acc = _multiply(_Operands(words, block_scales, rows), K, STAGES)
            admit_next_kernel()
            n = column + gl.arange(0, _STRIP, gl.SliceLayout(1, _PRODUCT))[:, None]
            gl.store(target + n, acc * 256.0 * scale, real[None, :] & (n < N))


@gluon.jit
def _offsets(WIDTH: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    row = gl.arange(0, _STRIP, gl.SliceLayout(1, LAYOUT))
    return row[:, None] * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _indexed(index: gl.tensor, rows: gl.tensor) -> gl.tensor:
    return (rows if index is None else gl.load(index + rows)).to(gl.int64)


@gluon.jit
def _multiply(sources: _Operands, K: gl.constexpr, STAGES: gl.constexpr) -> gl.tensor:
    """A strip of the weights, over 256, times the rows: [64, rows] FP32."""
    ROWS: gl.constexpr = sources.x.shape[0]
    STEPS: gl.constexpr = (K + _DEPTH - 1) // _DEPTH
    stages = _Operands(
        gl.allocate_shared_memory(
            gl.int16, [STAGES, _STRIP, 32], gl.SwizzledSharedLayout(8, 2, 4, [1, 0])
        ),
        gl.allocate_shared_memory(
            gl.uint8, [STAGES, _STRIP, 8], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        ),
        gl.allocate_shared_memory(
            gl.bfloat16, [STAGES, ROWS, _DEPTH], gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
        ),
    )
    for step in gl.static_range(STAGES - 1):
        _start_copies(sources, stages, step, K)
    acc = gl.zeros((_STRIP, ROWS), gl.float32, _PRODUCT)
    for step in range(STEPS):
        async_copy.wait_group(STAGES - 2)
        thread_barrier()  # This stage is whole, and every warp has done with the one before.
        # Triton fails on a branch that it finds to be dead, so that case is a constant here.
        _start_copies(sources, stages, step + STAGES - 1 if STEPS >= STAGES else STEPS, K)
        stage = step % STAGES
        codes = unpack_codes(stages.words.index(stage).load(_LEFT))
        scales = stages.block_scales.index(stage).load(gl.SliceLayout(2, codes.type.layout))
        left = gl.reshape(codes * unpack_scales(scales)[:, :, None], (_STRIP, _DEPTH))
        right = stages.x.index(stage).permute((1, 0)).load(_RIGHT)
        acc = mma_v2(gl.convert_layout(left, _LEFT, True), right, acc)
    return acc


@gluon.jit
def _start_copies(sources: _Operands, stages: _Operands, step: gl.tensor, K: gl.constexpr) -> None:
    if step * _DEPTH < K:
        stage = step % stages.x.shape[0]
        k = gl.arange(0, _DEPTH, gl.SliceLayout(0, _COPY_ROWS))
        async_load(stages.words.index(stage), sources.words + step * (_STRIP * 32))
        async_load(stages.block_scales.index(stage), sources.block_scales + step * (_STRIP * 8))
        inside = k[None, :] < K - step * _DEPTH if K % _DEPTH else None
        async_load(stages.x.index(stage), sources.x + k[None, :] + step * _DEPTH, inside)
    async_copy.commit_group()
