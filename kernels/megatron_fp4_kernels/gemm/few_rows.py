"""The Hopper grouped GEMM on packed weights, for up to 16 rows an expert, as in decode.

Each warp unpacks 16 rows of the weights in registers and multiplies them with `mma.sync`. That
takes fewer instructions and registers than the streamed GEMM, whose `wgmma` pads `x` to 16 rows.
Reduction order: one FP32 sum over K ascending, which gives the streamed GEMM's bits.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ..formats.shift_mask import TILE_COLUMNS, TILE_ROWS, ShiftMaskWeights, packed_row_index
from ..moe.grouping import Grouping, load_tile
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs, launch_dependents
from ..runtime.sizes import cdiv
from ..runtime.tiles import SPARSE_TILES
from ..runtime.triton_compat import async_load, thread_barrier
from .operands import indexed_rows, unpack_operand

_BN, _BK = gl.constexpr(TILE_ROWS), gl.constexpr(TILE_COLUMNS)
_MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
_OPERAND_A = gl.constexpr(gl.DotOperandLayout(0, _MMA.value, 2))
_OPERAND_B = gl.constexpr(gl.DotOperandLayout(1, _MMA.value, 2))
_OUT_ROWS = gl.constexpr(gl.SliceLayout(0, _MMA.value))
_COPY_WORDS = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))
_COPY_SCALES = gl.constexpr(gl.BlockedLayout([1, 4], [16, 2], [4, 1], [1, 0]))
_COPY_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
# Under PDL, a small grid crowds onto the first SMs that become free. More stages take more shared
# memory, which forces its programs apart.
_STAGES, _SPARSE_STAGES = 4, 8


class _Operands(NamedTuple):
    """One K step of the weights and of `x`: either global pointers, or shared memory stages."""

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
    """Write `x[gather] @ weights[expert].T` to `out[scatter]`. See `streamed_gemm` for shapes."""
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
    await_inputs(LAUNCH_DEPENDENTS=False)
    N_TILES: gl.constexpr = (N + _BN - 1) // _BN
    expert, first, height = load_tile(tiles, gl.program_id(0) // N_TILES)
    column = gl.program_id(0) % N_TILES * _BN
    packed_row = packed_row_index(expert, column, N, K)
    words += packed_row * 32 + _offsets(32, _COPY_WORDS)
    block_scales += packed_row * 8 + _offsets(8, _COPY_SCALES)

    # `mma.sync` takes 8 rows of `x` at a time. Most tiles need one such block, and empty ones none.
    for ROWS in gl.static_range(8, 17, 8):
        if (height > ROWS - 8) & (height <= ROWS):
            sources = indexed_rows(gather, first, height, ROWS, gl.SliceLayout(1, _COPY_ROWS))
            rows = x + sources.to(gl.int64)[:, None] * K
            m = indexed_rows(None, first, height, ROWS, _OUT_ROWS)
            valid = gl.arange(0, ROWS, _OUT_ROWS) < height
            scale = gl.load(expert_scales + expert)
            if row_scales is not None:
                scale *= gl.load(row_scales + _indexed(gather, m))[None, :]
            target = out + _indexed(scatter, m)[None, :] * N

            acc = _mainloop(_Operands(words, block_scales, rows), height, K, STAGES)
            launch_dependents()
            n = column + gl.arange(0, _BN, gl.SliceLayout(1, _MMA))[:, None]
            gl.store(target + n, acc * 256.0 * scale, valid[None, :] & (n < N))


@gluon.jit
def _offsets(WIDTH: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    row = gl.arange(0, _BN, gl.SliceLayout(1, LAYOUT))
    return row[:, None] * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _indexed(index: gl.tensor, rows: gl.tensor) -> gl.tensor:
    """Return `index[rows]`, or `rows` if there is no index, as int64."""
    return (rows if index is None else gl.load(index + rows)).to(gl.int64)


@gluon.jit
def _mainloop(
    sources: _Operands, height: gl.tensor, K: gl.constexpr, STAGES: gl.constexpr
) -> gl.tensor:
    """Return 64 rows of the weights, divided by 256, times `x.T`: [64, rows] FP32."""
    ROWS: gl.constexpr = sources.x.shape[0]
    STEPS: gl.constexpr = (K + _BK - 1) // _BK
    stages = _Operands(
        gl.allocate_shared_memory(
            gl.int16, [STAGES, _BN, 32], gl.SwizzledSharedLayout(8, 2, 4, [1, 0])
        ),
        gl.allocate_shared_memory(
            gl.uint8, [STAGES, _BN, 8], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        ),
        gl.allocate_shared_memory(
            gl.bfloat16, [STAGES, ROWS, _BK], gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
        ),
    )
    for step in gl.static_range(STAGES - 1):
        _start_copies(sources, stages, step, height, K)
    acc = gl.zeros((_BN, ROWS), gl.float32, _MMA)
    for step in range(STEPS):
        async_copy.wait_group(STAGES - 2)
        thread_barrier()  # This stage has arrived, and every warp is done with the previous one.
        # Triton fails on a branch that it finds to be dead, so that case is a constant here.
        _start_copies(sources, stages, step + STAGES - 1 if STEPS >= STAGES else STEPS, height, K)
        stage = step % STAGES
        left = unpack_operand(
            stages.words.index(stage), stages.block_scales.index(stage), _OPERAND_A
        )
        right = stages.x.index(stage).permute((1, 0)).load(_OPERAND_B)
        acc = mma_v2(left, right, acc)
    return acc


@gluon.jit
def _start_copies(
    sources: _Operands, stages: _Operands, step: gl.tensor, height: gl.tensor, K: gl.constexpr
) -> None:
    if step * _BK < K:
        stage = step % stages.x.shape[0]
        row = gl.arange(0, sources.x.shape[0], gl.SliceLayout(1, _COPY_ROWS))[:, None]
        k = gl.arange(0, _BK, gl.SliceLayout(0, _COPY_ROWS))[None, :]
        async_load(stages.words.index(stage), sources.words + step * (_BN * 32))
        async_load(stages.block_scales.index(stage), sources.block_scales + step * (_BN * 8))
        # Most of a tile's rows are padding. Reading them would add half to the traffic from L2.
        in_bounds = (row < height) & (k < (K - step * _BK if K % _BK else _BK))
        async_load(stages.x.index(stage), sources.x + k + step * _BK, in_bounds)
    async_copy.commit_group()
