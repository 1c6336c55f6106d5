"""Split-KV decode attention (flash-decoding), with one split for each segment of keys.

The first kernel runs the jobs that `jobs.py` plans, and writes each row's softmax state for each
segment. The second merges those states in ascending order, as `softmax.py` requires. Neither launch
depends on the sequences' lengths, so a CUDA graph can replay both.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.kernel_path import multiprocessors
from ..runtime.pdl import await_inputs
from ..runtime.sizes import KEY_BLOCK, KEY_SEGMENT, cdiv
from ..runtime.tiles import DECODE_ROWS, attention_tuning
from .cache import PagedCache, cache_pointers, load_cached_block
from .jobs import JOB_HEADER
from .sequences import Sequences
from .softmax import EMPTY_MAX, accumulate_block, empty_state, merge_segment

# The most heads of one program of the merge kernel, and the segments that it loads at a time. With
# many rows, starting a program for each would take longer than the merge itself.
_MERGE_TILE, _FEW_ROWS_MERGE_TILE, _FEW_ROWS = (4, 8), (1, 12), 256
# Without a higher register limit, ptxas would issue the merge's loads a few at a time.
_MERGE_REGISTERS = 128
PROGRAMS_PER_SM = 2
_HEADER = tl.constexpr(JOB_HEADER)


class Partials(NamedTuple):
    """Each row's softmax state for each segment.

    accs: [tokens, query heads, segments, D] FP32.
    statistics: [tokens, query heads, segments, 2] FP32, `row_max` and `row_sum`.
    """

    accs: Tensor
    statistics: Tensor


AttendSegments = Callable[[Tensor, Sequences, float, PagedCache, Partials], None]


def decode_programs(device: torch.device, kv_heads: int, per_sm: int = PROGRAMS_PER_SM) -> int:
    """Return the size of the persistent grid, which has equally many programs for each KV head."""
    return max(multiprocessors(device) * per_sm // kv_heads, 1) * kv_heads


def segment_arguments(
    qkv: Tensor,
    sequences: Sequences,
    scale: float,
    cache: PagedCache,
    partials: Partials,
    max_rows: int = DECODE_ROWS,
) -> tuple[object, ...]:
    """Return the leading arguments of every `_attend_segments`, whose tile holds `max_rows`."""
    tokens, kv_heads, group_heads, head_dim = qkv.shape
    assert sequences.jobs is not None
    job_tokens = sequences.jobs.shape[1] - JOB_HEADER
    assert job_tokens * (group_heads - 2) <= max_rows, "These jobs were planned for a wider kernel."
    return (
        qkv, sequences.jobs, sequences.kv_lengths, *partials, tokens // len(sequences.kv_lengths),
        partials.accs.shape[2], cache.addresses, cache.pages, cache.pages.stride(0),
        cache.page_size, cache.is_fp8, scale * math.log2(math.e), kv_heads, group_heads - 2,
        head_dim, KEY_SEGMENT, job_tokens,
    )  # fmt: skip


def attend_segments(
    qkv: Tensor, sequences: Sequences, scale: float, cache: PagedCache, partials: Partials
) -> None:
    """Fill `partials` with the portable kernel."""
    _attend_segments[(decode_programs(qkv.device, qkv.shape[1]),)](
        *segment_arguments(qkv, sequences, scale, cache, partials), DECODE_ROWS, KEY_BLOCK,
        num_warps=4, num_stages=attention_tuning(qkv.device, qkv.shape[3]).decode_stages,
        enable_fp_fusion=False, launch_pdl=True,
    )  # fmt: skip


def decode_attention(
    qkv: Tensor, sequences: Sequences, scale: float, cache: PagedCache, attend: AttendSegments
) -> Tensor:
    """Attend to `cache` from each sequence's last few tokens: its newest one and any drafts.

    qkv: [tokens, KV heads, q_heads_per_kv + 2, D] BF16, with equally many tokens for each sequence.
    attend: the launcher of the first kernel, portable or for Hopper.

    Returns [tokens, KV heads, q_heads_per_kv, D] BF16.
    """
    tokens, kv_heads, group_heads, head_dim = qkv.shape
    heads, query_length = kv_heads * (group_heads - 2), tokens // len(sequences.kv_lengths)
    segments = cdiv(cache.pages.shape[1] * cache.page_size, KEY_SEGMENT)
    accs = qkv.new_empty(tokens, heads, segments, head_dim, dtype=torch.float32)
    statistics = qkv.new_empty(tokens, heads, segments, 2, dtype=torch.float32)
    attend(qkv, sequences, scale, cache, Partials(accs, statistics))
    out = qkv.new_empty(tokens, kv_heads, group_heads - 2, head_dim)
    max_heads, batch = _FEW_ROWS_MERGE_TILE if tokens * heads <= _FEW_ROWS else _MERGE_TILE
    rows = math.gcd(heads, max_heads)
    _merge_segments[(tokens, heads // rows)](
        accs, statistics, sequences.kv_lengths, out, query_length, segments, head_dim, KEY_SEGMENT,
        rows, batch, num_warps=4, maxnreg=_MERGE_REGISTERS, enable_fp_fusion=False, launch_pdl=True,
    )  # fmt: skip
    return out


@triton.jit
def _position(kv_lengths: tl.tensor, token: tl.tensor, query_length: tl.tensor) -> tl.tensor:
    """Return a token's position in its sequence. It is negative for padding."""
    kv_length = tl.load(kv_lengths + token // query_length, token >= 0, 0)
    return tl.where(token >= 0, kv_length - query_length + token % query_length, -1)


class DecodeJob(NamedTuple):
    """One job of `plan_jobs`, for one KV head, as a kernel sees it.

    head: the KV head.
    sequence: a sequence whose page table holds the job's keys.
    begin, end: the range of key positions.
    token, position: [rows], each row's token in the batch and its position. Negative for padding.
    """

    head: tl.tensor
    sequence: tl.tensor
    begin: tl.tensor
    end: tl.tensor
    token: tl.tensor
    position: tl.tensor


@triton.jit
def count_job_tokens(
    jobs: tl.tensor, index: tl.tensor, column: tl.tensor, KV_HEADS: tl.constexpr,
    JOB_TOKENS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return how many tokens job `index // KV_HEADS` has. `column` counts past JOB_TOKENS."""
    entry = jobs + (1 + index // KV_HEADS) * (_HEADER + JOB_TOKENS)
    return tl.sum((tl.load(entry + _HEADER + column, column < JOB_TOKENS, -1) >= 0).to(tl.int32))


@triton.jit
def read_job(
    jobs: tl.tensor, index: tl.tensor, row: tl.tensor, kv_lengths: tl.tensor,
    query_length: tl.tensor, KV_HEADS: tl.constexpr, Q_PER_KV: tl.constexpr, SEGMENT: tl.constexpr,
    JOB_TOKENS: tl.constexpr,
) -> DecodeJob:  # fmt: skip
    """Load job `index // KV_HEADS` for KV head `index % KV_HEADS`.

    This is safe before `await_inputs`, since `jobs` and `kv_lengths` were written before the step's
    first GEMM.
    """
    entry = jobs + (1 + index // KV_HEADS) * (_HEADER + JOB_TOKENS)
    token = tl.load(entry + _HEADER + row // Q_PER_KV, row < JOB_TOKENS * Q_PER_KV, -1)
    position = _position(kv_lengths, token, query_length)
    end = tl.minimum(tl.max(position) + 1, (tl.load(entry + 1) + 1) * SEGMENT)
    return DecodeJob(
        index % KV_HEADS, tl.load(entry + 2), tl.load(entry) * SEGMENT, end, token, position
    )


@triton.jit
def ends_segment(job: DecodeJob, stop: tl.tensor, SEGMENT: tl.constexpr) -> tl.tensor:
    """Return whether the block that ends at position `stop` is the job's last in its segment."""
    return (stop % SEGMENT == 0) | (stop >= job.end)


@triton.jit(do_not_specialize=["query_length", "segments", "pages_stride"])
def _attend_segments(
    qkv: tl.tensor, jobs: tl.tensor, kv_lengths: tl.tensor, accs: tl.tensor, statistics: tl.tensor,
    query_length: tl.int32, segments: tl.int32,
    addresses: tl.tensor, pages: tl.tensor, pages_stride: tl.int32, PAGE: tl.constexpr,
    FP8: tl.constexpr, SCALE: tl.constexpr, KV_HEADS: tl.constexpr, Q_PER_KV: tl.constexpr,
    D: tl.constexpr, SEGMENT: tl.constexpr, JOB_TOKENS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Write the softmax state of each job's rows, for each of the job's segments.

    Reduction order: a segment's blocks ascending, from an empty state.
    """
    pointers = cache_pointers(addresses, FP8)
    row, d = tl.arange(0, BM), tl.arange(0, D)[None, :]
    for index in range(tl.program_id(0), tl.load(jobs) * KV_HEADS, tl.num_programs(0)):
        job = read_job(
            jobs, index, row, kv_lengths, query_length, KV_HEADS, Q_PER_KV, SEGMENT, JOB_TOKENS
        )
        sequence_pages, valid = pages + job.sequence * pages_stride, job.position >= 0
        await_inputs(LAUNCH_DEPENDENTS=False)

        group = job.token * KV_HEADS + job.head
        q_ptrs = qkv + (group * (Q_PER_KV + 2) + row % Q_PER_KV)[:, None] * D + d
        q = tl.load(q_ptrs, valid[:, None], 0.0)
        first_partial = (group * Q_PER_KV + row % Q_PER_KV) * segments
        state = empty_state(BM, D)
        for first in range(job.begin, job.end, BN):
            k, v = load_cached_block(
                pointers, sequence_pages, first, job.end, job.head, KV_HEADS, D, PAGE, BN
            )
            visible = first + tl.arange(0, BN)[None, :] <= job.position[:, None]
            state = accumulate_block(
                state, tl.where(visible, tl.dot(q, k.T), -float("inf")), v, SCALE
            )
            if ends_segment(job, first + BN, SEGMENT):
                partial = (first_partial + first // SEGMENT).to(tl.int64)
                tl.store(accs + partial[:, None] * D + d, state[0], valid[:, None])
                tl.store(statistics + 2 * partial, state[1], valid)
                tl.store(statistics + 2 * partial + 1, state[2], valid)
                state = empty_state(BM, D)
    await_inputs()


@triton.jit(do_not_specialize=["query_length", "segments"])
def _merge_segments(
    accs: tl.tensor, statistics: tl.tensor, kv_lengths: tl.tensor, out: tl.tensor,
    query_length: tl.int32, segments: tl.int32, D: tl.constexpr, SEGMENT: tl.constexpr,
    ROWS: tl.constexpr, BATCH: tl.constexpr,
) -> None:  # fmt: skip
    """For ROWS heads of a token, merge the segments in ascending order and round once to BF16."""
    program = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    row = program * ROWS + tl.arange(0, ROWS)
    position, d = _position(kv_lengths, tl.program_id(0), query_length), tl.arange(0, D)[None, :]
    await_inputs()
    merged = empty_state(ROWS, D)
    for base in range(0, tl.cdiv(position + 1, SEGMENT), BATCH):
        states = ()  # type: tuple[tuple[tl.tensor, ...], ...]
        for offset in tl.static_range(BATCH):
            partial, visible = row * segments + base + offset, (base + offset) * SEGMENT <= position
            acc = tl.load(accs + partial[:, None] * D + d, visible, 0.0)
            row_max = tl.load(statistics + 2 * partial, visible, EMPTY_MAX)
            row_sum = tl.load(statistics + 2 * partial + 1, visible, 0.0)
            states += ((acc, row_max, row_sum),)
        for offset in tl.static_range(BATCH):
            merged = merge_segment(merged, states[offset])
    result = merged[0] * (1.0 / merged[2])[:, None]
    tl.store(out + row[:, None] * D + d, tl.where(position >= 0, result, 0.0))
