"""The portable forward kernel, for packed sequences in training and a paged cache in prefill."""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import load_ragged

from ..runtime.descriptors import ragged_descriptor
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs, launch_dependents
from ..runtime.sizes import KEY_SEGMENT
from ..runtime.tiles import attention_tuning
from .cache import PagedCache, cache_pointers, load_cached_block
from .sequences import Sequences, locate_keys, read_work_tile
from .softmax import accumulate_block, empty_state, merge_segment


def attention_forward(
    qkv: Tensor, sequences: Sequences, scale: float, cache: PagedCache | None, lse: Tensor | None
) -> Tensor:
    """Attend to the keys in `cache`, or to those in `qkv` if `cache` is None.

    qkv: [tokens, KV heads, q_heads_per_kv + 2, D] BF16.
    lse: [query heads, tokens] FP32. If given, it receives each row's base-2 log-sum-exp.

    Returns [tokens, KV heads, q_heads_per_kv, D] BF16.
    """
    assert sequences.lengths is not None
    tokens, kv_heads, group_heads, head_dim = qkv.shape
    out = qkv.new_empty(tokens, kv_heads, group_heads - 2, head_dim)
    out[sum(sequences.lengths) :].zero_()
    tile = attention_tuning(qkv.device, head_dim).prefill
    work = sequences.work(group_heads - 2, tile.rows)
    paging: tuple[Tensor | None, int, int, bool]
    if cache is None:
        kv_source = ragged_descriptor(qkv, (tile.columns, head_dim))
        paging = (None, 0, 0, False)
    else:
        assert cache.page_size % tile.columns == 0
        kv_source = cache.addresses
        paging = (cache.pages, cache.pages.stride(0), cache.page_size, cache.is_fp8)
    _attention[(len(work) * kv_heads,)](
        qkv, work, sequences.kv_lengths, out, lse, tokens, kv_source, *paging,
        scale * math.log2(math.e), kv_heads, group_heads - 2, head_dim, KEY_SEGMENT,
        tile.rows, tile.columns, **tile.launch, enable_fp_fusion=False, launch_pdl=True,
    )  # fmt: skip
    return out


@quick_launch
@triton.jit(do_not_specialize=["tokens", "pages_stride"])
def _attention(
    qkv: tl.tensor, work: tl.tensor, kv_lengths: tl.tensor,
    out: tl.tensor, lse: tl.tensor, tokens: tl.int32,
    kv_source: tl.tensor, pages: tl.tensor, pages_stride: tl.int32, PAGE: tl.constexpr,
    FP8: tl.constexpr, SCALE: tl.constexpr, KV_HEADS: tl.constexpr, Q_PER_KV: tl.constexpr,
    D: tl.constexpr, SEGMENT: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Compute BM rows of one sequence and KV head, which share each block of keys.

    Reduction order: a segment's blocks ascending, then the segments ascending (`softmax.py`).
    `kv_source` is a TMA descriptor of `qkv` if `pages` is None, and otherwise the cache's
    addresses.
    """
    await_inputs(LAUNCH_DEPENDENTS=False)
    work_index, head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    sequence, tile, bounds = read_work_tile(work, work_index)
    start, length, kv_length = bounds.start, bounds.length, tl.load(kv_lengths + sequence)
    if pages is not None:
        pages += sequence * pages_stride
        pointers = cache_pointers(kv_source, FP8)

    row, d = tile * BM + tl.arange(0, BM), tl.arange(0, D)[None, :]
    valid, query = row < length * Q_PER_KV, row % Q_PER_KV
    token = (start + row // Q_PER_KV).to(tl.int64)
    q_ptrs = qkv + ((token * KV_HEADS + head) * (Q_PER_KV + 2) + query)[:, None] * D + d
    q = tl.load(q_ptrs, valid[:, None], 0.0)
    past_length = kv_length - length
    position = past_length + row // Q_PER_KV
    end = tl.minimum(past_length + (tile * BM + BM - 1) // Q_PER_KV + 1, kv_length)

    merged = empty_state(BM, D)
    for begin in range(0, end, SEGMENT):
        state = empty_state(BM, D)
        for first in range(begin, tl.minimum(begin + SEGMENT, end), BN):
            if pages is None:
                column = (head * (Q_PER_KV + 2) + Q_PER_KV) * D
                source_start, source_length, source_row = locate_keys(bounds, first)
                k = load_ragged(kv_source, source_start, source_length, [source_row, column])
                v = load_ragged(kv_source, source_start, source_length, [source_row, column + D])
            else:
                k, v = load_cached_block(
                    pointers, pages, first, kv_length, head, KV_HEADS, D, PAGE, BN
                )
            visible = first + tl.arange(0, BN)[None, :] <= position[:, None]
            state = accumulate_block(
                state, tl.where(visible, tl.dot(q, k.T), -float("inf")), v, SCALE
            )
        merged = merge_segment(merged, state)
    launch_dependents()

    acc, row_max, row_sum = merged
    out_ptrs = out + ((token * KV_HEADS + head) * Q_PER_KV + query)[:, None] * D + d
    tl.store(out_ptrs, acc * (1.0 / row_sum)[:, None], valid[:, None])
    if lse is not None:
        tl.store(
            lse + (head * Q_PER_KV + query) * tokens + token, row_max + tl.log2(row_sum), valid
        )
