"""The first kernel of split-KV decode, for Hopper. It gives the portable kernel's bits.

Plain Triton starts a block's loads only when the previous block is done, unless it gets so much
shared memory that two programs no longer fit on an SM. Here `cp.async` always keeps the next
blocks' loads in flight. An FP8 cache with heads of 128 has a faster kernel, in `decode_fp8.py`.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma_wait,
)

from ...formats import fp8_kv
from ...runtime import warp_groups as wg
from ...runtime.pdl import await_inputs
from ...runtime.triton_compat import async_load, thread_barrier
from ..cache import PagedCache, cache_pointers
from ..decode import DecodeJob, Partials, decode_programs, ends_segment, read_job, segment_arguments
from ..sequences import Sequences
from ..softmax import EMPTY_MAX, softmax_step
from .blocks import BLOCK, page_of, positions, start_accumulate, start_scores

_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class _Stages(NamedTuple):
    """The pipeline's shared memory. Stage s has its keys at index 2s, and its values at 2s + 1.

    blocks: [2 * stages, BLOCK, D], in the cache's dtype.
    scales: [2 * stages, BLOCK] FP32, for an FP8 cache.
    """

    blocks: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor


def attend_segments(
    qkv: Tensor, sequences: Sequences, scale: float, cache: PagedCache, partials: Partials
) -> None:
    """Fill `partials` with the Hopper kernel."""
    _attend_segments[(decode_programs(qkv.device, qkv.shape[1]),)](
        *segment_arguments(qkv, sequences, scale, cache, partials), 4 if cache.is_fp8 else 3,
        num_warps=4, enable_fp_fusion=False, launch_pdl=True,
    )  # fmt: skip


@gluon.constexpr_function
def _copy_layout(columns: int, bits: int) -> gl.BlockedLayout:
    """Return the layout in which each thread copies 16 bytes of a row."""
    per_thread = 128 // bits
    return gl.BlockedLayout(
        [1, per_thread], [32 * per_thread // columns, columns // per_thread], [4, 1], [1, 0]
    )


@gluon.constexpr_function
def _block_layout(columns: int, bits: int) -> gl.NVMMASharedLayout:
    if bits == 8:
        return gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    return gl.NVMMASharedLayout.get_default_for([BLOCK.value, columns], gl.bfloat16)


@gluon.jit
def _start_loading(
    stages: _Stages, pointers: gl.tuple, job: DecodeJob, first: gl.tensor, page: gl.tensor,
    KV_HEADS: gl.constexpr, PAGE: gl.constexpr,
) -> None:  # fmt: skip
    """Start copying the block at position `first` into its stage. Keys past the end are zeros."""
    D: gl.constexpr = stages.blocks.shape[2]
    COPY: gl.constexpr = _copy_layout(D, stages.blocks.dtype.primitive_bitwidth)
    if first < job.end:
        stage, head = _stage_of(stages, first), page.to(gl.int64) * KV_HEADS + job.head
        key = gl.arange(0, BLOCK, gl.SliceLayout(1, COPY))[:, None]
        offsets = key * D + gl.arange(0, D, gl.SliceLayout(0, COPY))[None, :]
        for part in gl.static_range(2):
            source = pointers[part] + (head * PAGE + first % PAGE) * D
            async_load(stages.blocks.index(stage + part), source + offsets, first + key < job.end)
            if stages.blocks.dtype == gl.uint8:
                slot = gl.arange(0, BLOCK, gl.BlockedLayout([1], [32], [4], [0]))
                scales = pointers[2] + (2 * head + part) * PAGE + first % PAGE + slot
                async_load(stages.scales.index(stage + part), scales, first + slot < job.end)
    async_copy.commit_group()


@gluon.jit
def _stage_of(stages: _Stages, first: gl.tensor) -> gl.tensor:
    """Return the index in `stages` of the keys of the block at position `first`."""
    return first // BLOCK % (stages.blocks.shape[0] // 2) * 2


@gluon.jit
def _operand(
    stages: _Stages, index: gl.tensor, decoded: gl.shared_memory_descriptor
) -> gl.shared_memory_descriptor:
    """Return a loaded block as a BF16 wgmma operand. FP8 is first dequantised into `decoded`."""
    block = stages.blocks.index(index)
    if block.dtype == gl.uint8:
        COPY: gl.constexpr = _copy_layout(block.shape[1], 16)
        scales = stages.scales.index(index).load(gl.SliceLayout(1, COPY))
        decoded.store(fp8_kv.decode(block.load(COPY), scales))
        fence_async_shared()
        thread_barrier()
        return decoded
    else:  # noqa: RET505  # Only one branch is compiled, and their types differ.
        return block


@gluon.jit(do_not_specialize=["query_length", "segments", "pages_stride"])
def _attend_segments(
    qkv: gl.tensor, jobs: gl.tensor, kv_lengths: gl.tensor, accs: gl.tensor, statistics: gl.tensor,
    query_length: gl.int32, segments: gl.int32,
    addresses: gl.tensor, pages: gl.tensor, pages_stride: gl.int32, PAGE: gl.constexpr,
    FP8: gl.constexpr, SCALE: gl.constexpr, KV_HEADS: gl.constexpr, Q_PER_KV: gl.constexpr,
    D: gl.constexpr, SEGMENT: gl.constexpr, JOB_TOKENS: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    """Write the softmax state of each job's rows, for each of the job's segments.

    Reduction order: a segment's blocks ascending, from an empty state.
    """
    ROWS: gl.constexpr = gl.SliceLayout(1, wg.mma_layout(BLOCK))
    OUT: gl.constexpr = wg.mma_layout(D)
    OPERAND_A: gl.constexpr = wg.operand_a_layout(BLOCK)
    pointers = cache_pointers(addresses, FP8)
    CACHE_DTYPE: gl.constexpr = pointers[0].dtype.element_ty
    stages = _Stages(
        gl.allocate_shared_memory(
            CACHE_DTYPE, [2 * STAGES, BLOCK, D], _block_layout(D, CACHE_DTYPE.primitive_bitwidth)
        ),
        gl.allocate_shared_memory(gl.float32, [2 * STAGES, BLOCK], _FLAT),
    )
    decoded = gl.allocate_shared_memory(gl.bfloat16, [2, BLOCK, D], _block_layout(D, 16))
    row = gl.arange(0, BLOCK, ROWS)
    for index in range(gl.program_id(0), gl.load(jobs) * KV_HEADS, gl.num_programs(0)):
        job = read_job(
            jobs, index, row, kv_lengths, query_length, KV_HEADS, Q_PER_KV, SEGMENT, JOB_TOKENS
        )
        sequence_pages, valid = pages + job.sequence * pages_stride, job.position >= 0
        min_position = gl.min(gl.where(valid, job.position, job.end), 0)
        first_pages = ()  # type: tuple[gl.tensor, ...]
        for ahead in gl.static_range(STAGES):
            first_pages += (page_of(sequence_pages, job, job.begin + ahead * BLOCK, PAGE),)
        await_inputs(LAUNCH_DEPENDENTS=False)
        thread_barrier()  # Every warp is done with the previous job's stages.
        for ahead in gl.static_range(STAGES - 1):
            first = job.begin + ahead * BLOCK
            _start_loading(stages, pointers, job, first, first_pages[ahead], KV_HEADS, PAGE)
        page = first_pages[STAGES - 1]

        group = job.token * KV_HEADS + job.head
        query = gl.where(valid, group * (Q_PER_KV + 2) + row % Q_PER_KV, -1)
        query = gl.convert_layout(query, gl.SliceLayout(1, OPERAND_A), True)[:, None]
        q = gl.load(
            qkv + query * D + gl.arange(0, D, gl.SliceLayout(0, OPERAND_A))[None, :],
            query >= 0,
            0.0,
        )
        first_partial = (group * Q_PER_KV + row % Q_PER_KV) * segments
        acc = gl.zeros((BLOCK, D), gl.float32, OUT)
        row_max = gl.full((BLOCK,), EMPTY_MAX, gl.float32, ROWS)
        row_sum = gl.zeros_like(row_max)
        for first in range(job.begin, job.end, BLOCK):
            async_copy.wait_group(STAGES - 2)
            if not FP8:
                fence_async_shared()
            thread_barrier()  # This block has arrived, and the previous block's stage is free.
            stage, prefetch_at = _stage_of(stages, first), first + (STAGES - 1) * BLOCK
            pending = start_scores(q, _operand(stages, stage, decoded.index(0)))
            _start_loading(stages, pointers, job, prefetch_at, page, KV_HEADS, PAGE)
            page = page_of(sequence_pages, job, prefetch_at + BLOCK, PAGE)
            values = _operand(stages, stage + 1, decoded.index(1))
            scores, q = warpgroup_mma_wait(0, (pending, q))

            if first + BLOCK - 1 > min_position:
                visible = positions(first // BLOCK, 1)[None, :] <= job.position[:, None]
                scores = gl.where(visible, scores, -float("inf"))
            probs, rescale, row_max, row_sum = softmax_step(row_max, row_sum, scores, SCALE)
            acc *= gl.convert_layout(rescale, gl.SliceLayout(1, OUT), True)[:, None]
            acc = warpgroup_mma_wait(0, start_accumulate(probs, values, acc))[0]
            if ends_segment(job, first + BLOCK, SEGMENT):
                partial = gl.where(valid, first_partial + first // SEGMENT, -1).to(gl.int64)
                gl.store(statistics + 2 * partial, row_max, valid)
                gl.store(statistics + 2 * partial + 1, row_sum, valid)
                acc_partial = gl.convert_layout(partial, gl.SliceLayout(1, OUT), True)[:, None]
                gl.store(
                    accs + acc_partial * D + gl.arange(0, D, gl.SliceLayout(0, OUT))[None, :],
                    acc,
                    acc_partial >= 0,
                )
                acc, row_sum = gl.zeros_like(acc), gl.zeros_like(row_sum)
                row_max = gl.full((BLOCK,), EMPTY_MAX, gl.float32, ROWS)
    await_inputs()
