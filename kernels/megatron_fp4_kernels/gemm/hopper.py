"""The grouped GEMM on packed weights for many rows, on sm_90. It has the streamed GEMM's bits.

A job is a tile of rows times 256 rows of the weights. Each warpgroup takes half of those, and
unpacks 64 in registers while the tensor cores multiply the 64 before.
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

from ..formats.shift_mask import (
    TILE_COLUMNS,
    TILE_ROWS,
    ShiftMaskWeights,
    row_tiles,
    unpack_codes,
    unpack_scales,
)
from ..moe.grouping import Grouping, load_tile
from ..runtime.descriptors import tile_descriptor
from ..runtime.kernel_path import multiprocessors
from ..runtime.launch import quick_launch
from ..runtime.pdl import admit_next_kernel, await_inputs
from ..runtime.triton_compat import async_load, reinterpret, thread_barrier, tma_load
from ..runtime.warp_groups import (
    LAUNCH,
    UNSWIZZLED,
    Ring,
    Span,
    await_room,
    await_stage,
    await_stores,
    left_layout,
    matrix_of,
    new_blocks,
    new_ring,
    product_layout,
    release,
    span_descriptor,
    stage_of,
    store_block,
)

_PART, _DEPTH = gl.constexpr(TILE_ROWS), gl.constexpr(TILE_COLUMNS)
_STAGES = gl.constexpr(3)
_WORDS_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=64, element_bitwidth=16, rank=3)
_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
# A job's columns are four of the packed layout's tiles, here called parts.
_STRIP = gl.constexpr(4 * TILE_ROWS)


class _Stages(NamedTuple):
    """For the end of a job, each row has its product of global scales, and its target or -1."""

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
    """Write `x[gather] @ weights[expert].T` to `out[scatter]`. `row_scales` is indexed as `x`."""
    # The copy engine moves at most 256 elements along an axis, so the scales go as words.
    all_row_tiles = weights.tiles[0] * weights.tiles[1]
    words = weights.words.view(all_row_tiles, -1, 32)
    scales = weights.scales.view(all_row_tiles, -1).view(torch.int32)
    _hopper_gemm[(multiprocessors(x.device),)](
        x, gather, row_scales,
        tile_descriptor(words, (4, TILE_ROWS, 32), _WORDS_LAYOUT),
        tile_descriptor(scales, (4, 2 * TILE_ROWS), UNSWIZZLED),
        weights.global_scale, grouping.tiles, span_descriptor(out, grouping.tile_rows, TILE_ROWS),
        scatter, None if scatter is None else out, *weights.shape[1:], **LAUNCH, launch_pdl=True,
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
        gl.allocate_shared_memory(
            gl.bfloat16, [_STAGES, ROWS, _DEPTH], gl.NVMMASharedLayout(128, 16)
        ),
        new_blocks(words, _STAGES),
        new_blocks(block_scales, _STAGES),
        gl.allocate_shared_memory(gl.float32, [_STAGES, ROWS], FLAT),
        gl.allocate_shared_memory(gl.int32, [_STAGES, ROWS], FLAT),
    )
    # Each of the loader's threads arrives once its rows are there, and one more for the weights.
    ring, staging = new_ring(stages, _STAGES, 128 + 1), new_blocks(out, 4)
    matrices = (words, block_scales, expert_scales)
    await_inputs(BRIEF=False)
    gl.warp_specialize(
        [
            (_multiply, (ring, tiles, staging, out, scattered, N, K, 0)),
            (_multiply, (ring, tiles, staging, out, scattered, N, K, 1)),
            (_load, (ring, tiles, x, gather, scatter, row_scales, matrices, N, K)),
        ],
        worker_num_warps=(4, 4),
        worker_num_regs=(224, 56),
    )


@gluon.jit
def _sources(
    gather: gl.tensor, first: gl.tensor, height: gl.tensor, ROWS: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """A tile's rows of `x`. Its last one also stands in for those that it lacks."""
    rows = first + gl.minimum(gl.arange(0, ROWS, LAYOUT), height - 1)
    return rows if gather is None else gl.load(gather + rows)


@gluon.jit
def _load(
    ring: Ring, tiles: gl.tensor, x: gl.tensor, gather: gl.tensor, scatter: gl.tensor,
    row_scales: gl.tensor, matrices: gl.tuple, N: gl.constexpr, K: gl.constexpr,
) -> None:  # fmt: skip
    words, block_scales, expert_scales = matrices
    STRIPS: gl.constexpr = (N + _STRIP - 1) // _STRIP
    ROWS: gl.constexpr = ring.buffers.x.shape[1]
    ONE_EACH: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    turn = 0
    for job in range(gl.program_id(0), gl.load(tiles + 3) * STRIPS, gl.num_programs(0)):
        expert, first, height = load_tile(tiles, job // STRIPS)
        k = gl.arange(0, _DEPTH, gl.SliceLayout(0, _COPY))[None, :]
        sources = _sources(gather, first, height, ROWS, gl.SliceLayout(1, _COPY))
        rows = x + sources.to(gl.int64)[:, None] * K + k
        factors = gl.full((ROWS,), 1.0, gl.float32, ONE_EACH)
        if row_scales is not None:
            factors = gl.load(row_scales + _sources(gather, first, height, ROWS, ONE_EACH))
        factors *= gl.load(expert_scales + expert)
        if scatter is not None:
            row = gl.arange(0, ROWS, ONE_EACH)
            targets = gl.load(scatter + first + row, row < height, -1)
        row_tile = expert * row_tiles(N) + job % STRIPS * 4
        for step in range((K + _DEPTH - 1) // _DEPTH):
            filled, stage = await_room(ring, turn), stage_of(ring, turn)
            inside = k < K - step * _DEPTH if K % _DEPTH else None
            async_load(ring.buffers.x.index(stage), rows + step * _DEPTH, inside)
            async_copy.mbarrier_arrive(filled, increment_count=False)
            ring.buffers.factors.index(stage).store(factors)
            if scatter is not None:
                ring.buffers.targets.index(stage).store(targets)
            thread_barrier()
            mbarrier.expect(filled, words.block_type.nbytes + block_scales.block_type.nbytes)
            tma_load(words, [row_tile, step * _PART, 0], filled, ring.buffers.words.index(stage))
            target = ring.buffers.block_scales.index(stage)
            tma_load(block_scales, [row_tile, step * 2 * _PART], filled, target)
            turn += 1


@gluon.jit
def _unpack(ring: Ring, turn: gl.tensor, PART: gl.constexpr) -> gl.tensor:
    """One of a stage's four tiles of weights, over 256, as the left operand."""
    LEFT: gl.constexpr = left_layout(ring.buffers.x.shape[1])
    stage = stage_of(ring, turn)
    words = ring.buffers.words.index(stage).reshape((4 * _PART, 32)).slice(PART * _PART, _PART)
    codes = unpack_codes(words.load(LEFT))
    scales = reinterpret(
        ring.buffers.block_scales.index(stage),
        gl.uint8,
        (4, _PART, 8),
        gl.SwizzledSharedLayout(1, 1, 1, [1, 0]),
    )
    scales = unpack_scales(scales.index(PART).load(gl.SliceLayout(2, codes.type.layout)))
    values = gl.reshape(codes * scales[:, :, None], (_PART, _DEPTH))
    return gl.convert_layout(values, LEFT, True)


@gluon.jit
def _multiply(
    ring: Ring, tiles: gl.tensor, staging: gl.shared_memory_descriptor, out: tma.tensor_descriptor,
    scattered: gl.tensor, N: gl.constexpr, K: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    STRIPS: gl.constexpr = (N + _STRIP - 1) // _STRIP
    ROWS: gl.constexpr = ring.buffers.x.shape[1]
    STEPS: gl.constexpr = (K + _DEPTH - 1) // _DEPTH
    turn = 0
    for job in range(gl.program_id(0), gl.load(tiles + 3) * STRIPS, gl.num_programs(0)):
        _, first, height = load_tile(tiles, job // STRIPS)
        upper = gl.zeros((_PART, ROWS), gl.float32, product_layout(ROWS))
        lower = gl.zeros((_PART, ROWS), gl.float32, product_layout(ROWS))
        for step in range(STEPS):
            await_stage(ring, turn)
            fence_async_shared()  # Ordinary copies wrote `x`, and the tensor cores read it.
            x = ring.buffers.x.index(stage_of(ring, turn)).permute((1, 0))
            one = _unpack(ring, turn, 2 * GROUP)
            upper_sum = warpgroup_mma(one, x, upper, is_async=True)
            two = _unpack(ring, turn, 2 * GROUP + 1)
            lower_sum = warpgroup_mma(two, x, lower, is_async=True)
            upper, lower, one, two = warpgroup_mma_wait(0, (upper_sum, lower_sum, one, two))
            release(ring, turn, step < STEPS - 1)
            turn += 1
        factors = ring.buffers.factors.index(stage_of(ring, turn - 1))
        factors = factors.load(gl.SliceLayout(0, product_layout(ROWS)))[None, :]
        if scattered is not None:
            targets = ring.buffers.targets.index(stage_of(ring, turn - 1))
            targets = targets.load(gl.SliceLayout(1, _COPY))[:, None]
        release(ring, turn - 1)
        await_stores()
        for half in gl.static_range(2):
            part, acc = 2 * GROUP + half, lower if half else upper
            block = staging.index(part)
            matrix_of(block).permute((1, 0)).store((acc * 256.0 * factors).to(gl.bfloat16))
            column = (job % STRIPS * 4 + part) * _PART
            if scattered is None:
                store_block(out, Span(first, height), 0, column, block)
            else:
                thread_barrier()
                columns = column + gl.arange(0, _PART, gl.SliceLayout(0, _COPY))[None, :]
                target = scattered + targets.to(gl.int64) * N + columns
                gl.store(target, matrix_of(block).load(_COPY), (targets >= 0) & (columns < N))
    admit_next_kernel()
    await_stores()
