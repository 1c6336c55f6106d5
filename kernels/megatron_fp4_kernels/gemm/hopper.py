"""The warp-specialised Hopper grouped GEMM on packed weights, for many rows an expert.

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
_STAGES = gl.constexpr(3)
_WORDS_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=64, element_bitwidth=16, rank=3)
_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
# A work tile's 256 rows of the weights are four tiles of the packed layout, here called parts.
_BN = gl.constexpr(4 * TILE_ROWS)


class _Stages(NamedTuple):
    """The pipeline's shared memory.

    x, words, block_scales: one K step of the operands.
    factors, targets: for the epilogue, each row's product of global scales, and its row in the
        scattered output or -1.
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
        None if scatter is None else out, *weights.shape[1:], **LAUNCH, launch_pdl=True,
    )  # fmt: skip


@quick_launch
@gluon.jit
def _hopper_gemm(
    x: gl.tensor, gather: gl.tensor, row_scales: gl.tensor, words: tma.tensor_descriptor,
    block_scales: tma.tensor_descriptor, expert_scales: gl.tensor, tiles: gl.tensor,
    out: tma.tensor_descriptor, scatter: gl.tensor, scattered: gl.tensor,
    N: gl.constexpr, K: gl.constexpr,
) -> None:  # fmt: skip
    ROWS: gl.constexpr = out.block_shape[2]
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    stages = _Stages(
        gl.allocate_shared_memory(gl.bfloat16, [_STAGES, ROWS, _BK], gl.NVMMASharedLayout(128, 16)),
        allocate_blocks(words, _STAGES),
        allocate_blocks(block_scales, _STAGES),
        gl.allocate_shared_memory(gl.float32, [_STAGES, ROWS], FLAT),
        gl.allocate_shared_memory(gl.int32, [_STAGES, ROWS], FLAT),
    )
    # Each producer thread arrives when its part of `x` has landed. One more arrival is the TMA's.
    ring, staging = allocate_ring(stages, _STAGES, 128 + 1), allocate_blocks(out, 4)
    matrices = (words, block_scales, expert_scales)
    await_inputs(LAUNCH_DEPENDENTS=False)
    gl.warp_specialize(
        [
            (_consumer, (ring, tiles, staging, out, scattered, N, K, 0)),
            (_consumer, (ring, tiles, staging, out, scattered, N, K, 1)),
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
        factors = gl.full((ROWS,), 1.0, gl.float32, ROW_PER_THREAD)
        if row_scales is not None:
            factors = gl.load(
                row_scales + indexed_rows(gather, first, height, ROWS, ROW_PER_THREAD)
            )
        factors *= gl.load(expert_scales + expert)
        if scatter is not None:
            row = gl.arange(0, ROWS, ROW_PER_THREAD)
            targets = gl.load(scatter + first + row, row < height, -1)
        row_tile = expert * row_tiles(N) + work_index % N_TILES * 4
        for step in range((K + _BK - 1) // _BK):
            full, stage = producer_acquire(ring, count), stage_of(ring, count)
            in_bounds = k < K - step * _BK if K % _BK else None
            async_load(ring.buffers.x.index(stage), rows + step * _BK, in_bounds)
            async_copy.mbarrier_arrive(full, increment_count=False)
            ring.buffers.factors.index(stage).store(factors)
            if scatter is not None:
                ring.buffers.targets.index(stage).store(targets)
            thread_barrier()
            mbarrier.expect(full, words.block_type.nbytes + block_scales.block_type.nbytes)
            tma_load(words, [row_tile, step * _PART, 0], full, ring.buffers.words.index(stage))
            target = ring.buffers.block_scales.index(stage)
            tma_load(block_scales, [row_tile, step * 2 * _PART], full, target)
            count += 1


@gluon.jit
def _unpack(ring: Ring, count: gl.tensor, PART: gl.constexpr) -> gl.tensor:
    """Return one of a stage's four parts of the weights, divided by 256, as operand A."""
    OPERAND_A: gl.constexpr = operand_a_layout(ring.buffers.x.shape[1])
    stage = stage_of(ring, count)
    words = ring.buffers.words.index(stage).reshape((4 * _PART, 32)).slice(PART * _PART, _PART)
    scales = reinterpret(
        ring.buffers.block_scales.index(stage),
        gl.uint8,
        (4, _PART, 8),
        gl.SwizzledSharedLayout(1, 1, 1, [1, 0]),
    )
    return unpack_operand(words, scales.index(PART), OPERAND_A)


@gluon.jit
def _consumer(
    ring: Ring, tiles: gl.tensor, staging: gl.shared_memory_descriptor, out: tma.tensor_descriptor,
    scattered: gl.tensor, N: gl.constexpr, K: gl.constexpr, CONSUMER: gl.constexpr,
) -> None:  # fmt: skip
    N_TILES: gl.constexpr = (N + _BN - 1) // _BN
    ROWS: gl.constexpr = ring.buffers.x.shape[1]
    STEPS: gl.constexpr = (K + _BK - 1) // _BK
    count = 0
    for work_index in range(gl.program_id(0), gl.load(tiles + 3) * N_TILES, gl.num_programs(0)):
        _, first, height = load_tile(tiles, work_index // N_TILES)
        upper = gl.zeros((_PART, ROWS), gl.float32, mma_layout(ROWS))
        lower = gl.zeros((_PART, ROWS), gl.float32, mma_layout(ROWS))
        for step in range(STEPS):
            consumer_wait(ring, count)
            fence_async_shared()  # `cp.async` wrote `x`, and wgmma reads it.
            x = ring.buffers.x.index(stage_of(ring, count)).permute((1, 0))
            upper_weights = _unpack(ring, count, 2 * CONSUMER)
            pending_upper = warpgroup_mma(upper_weights, x, upper, is_async=True)
            lower_weights = _unpack(ring, count, 2 * CONSUMER + 1)
            pending_lower = warpgroup_mma(lower_weights, x, lower, is_async=True)
            upper, lower, upper_weights, lower_weights = warpgroup_mma_wait(
                0, (pending_upper, pending_lower, upper_weights, lower_weights)
            )
            consumer_release(ring, count, step < STEPS - 1)
            count += 1
        factors = ring.buffers.factors.index(stage_of(ring, count - 1))
        factors = factors.load(gl.SliceLayout(0, mma_layout(ROWS)))[None, :]
        if scattered is not None:
            targets = ring.buffers.targets.index(stage_of(ring, count - 1))
            targets = targets.load(gl.SliceLayout(1, _COPY))[:, None]
        consumer_release(ring, count - 1)
        await_stores()
        for half in gl.static_range(2):
            part, acc = 2 * CONSUMER + half, lower if half else upper
            block = staging.index(part)
            as_2d(block).permute((1, 0)).store((acc * 256.0 * factors).to(gl.bfloat16))
            column = (work_index % N_TILES * 4 + part) * _PART
            if scattered is None:
                store_block(out, RowRange(first, height), 0, column, block)
            else:
                thread_barrier()
                columns = column + gl.arange(0, _PART, gl.SliceLayout(0, _COPY))[None, :]
                target = scattered + targets.to(gl.int64) * N + columns
                gl.store(target, as_2d(block).load(_COPY), (targets >= 0) & (columns < N))
    launch_dependents()
    await_stores()
