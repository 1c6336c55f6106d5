"""The forward for sequences of many tokens: packed ones in training, and paged ones in prefill.

One program takes a tile of rows through all their segments, in the order of `softmax.py`.
"""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import load_ragged

from ..runtime.descriptors import ragged_descriptor
from ..runtime.launch import quick_launch
from ..runtime.pdl import admit_next_kernel, await_inputs
from ..runtime.tiles import KEY_SEGMENT, attention_tuning
from .cache import PagedCache, cache_pointers, load_cached_block
from .sequences import Sequences, locate_keys, read_work
from .softmax import empty_state, fold_block, merge_segment


def attention_forward(
    qkv: Tensor, sequences: Sequences, scale: float, cache: PagedCache | None, lse: Tensor | None
) -> Tensor:
    """`lse` [query heads, tokens] FP32 receives each row's base-2 log-sum-exp."""
    assert sequences.lengths is not None
    tokens, kv_heads, slots, head_dim = qkv.shape
    out = qkv.new_empty(tokens, kv_heads, slots - 2, head_dim)
    out[sum(sequences.lengths) :].zero_()
    tile = attention_tuning(qkv.device, head_dim).prefill
    work = sequences.work(slots - 2, tile.rows)
    paging: tuple[Tensor | None, int, int, bool]
    if cache is None:
        memory = ragged_descriptor(qkv, (tile.columns, head_dim))
        paging = (None, 0, 0, False)
    else:
        assert cache.page_size % tile.columns == 0
        memory = cache.addresses
        paging = (cache.pages, cache.pages.stride(0), cache.page_size, cache.is_fp8)
    _attention[(len(work) * kv_heads,)](
        qkv, work, sequences.kv_lengths, out, lse, tokens, memory, *paging,
        scale * math.log2(math.e), kv_heads, slots - 2, head_dim, KEY_SEGMENT,
        tile.rows, tile.columns, **tile.launch, enable_fp_fusion=False, launch_pdl=True,
    )  # fmt: skip
    return out


@quick_launch
@triton.jit(do_not_specialize=["tokens", "most_pages"])
def _attention(
    qkv: tl.tensor, work: tl.tensor, kv_lengths: tl.tensor,
    out: tl.tensor, lse: tl.tensor, tokens: tl.int32,
    memory: tl.tensor, pages: tl.tensor, most_pages: tl.int32, PAGE: tl.constexpr,
    FP8: tl.constexpr, SCALE: tl.constexpr, KV_HEADS: tl.constexpr, Q_PER_KV: tl.constexpr,
    D: tl.constexpr, SEGMENT: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """A program's rows are (token, query) pairs of one KV head, so they share each key block."""
    await_inputs(BRIEF=False)
    job, head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    sequence, tile, spans = read_work(work, job)
    start, length, kv_length = spans.start, spans.length, tl.load(kv_lengths + sequence)
    if pages is not None:
        pages += sequence * most_pages
        pointers = cache_pointers(memory, FP8)

    row, d = tile * BM + tl.arange(0, BM), tl.arange(0, D)[None, :]
    real, query = row < length * Q_PER_KV, row % Q_PER_KV
    token = (start + row // Q_PER_KV).to(tl.int64)
    source = qkv + ((token * KV_HEADS + head) * (Q_PER_KV + 2) + query)[:, None] * D + d
    q = tl.load(source, real[:, None], 0.0)
    earlier = kv_length - length
    position = earlier + row // Q_PER_KV
    end = tl.minimum(earlier + (tile * BM + BM - 1) // Q_PER_KV + 1, kv_length)

    merged = empty_state(BM, D)
    for begin in range(0, end, SEGMENT):
        state = empty_state(BM, D)
        for first in range(begin, tl.minimum(begin + SEGMENT, end), BN):
            if pages is None:
                column = (head * (Q_PER_KV + 2) + Q_PER_KV) * D
                source_start, source_length, at = locate_keys(spans, first)
                k = load_ragged(memory, source_start, source_length, [at, column])
                v = load_ragged(memory, source_start, source_length, [at, column + D])
            else:
                k, v = load_cached_block(
                    pointers, pages, first, kv_length, head, KV_HEADS, D, PAGE, BN
                )
            visible = first + tl.arange(0, BN)[None, :] <= position[:, None]
            state = fold_block(state, tl.where(visible, tl.dot(q, k.T), -float("inf")), v, SCALE)
        merged = merge_segment(merged, state)
    admit_next_kernel()

    acc, row_max, row_sum = merged
    target = out + ((token * KV_HEADS + head) * Q_PER_KV + query)[:, None] * D + d
    tl.store(target, acc * (1.0 / row_sum)[:, None], real[:, None])
    if lse is not None:
        tl.store(lse + (head * Q_PER_KV + query) * tokens + token, row_max + tl.log2(row_sum), real)
