"""The warp-specialised Hopper grouped GEMM on packed weights, for over 16 rows an expert.

A work tile is one tile of rows of `x` times 256 rows of the weights. Each consumer takes 128 of
those, and unpacks 64 in registers while the tensor cores multiply the previous 64. Reduction order:
one FP32 sum over K ascending, which gives the streamed GEMM's bits.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..formats.shift_mask import TILE_COLUMNS, TILE_ROWS, ShiftMaskWeights, row_tiles
from ..moe.grouping import Grouping, load_tile
from ..runtime.descriptors import tile_descriptor
from ..runtime.kernel_path import multiprocessors
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs, launch_dependents
from ..runtime.triton_compat import async_load, reinterpret, thread_barrier, tma_load
from ..runtime.warp_groups import (
    LAUNCH,
    UNSWIZZLED,
    Ring,
    RowRange,
    allocate_blocks,
    allocate_ring,
    as_2d,
    await_stores,
    consumer_release,
    consumer_wait,
    mma_layout,
    operand_a_layout,
    producer_acquire,
    row_range_descriptor,
    stage_of,
    store_block,
)
from .operands import indexed_rows, unpack_operand

_PART, _BK = gl.constexpr(TILE_ROWS), gl.constexpr(TILE_COLUMNS)
# For each size of the grouping's tiles: the stages that fit in shared memory, and the heights that
# are compiled. A wgmma's time grows with its height, and in decode few tiles are full. So each work
# tile takes the smallest height that holds its rows.
_STAGES_AND_HEIGHTS = {32: (7, (16, 32)), 64: (5, (16, 32, 64)), 128: (3, (128,))}
_WORDS_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=64, element_bitwidth=16, rank=3)
_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
# A work tile's 256 rows of the weights are four tiles of the packed layout, here called parts.
_BN = gl.constexpr(4 * TILE_ROWS)


class _Stages(NamedTuple):
    """The pipeline's shared memory.

    x, words, block_scales: one K step of the operands.
    factors, targets: for the epilogue, 256 times each row's product of global scales, and its row
        in the scattered output or -1. Only a work tile's last stage has them.
    """

    x: gl.shared_memory_descriptor
    words: gl.shared_memory_descriptor
    block_scales: gl.shared_memory_descriptor
    factors: gl.shared_memory_descriptor
    targets: gl.shared_memory_descriptor


def hopper_gemm(
    x: Tensor,
    weights: ShiftMaskWeights,
    out: Tensor,
    grouping: Grouping,
    gather: Tensor | None,
    row_scales: Tensor | None,
    scatter: Tensor | None = None,
) -> None:
    """Write `x[gather] @ weights[expert].T` to `out[scatter]`. See `streamed_gemm` for shapes."""
    # A TMA box has at most 256 elements along an axis, so the scales are copied as int32.
    all_row_tiles = weights.tiles[0] * weights.tiles[1]
    words = weights.words.view(all_row_tiles, -1, 32)
    scales = weights.scales.view(all_row_tiles, -1).view(torch.int32)
    _hopper_gemm[(multiprocessors(x.device),)](
        x, gather, row_scales,
        tile_descriptor(words, (4, TILE_ROWS, 32), _WORDS_LAYOUT),
        tile_descriptor(scales, (4, 2 * TILE_ROWS), UNSWIZZLED),
        weights.global_scale, grouping.tiles,
        row_range_descriptor(out, grouping.tile_rows, TILE_ROWS), scatter,
        None if scatter is None else out, *weights.shape[1:],
        *_STAGES_AND_HEIGHTS[grouping.tile_rows], **LAUNCH, launch_pdl=True,
    )  # fmt: skip


@quick_launch
@gluon.jit
def _hopper_gemm(
    x: gl.tensor, gather: gl.tensor, row_scales: gl.tensor, words: tma.tensor_descriptor,
    block_scales: tma.tensor_descriptor, expert_scales: gl.tensor, tiles: gl.tensor,
    out: tma.tensor_descriptor, scatter: gl.tensor, scattered: gl.tensor,
    N: gl.constexpr, K: gl.constexpr, STAGES: gl.constexpr, HEIGHTS: gl.constexpr,
) -> None:  # fmt: skip
    ROWS: gl.constexpr = out.block_shape[2]
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    stages = _Stages(
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, ROWS, _BK], gl.NVMMASharedLayout(128, 16)),
        allocate_blocks(words, STAGES),
        allocate_blocks(block_scales, STAGES),
        gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], FLAT),
        gl.allocate_shared_memory(gl.int32, [STAGES, ROWS], FLAT),
    )
    # Each producer thread arrives when its part of `x` has landed. One more arrival is the TMA's.
    ring, staging = allocate_ring(stages, STAGES, 128 + 1), allocate_blocks(out, 4)
    matrices = (words, block_scales, expert_scales)
    await_inputs(LAUNCH_DEPENDENTS=False)
    gl.warp_specialize(
        [
            (_consumer, (ring, tiles, staging, out, scattered, N, K, HEIGHTS, 0)),
            (_consumer, (ring, tiles, staging, out, scattered, N, K, HEIGHTS, 1)),
            (_producer, (ring, tiles, x, gather, scatter, row_scales, matrices, N, K)),
        ],
        worker_num_warps=(4, 4),
        worker_num_regs=(224, 56),
    )


@gluon.jit
def _producer(
    ring: Ring, tiles: gl.tensor, x: gl.tensor, gather: gl.tensor, scatter: gl.tensor,
    row_scales: gl.tensor, matrices: gl.tuple, N: gl.constexpr, K: gl.constexpr,
) -> None:  # fmt: skip
    words, block_scales, expert_scales = matrices
    N_TILES: gl.constexpr = (N + _BN - 1) // _BN
    ROWS: gl.constexpr = ring.buffers.x.shape[1]
    ROW_PER_THREAD: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    count = 0
    for work_index in range(gl.program_id(0), gl.load(tiles + 3) * N_TILES, gl.num_programs(0)):
        expert, first, height = load_tile(tiles, work_index // N_TILES)
        k = gl.arange(0, _BK, gl.SliceLayout(0, _COPY))[None, :]
        sources = indexed_rows(gather, first, height, ROWS, gl.SliceLayout(1, _COPY))
        rows = x + sources.to(gl.int64)[:, None] * K + k
        # Short tiles are largely padding, which is not read. Tall ones are faster without a mask.
        limit = height if ROWS < 128 else ROWS
        is_row = gl.arange(0, ROWS, gl.SliceLayout(1, _COPY))[:, None] < limit
        factors = gl.full((ROWS,), 1.0, gl.float32, ROW_PER_THREAD)
        if row_scales is not None:
            factors = gl.load(
                row_scales + indexed_rows(gather, first, height, ROWS, ROW_PER_THREAD)
            )
        expert_scale = gl.load(expert_scales + expert)
        if scatter is not None:
            row = gl.arange(0, ROWS, ROW_PER_THREAD)
            targets = gl.load(scatter + first + row, row < height, -1)
        row_tile = expert * row_tiles(N) + work_index % N_TILES * 4
        for step in range((K + _BK - 1) // _BK):
            full, stage = producer_acquire(ring, count), stage_of(ring, count)
            in_bounds = is_row & (k < K - step * _BK) if K % _BK else is_row
            async_load(ring.buffers.x.index(stage), rows + step * _BK, in_bounds)
            async_copy.mbarrier_arrive(full, increment_count=False)
            if step == (K - 1) // _BK:
                ring.buffers.factors.index(stage).store(factors * expert_scale * 256.0)
                if scatter is not None:
                    ring.buffers.targets.index(stage).store(targets)
                thread_barrier()
            mbarrier.expect(full, words.block_type.nbytes + block_scales.block_type.nbytes)
            tma_load(words, [row_tile, step * _PART, 0], full, ring.buffers.words.index(stage))
            target = ring.buffers.block_scales.index(stage)
            tma_load(block_scales, [row_tile, step * 2 * _PART], full, target)
            count += 1


@gluon.jit
def _unpack(ring: Ring, count: gl.tensor, PART: gl.constexpr, ROWS: gl.constexpr) -> gl.tensor:
    """Return one of a stage's four parts of the weights, divided by 256, as operand A."""
    stage = stage_of(ring, count)
    words = ring.buffers.words.index(stage).reshape((4 * _PART, 32)).slice(PART * _PART, _PART)
    scales = reinterpret(
        ring.buffers.block_scales.index(stage),
        gl.uint8,
        (4, _PART, 8),
        gl.SwizzledSharedLayout(1, 1, 1, [1, 0]),
    )
    return unpack_operand(words, scales.index(PART), operand_a_layout(ROWS))


@gluon.jit
def _consumer(
    ring: Ring, tiles: gl.tensor, staging: gl.shared_memory_descriptor, out: tma.tensor_descriptor,
    scattered: gl.tensor, N: gl.constexpr, K: gl.constexpr, HEIGHTS: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:  # fmt: skip
    N_TILES: gl.constexpr = (N + _BN - 1) // _BN
    STEPS: gl.constexpr = (K + _BK - 1) // _BK
    count = 0
    for work_index in range(gl.program_id(0), gl.load(tiles + 3) * N_TILES, gl.num_programs(0)):
        _, first, height = load_tile(tiles, work_index // N_TILES)
        rows, column, last = RowRange(first, height), work_index % N_TILES * _BN, count + STEPS - 1
        for i in gl.static_range(len(HEIGHTS)):
            if (height > (HEIGHTS[i - 1] if i else 0)) & (height <= HEIGHTS[i]):
                accs = _mainloop(ring, count, STEPS, HEIGHTS[i], CONSUMER)
                _epilogue(ring, last, accs, rows, column, staging, out, scattered, N, CONSUMER)
        count += STEPS
    launch_dependents()
    await_stores()


@gluon.jit
def _mainloop(
    ring: Ring, count: gl.tensor, STEPS: gl.constexpr, ROWS: gl.constexpr, CONSUMER: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Return the consumer's two parts, divided by 256, times `x[:ROWS].T`: [64, ROWS] FP32 each.

    The last stage is not released, since the epilogue reads it.
    """
    upper = gl.zeros((_PART, ROWS), gl.float32, mma_layout(ROWS))
    lower = gl.zeros((_PART, ROWS), gl.float32, mma_layout(ROWS))
    for step in range(STEPS):
        consumer_wait(ring, count)
        fence_async_shared()  # `cp.async` wrote `x`, and wgmma reads it.
        x = ring.buffers.x.index(stage_of(ring, count)).slice(0, ROWS).permute((1, 0))
        upper_weights = _unpack(ring, count, 2 * CONSUMER, ROWS)
        pending_upper = warpgroup_mma(upper_weights, x, upper, is_async=True)
        lower_weights = _unpack(ring, count, 2 * CONSUMER + 1, ROWS)
        pending_lower = warpgroup_mma(lower_weights, x, lower, is_async=True)
        upper, lower, upper_weights, lower_weights = warpgroup_mma_wait(
            0, (pending_upper, pending_lower, upper_weights, lower_weights)
        )
        consumer_release(ring, count, step < STEPS - 1)
        count += 1
    return upper, lower


@gluon.jit
def _epilogue(
    ring: Ring, count: gl.tensor, accs: gl.tuple, rows: RowRange, first_column: gl.tensor,
    staging: gl.shared_memory_descriptor, out: tma.tensor_descriptor, scattered: gl.tensor,
    N: gl.constexpr, CONSUMER: gl.constexpr,
) -> None:  # fmt: skip
    """Scale, round and store `accs`, and release the work tile's last stage, `count`."""
    ROWS: gl.constexpr = accs[0].shape[1]
    factors = ring.buffers.factors.index(stage_of(ring, count)).slice(0, ROWS)
    factors = factors.load(gl.SliceLayout(0, mma_layout(ROWS)))[None, :]
    if scattered is not None:
        targets = ring.buffers.targets.index(stage_of(ring, count)).slice(0, ROWS)
        targets = targets.load(gl.SliceLayout(1, _COPY))[:, None]
    consumer_release(ring, count)
    await_stores()
    for half in gl.static_range(2):
        part = 2 * CONSUMER + half
        block, column = staging.index(part), first_column + part * _PART
        staged = as_2d(block).slice(0, ROWS)
        staged.store((accs[half] * factors).to(gl.bfloat16).permute(1, 0))
        if scattered is None:
            store_block(out, rows, 0, column, block)
        else:
            thread_barrier()
            columns = column + gl.arange(0, _PART, gl.SliceLayout(0, _COPY))[None, :]
            target = scattered + targets.to(gl.int64) * N + columns
            gl.store(target, staged.load(_COPY), (targets >= 0) & (columns < N))
