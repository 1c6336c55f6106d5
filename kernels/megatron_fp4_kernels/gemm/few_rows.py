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
_STAGES, _SMALL_GRID_STAGES, _SMALL_GRID = 4, 6, 200
# With this many, an SM's registers hold as many programs as its shared memory does: six.
_MAX_REGISTERS = 80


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
    scatter: Tensor | None,
    *,
    follows_gemm: bool,
) -> None:
    """Write `x[gather] @ weights[expert].T` to `out[scatter]`. See `streamed_gemm` for shapes.

    If it `follows_gemm`, it starts to load the weights while `x` is still being computed.
    """
    assert grouping.tiles is not None
    _, columns, depth = weights.shape
    programs = len(grouping.tiles) * cdiv(columns, TILE_ROWS)
    _few_rows_gemm[(programs,)](
        x, gather, row_scales, *weights.tensors(), grouping.tiles, out, scatter, columns, depth,
        _SMALL_GRID_STAGES if programs <= _SMALL_GRID else _STAGES, follows_gemm,
        num_warps=4, maxnreg=_MAX_REGISTERS, launch_pdl=True,
    )  # fmt: skip


@quick_launch
@gluon.jit
def _few_rows_gemm(
    x: gl.tensor, gather: gl.tensor, row_scales: gl.tensor,
    words: gl.tensor, block_scales: gl.tensor, expert_scales: gl.tensor,
    tiles: gl.tensor, out: gl.tensor, scatter: gl.tensor,
    N: gl.constexpr, K: gl.constexpr, STAGES: gl.constexpr, FOLLOWS_GEMM: gl.constexpr,
) -> None:  # fmt: skip
    if not FOLLOWS_GEMM:
        await_inputs(LAUNCH_DEPENDENTS=False)
    N_TILES: gl.constexpr = (N + _BN - 1) // _BN
    expert, first, height = load_tile(tiles, gl.program_id(0) // N_TILES)
    if FOLLOWS_GEMM and height == 0:
        await_inputs(LAUNCH_DEPENDENTS=False)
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
            target = out + _indexed(scatter, m)[None, :] * N
            operands = _Operands(words, block_scales, rows)
            stages = _start_pipeline(operands, height, K, STAGES, FOLLOWS_GEMM)
            scale = gl.load(expert_scales + expert)
            if row_scales is not None:
                scale *= gl.load(row_scales + _indexed(gather, m))[None, :]

            acc = _mainloop(operands, stages, height, K)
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
def _start_pipeline(
    sources: _Operands, height: gl.tensor,
    K: gl.constexpr, STAGES: gl.constexpr, FOLLOWS_GEMM: gl.constexpr,
) -> _Operands:  # fmt: skip
    """Allocate the stages, and start to copy the first steps into all of them but one."""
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
    if FOLLOWS_GEMM:
        for step in gl.static_range(min(STAGES - 1, STEPS)):
            _copy_weights(sources, stages, step, step)
        await_inputs(LAUNCH_DEPENDENTS=False)
    for step in gl.static_range(STAGES - 1):
        if step < STEPS:
            if not FOLLOWS_GEMM:
                _copy_weights(sources, stages, step, step)
            _copy_rows(sources, stages, step, step, height, K)
        async_copy.commit_group()
    return stages


@gluon.jit
def _mainloop(
    sources: _Operands, stages: _Operands, height: gl.tensor, K: gl.constexpr
) -> gl.tensor:
    """Return 64 rows of the weights, divided by 256, times `x.T`: [64, rows] FP32."""
    STAGES: gl.constexpr = stages.x.shape[0]
    ROWS: gl.constexpr = stages.x.shape[1]
    STEPS: gl.constexpr = (K + _BK - 1) // _BK
    # The steps are unrolled, so that their addresses in shared memory are constants. Each step in
    # the loop has a later one to start copying.
    LOOPED: gl.constexpr = max(STEPS - STAGES + 1, 0) // STAGES * STAGES
    acc = gl.zeros((_BN, ROWS), gl.float32, _MMA)
    if LOOPED:
        for first in range(0, LOOPED, STAGES):
            for stage in gl.static_range(STAGES):
                acc = _step(sources, stages, acc, height, first + stage, stage, True, K)
    for step in gl.static_range(LOOPED, STEPS):
        acc = _step(sources, stages, acc, height, step, step % STAGES, step + STAGES <= STEPS, K)
    return acc


@gluon.jit
def _step(
    sources: _Operands, stages: _Operands, acc: gl.tensor, height: gl.tensor, step: gl.tensor,
    STAGE: gl.constexpr, REFILLS: gl.constexpr, K: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Add one K step to `acc`. If it REFILLS, it also starts a later step's copies."""
    STAGES: gl.constexpr = stages.x.shape[0]
    async_copy.wait_group(STAGES - 2)
    thread_barrier()  # This stage has arrived, and every warp is done with the previous one.
    if REFILLS:
        FREE: gl.constexpr = (STAGE + STAGES - 1) % STAGES
        _copy_weights(sources, stages, step + STAGES - 1, FREE)
        _copy_rows(sources, stages, step + STAGES - 1, FREE, height, K)
    async_copy.commit_group()
    left = unpack_operand(stages.words.index(STAGE), stages.block_scales.index(STAGE), _OPERAND_A)
    return mma_v2(left, stages.x.index(STAGE).permute((1, 0)).load(_OPERAND_B), acc)


@gluon.jit
def _copy_weights(
    sources: _Operands, stages: _Operands, step: gl.tensor, STAGE: gl.constexpr
) -> None:
    async_load(stages.words.index(STAGE), sources.words + step * (_BN * 32))
    async_load(stages.block_scales.index(STAGE), sources.block_scales + step * (_BN * 8))


@gluon.jit
def _copy_rows(
    sources: _Operands, stages: _Operands, step: gl.tensor, STAGE: gl.constexpr,
    height: gl.tensor, K: gl.constexpr,
) -> None:  # fmt: skip
    row = gl.arange(0, sources.x.shape[0], gl.SliceLayout(1, _COPY_ROWS))[:, None]
    k = gl.arange(0, _BK, gl.SliceLayout(0, _COPY_ROWS))[None, :]
    # Most of a tile's rows are padding. Reading them would add half to the traffic from L2.
    in_bounds = (row < height) & (k < (K - step * _BK if K % _BK else _BK))
    async_load(stages.x.index(STAGE), sources.x + k + step * _BK, in_bounds)
