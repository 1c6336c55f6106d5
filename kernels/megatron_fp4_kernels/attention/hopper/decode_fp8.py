"""The first kernel of split-KV decode on an FP8 cache, for Hopper and heads of 128.

The kernel in `decode.py` pads a job to 64 query rows, and dequantises keys and values through
shared memory, so on FP8 it is bound by instructions. This one computes the transposes, `K @ Q.T`
and `V.T @ P.T`. Keys and values are then wgmma's A operand, which goes from the cache's codes to
the tensor cores in registers, and the query rows are the N axis, which may be as short as 8.

Its bits are those of every other attention kernel. Swapping the operands of a product, and
permuting its K axis within groups of 16, change no sum on Hopper's tensor cores. The scores are
transposed back for the softmax, so that a row's sum keeps its order.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...formats.fp8_kv import decode_pairs
from ...runtime import warp_groups as wg
from ...runtime.pdl import await_inputs
from ...runtime.triton_compat import async_load, thread_barrier
from ..cache import PagedCache, cache_pointers
from ..decode import (
    DecodeJob,
    Partials,
    count_job_tokens,
    decode_programs,
    ends_segment,
    read_job,
    segment_arguments,
)
from ..sequences import Sequences
from ..softmax import EMPTY_MAX, softmax_step
from .blocks import BLOCK, page_of

HEAD_DIM = 128
# The tile heights that are compiled. Each job takes the smallest that holds its query rows.
_TILE_ROWS = (8, 16, 32)
JOB_ROWS = _TILE_ROWS[-1]
# A block's steps depend on each other, so three programs share an SM to hide their latency.
PROGRAMS_PER_SM, _MAX_REGISTERS = 3, 168
_STAGES = 2

# A row's keys lie in the same registers and lanes as in an MMA's output, which fixes a sum's order.
_SOFTMAX = gl.constexpr(gl.BlockedLayout([1, 2], [8, 4], [4, 1], [1, 0]))
_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class _Stages(NamedTuple):
    """The pipeline's shared memory.

    codes: [2 * stages, BLOCK, D / 2] int16, each stage's keys and then its values. An element is a
        pair of codes, since `ldmatrix` moves and transposes 16 bits at a time.
    scales: [stages, 2 * BLOCK] FP32, those of the keys and then those of the values.
    """

    codes: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor


def attend_segments(
    qkv: Tensor, sequences: Sequences, scale: float, cache: PagedCache, partials: Partials
) -> None:
    """Fill `partials`, for jobs of at most JOB_ROWS query rows."""
    _attend_segments[(decode_programs(qkv.device, qkv.shape[1], PROGRAMS_PER_SM),)](
        *segment_arguments(qkv, sequences, scale, cache, partials, JOB_ROWS), _TILE_ROWS, _STAGES,
        num_warps=4, maxnreg=_MAX_REGISTERS, enable_fp_fusion=False, launch_pdl=True,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["query_length", "segments", "pages_stride"])
def _attend_segments(
    qkv: gl.tensor, jobs: gl.tensor, kv_lengths: gl.tensor, accs: gl.tensor, statistics: gl.tensor,
    query_length: gl.int32, segments: gl.int32,
    addresses: gl.tensor, pages: gl.tensor, pages_stride: gl.int32, PAGE: gl.constexpr,
    FP8: gl.constexpr, SCALE: gl.constexpr, KV_HEADS: gl.constexpr, Q_PER_KV: gl.constexpr,
    D: gl.constexpr, SEGMENT: gl.constexpr, JOB_TOKENS: gl.constexpr,
    TILE_ROWS: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    """Write the softmax state of each job's rows, for each of the job's segments.

    Reduction order: a segment's blocks ascending, from an empty state.
    """
    pointers = cache_pointers(addresses, FP8)
    stages = _Stages(
        gl.allocate_shared_memory(
            gl.int16, [2 * STAGES, BLOCK, D // 2], gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
        ),
        gl.allocate_shared_memory(gl.float32, [STAGES, 2 * BLOCK], _FLAT),
    )
    lane = gl.arange(0, 32, gl.BlockedLayout([1], [32], [4], [0]))
    # Each height has its own loop over the jobs. In one loop their invariants would spill.
    for tile in gl.static_range(len(TILE_ROWS)):
        for index in range(gl.program_id(0), gl.load(jobs) * KV_HEADS, gl.num_programs(0)):
            rows = count_job_tokens(jobs, index, lane, KV_HEADS, JOB_TOKENS) * Q_PER_KV
            if (rows > (TILE_ROWS[tile - 1] if tile else 0)) & (rows <= TILE_ROWS[tile]):
                row = gl.arange(0, TILE_ROWS[tile], gl.SliceLayout(1, _SOFTMAX))
                job = read_job(
                    jobs, index, row, kv_lengths, query_length,
                    KV_HEADS, Q_PER_KV, SEGMENT, JOB_TOKENS,
                )  # fmt: skip
                group, valid = job.token * KV_HEADS + job.head, job.position >= 0
                _attend_job(
                    stages, pointers, job, pages + job.sequence * pages_stride,
                    qkv + (group * (Q_PER_KV + 2) + row % Q_PER_KV) * D, accs, statistics,
                    gl.where(valid, group * Q_PER_KV + row % Q_PER_KV, -1) * segments,
                    PAGE, SCALE, KV_HEADS, SEGMENT,
                )  # fmt: skip
    await_inputs()


@gluon.jit
def _attend_job(
    stages: _Stages, pointers: gl.tuple, job: DecodeJob, pages: gl.tensor,
    q_rows: gl.tensor, accs: gl.tensor, statistics: gl.tensor, first_partial: gl.tensor,
    PAGE: gl.constexpr, SCALE: gl.constexpr, KV_HEADS: gl.constexpr, SEGMENT: gl.constexpr,
) -> None:  # fmt: skip
    """Run one job.

    q_rows: [rows], a pointer to each row's query.
    first_partial: [rows], the index of each row's state for segment 0. Negative for padding.
    """
    ROWS: gl.constexpr = q_rows.shape[0]
    STAGES: gl.constexpr = stages.scales.shape[0]
    D: gl.constexpr = 2 * stages.codes.shape[2]
    OUT: gl.constexpr = wg.mma_layout(ROWS)
    OPERAND_A: gl.constexpr = wg.operand_a_layout(ROWS)
    valid = job.position >= 0
    min_position = gl.min(gl.where(valid, job.position, job.end), 0)
    first_pages = ()  # type: tuple[gl.tensor, ...]
    for ahead in gl.static_range(STAGES + 1):
        first_pages += (page_of(pages, job, job.begin + ahead * BLOCK, PAGE),)
    await_inputs(LAUNCH_DEPENDENTS=False)
    thread_barrier()  # Every warp is done with the previous job's shared memory.
    for ahead in gl.static_range(STAGES):
        first = job.begin + ahead * BLOCK
        _start_loading(stages, pointers, job, first, first_pages[ahead], KV_HEADS, PAGE)
    page = first_pages[STAGES]

    d = gl.arange(0, D, gl.SliceLayout(0, _SOFTMAX))
    q = gl.load(q_rows[:, None] + d[None, :], valid[:, None], 0.0)
    queries = _operand_b_memory(ROWS, D)
    queries.store(_even_then_odd(q.reshape(ROWS, D // 2, 2)))
    fence_async_shared()
    probs_memory = _operand_b_memory(ROWS, BLOCK)
    rescale_memory = gl.allocate_shared_memory(gl.float32, [ROWS], _FLAT)
    acc_partial = gl.convert_layout(first_partial, gl.SliceLayout(0, OUT))
    # The transposed accumulator, as its even and its odd head dimensions.
    even, odd = gl.zeros((D // 2, ROWS), gl.float32, OUT), gl.zeros((D // 2, ROWS), gl.float32, OUT)
    row_max = gl.full((ROWS,), EMPTY_MAX, gl.float32, gl.SliceLayout(1, _SOFTMAX))
    row_sum = gl.zeros_like(row_max)
    for first in range(job.begin, job.end, BLOCK):
        async_copy.wait_group(STAGES - 1)
        thread_barrier()  # Every thread's part of this block has arrived.
        stage = first // BLOCK % STAGES
        scales = stages.scales.index(stage)
        k_scales = scales.slice(0, BLOCK).load(gl.SliceLayout(1, OPERAND_A))
        k_even, k_odd = decode_pairs(
            stages.codes.index(2 * stage).load(OPERAND_A), k_scales[:, None]
        )
        k = gl.convert_layout(_even_then_odd(gl.join(k_even, k_odd)), OPERAND_A, True)
        unused = gl.zeros((BLOCK, ROWS), gl.float32, OUT)
        pending = warpgroup_mma(k, queries.permute((1, 0)), unused, use_acc=False, is_async=True)
        v_scales = scales.slice(BLOCK, BLOCK).load(gl.SliceLayout(0, OPERAND_A))
        v_codes = stages.codes.index(2 * stage + 1).permute((1, 0)).load(OPERAND_A)
        scores, k = warpgroup_mma_wait(0, (pending, k))
        # This has a barrier, after which every warp has the stage in registers.
        scores = gl.convert_layout(scores.permute(1, 0), _SOFTMAX)
        prefetch_at = first + STAGES * BLOCK
        _start_loading(stages, pointers, job, prefetch_at, page, KV_HEADS, PAGE)
        page = page_of(pages, job, prefetch_at + BLOCK, PAGE)

        if first + BLOCK - 1 > min_position:
            key = first + gl.arange(0, BLOCK, gl.SliceLayout(0, _SOFTMAX))
            scores = gl.where(key[None, :] <= job.position[:, None], scores, -float("inf"))
        probs, rescale, row_max, row_sum = softmax_step(row_max, row_sum, scores, SCALE)
        probs_memory.store(probs.to(gl.bfloat16))
        rescale_memory.store(rescale)
        v_even, v_odd = decode_pairs(v_codes, v_scales[None, :])
        fence_async_shared()
        thread_barrier()
        factor = rescale_memory.load(gl.SliceLayout(0, OUT))[None, :]
        even, odd = even * factor, odd * factor
        pending_even = warpgroup_mma(v_even, probs_memory.permute((1, 0)), even, is_async=True)
        pending_odd = warpgroup_mma(v_odd, probs_memory.permute((1, 0)), odd, is_async=True)
        even, odd, v_even, v_odd = warpgroup_mma_wait(0, (pending_even, pending_odd, v_even, v_odd))

        if ends_segment(job, first + BLOCK, SEGMENT):
            partial = (first_partial + first // SEGMENT).to(gl.int64)
            gl.store(statistics + 2 * partial, row_max, valid)
            gl.store(statistics + 2 * partial + 1, row_sum, valid)
            _store_acc(accs, acc_partial + first // SEGMENT, even, odd)
            even, odd, row_sum = gl.zeros_like(even), gl.zeros_like(odd), gl.zeros_like(row_sum)
            row_max = gl.full((ROWS,), EMPTY_MAX, gl.float32, gl.SliceLayout(1, _SOFTMAX))


@gluon.jit
def _start_loading(
    stages: _Stages, pointers: gl.tuple, job: DecodeJob, first: gl.tensor, page: gl.tensor,
    KV_HEADS: gl.constexpr, PAGE: gl.constexpr,
) -> None:  # fmt: skip
    """Start copying the block at position `first` into its stage.

    Keys past the job's end get a scale of zero. Any code decodes to a finite number, so they are
    zeros whatever their memory holds.
    """
    PAIRS: gl.constexpr = stages.codes.shape[2]
    if first < job.end:
        stage = first // BLOCK % stages.scales.shape[0]
        head = page.to(gl.int64) * KV_HEADS + job.head
        key = gl.arange(0, BLOCK, gl.SliceLayout(1, _COPY))[:, None]
        offsets = key * PAIRS + gl.arange(0, PAIRS, gl.SliceLayout(0, _COPY))[None, :]
        for part in gl.static_range(2):
            pairs = pointers[part].to(gl.pointer_type(gl.int16))
            block = pairs + (head * PAGE + first % PAGE) * PAIRS
            async_load(stages.codes.index(2 * stage + part), block + offsets)
        index = gl.arange(0, 2 * BLOCK, gl.BlockedLayout([1], [32], [4], [0]))
        scales = pointers[2] + 2 * head * PAGE + first % PAGE
        scales += index // BLOCK * PAGE + index % BLOCK
        async_load(stages.scales.index(stage), scales, first + index % BLOCK < job.end)
    async_copy.commit_group()


@gluon.jit
def _operand_b_memory(ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.shared_memory_descriptor:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, COLUMNS], gl.bfloat16)
    return gl.allocate_shared_memory(gl.bfloat16, [ROWS, COLUMNS], LAYOUT)


@gluon.jit
def _even_then_odd(pairs: gl.tensor) -> gl.tensor:
    """Flatten `pairs` [rows, D / 2, 2] so that each 16 columns are 8 even and then 8 odd ones.

    That is the order in which a thread's decoded keys already lie in its A operand's registers.
    """
    ROWS: gl.constexpr = pairs.shape[0]
    D: gl.constexpr = 2 * pairs.shape[1]
    return pairs.reshape(ROWS, D // 16, 8, 2).permute(0, 1, 3, 2).reshape(ROWS, D)


@gluon.jit
def _store_acc(accs: gl.tensor, partial: gl.tensor, even: gl.tensor, odd: gl.tensor) -> None:
    """Write the accumulator's halves [D / 2, rows] to the non-negative rows `partial` of `accs`."""
    D: gl.constexpr = 2 * even.shape[0]
    acc = gl.join(even, odd).permute(1, 0, 2).reshape(even.shape[1], D)
    row = gl.convert_layout(partial, gl.SliceLayout(1, acc.type.layout), True).to(gl.int64)[:, None]
    d = gl.arange(0, D, gl.SliceLayout(0, acc.type.layout))[None, :]
    gl.store(accs + row * D + d, acc, row >= 0)
