"""The portable backward over packed sequences: one kernel for dQ, and one for dK and dV.

Neither kernel uses atomics, so gradients repeat bit for bit.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import load_ragged

from ..runtime.descriptors import ragged_descriptor, tile_descriptor
from ..runtime.launch import quick_launch
from ..runtime.tiles import attention_tuning
from .sequences import Sequences, locate_keys, read_work_tile

LOG2_E = tl.constexpr(math.log2(math.e))


def attention_backward(
    grad: Tensor, qkv: Tensor, out: Tensor, lse: Tensor, sequences: Sequences, scale: float
) -> Tensor:
    """Return the gradient of `qkv` [tokens, KV heads, q_heads_per_kv + 2, D] BF16.

    grad, out: [tokens, KV heads, q_heads_per_kv, D] BF16, the output's gradient and the output.
    lse: [query heads, tokens] FP32, the forward's base-2 log-sum-exp.
    """
    tokens, kv_heads, group_heads, head_dim = qkv.shape
    q_heads_per_kv = group_heads - 2
    qkv_grad, shape = torch.empty_like(qkv), (scale, kv_heads, q_heads_per_kv, head_dim)
    row_stats = allocate_row_stats(lse, sequences)

    tile = attention_tuning(qkv.device, head_dim).query_gradient
    work = sequences.work(q_heads_per_kv, tile.rows)
    _query_gradient[(len(work) * kv_heads,)](
        qkv, ragged_descriptor(qkv, (tile.columns, head_dim)), out, grad,
        lse, row_stats, qkv_grad, work, tokens, row_stats.shape[1],
        *shape, tile.rows, tile.columns, **tile.launch,
    )  # fmt: skip

    # With few KV heads there are too few programs to balance, so a KV head's query heads are split
    # among several programs, whose partial sums are added afterwards.
    splits = math.gcd(q_heads_per_kv, max(8 // kv_heads, 1))
    partials = qkv.new_empty(tokens, kv_heads, splits, 2, head_dim)
    tile = attention_tuning(qkv.device, head_dim).key_gradient
    work = sequences.work(1, tile.rows, of_keys=True)
    _key_value_gradient[(len(work) * kv_heads * splits,)](
        qkv, ragged_descriptor(qkv, (tile.columns, head_dim)),
        ragged_descriptor(grad, (tile.columns, head_dim)),
        tile_descriptor(row_stats, (1, tile.columns)), partials, work,
        *shape, splits, tile.rows, tile.columns, **tile.launch,
    )  # fmt: skip
    torch.sum(partials, 2, out=qkv_grad[:, :, q_heads_per_kv:])
    return qkv_grad


def allocate_row_stats(lse: Tensor, sequences: Sequences) -> Tensor:
    """Allocate the statistics that the dQ kernel writes and the dK/dV kernel reads.

    The result is [2 * query heads, stats_length] FP32: each head's log-sum-exp, then its delta =
    sum(out * out_grad). Each sequence is padded with zeros, so whole blocks can be loaded.
    """
    return lse.new_zeros(2 * len(lse), sequences.stats_length)


@quick_launch
@triton.jit(do_not_specialize=["tokens", "stats_stride"])
def _query_gradient(
    qkv: tl.tensor, qkv_desc: tl.tensor, out: tl.tensor, grad: tl.tensor, lse: tl.tensor,
    row_stats: tl.tensor, qkv_grad: tl.tensor, work: tl.tensor,
    tokens: tl.int32, stats_stride: tl.int32,
    SCALE: tl.constexpr, KV_HEADS: tl.constexpr, Q_PER_KV: tl.constexpr, D: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """Compute dQ for BM rows of one sequence and KV head, and write their `row_stats`.

    Reduction order: blocks of BN keys, ascending, in FP32.
    """
    work_index, head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    _, tile, bounds = read_work_tile(work, work_index)
    start, length = bounds.start, bounds.length

    row, d = tile * BM + tl.arange(0, BM), tl.arange(0, D)[None, :]
    valid, position, query = row < length * Q_PER_KV, row // Q_PER_KV, row % Q_PER_KV
    group = (start + position).to(tl.int64) * KV_HEADS + head
    q_offsets = (group * (Q_PER_KV + 2) + query)[:, None] * D + d
    out_offsets = (group * Q_PER_KV + query)[:, None] * D + d
    q = tl.load(qkv + q_offsets, valid[:, None], 0.0)
    out_grad = tl.load(grad + out_offsets, valid[:, None], 0.0)
    delta = tl.sum(tl.load(out + out_offsets, valid[:, None], 0.0).to(tl.float32) * out_grad, 1)
    row_lse = tl.load(lse + (head * Q_PER_KV + query) * tokens + start + position, valid, 0)
    row_stats += 2 * (head * Q_PER_KV + query) * stats_stride + position
    for in_prefix_region in tl.static_range(2):
        target = row_stats + (bounds.prefix_stats_start if in_prefix_region else bounds.stats_start)
        tl.store(target, row_lse, valid)
        tl.store(target + stats_stride, delta, valid)

    acc = tl.zeros((BM, D), tl.float32)
    column = (head * (Q_PER_KV + 2) + Q_PER_KV) * D
    position += bounds.prefix_length
    diagonal = bounds.prefix_length + (tile * BM // Q_PER_KV + 1) // BN * BN
    end = bounds.prefix_length + tl.minimum((tile * BM + BM - 1) // Q_PER_KV + 1, length)
    for masked in tl.static_range(2):
        for first in range(diagonal if masked else 0, end if masked else diagonal, BN):
            source_start, source_length, source_row = locate_keys(bounds, first)
            k = load_ragged(qkv_desc, source_start, source_length, [source_row, column])
            v = load_ragged(qkv_desc, source_start, source_length, [source_row, column + D])
            scores, prob_grad = tl.dot(q, k.T), tl.dot(out_grad, v.T)
            probs = tl.exp2(scores * (SCALE * LOG2_E) - row_lse[:, None])
            if masked:
                visible = first + tl.arange(0, BN)[None, :] <= position[:, None]
                probs = tl.where(visible, probs, 0.0)
            acc = tl.dot((probs * (prob_grad - delta[:, None])).to(tl.bfloat16), k, acc)
    tl.store(qkv_grad + q_offsets, acc * SCALE, valid[:, None])


@quick_launch
@triton.jit
def _key_value_gradient(
    qkv: tl.tensor, qkv_desc: tl.tensor, grad: tl.tensor, row_stats: tl.tensor,
    partials: tl.tensor, work: tl.tensor,
    SCALE: tl.constexpr, KV_HEADS: tl.constexpr, Q_PER_KV: tl.constexpr, D: tl.constexpr,
    SPLITS: tl.constexpr, BN: tl.constexpr, BM: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one split's part of dK and dV, for BN keys of one sequence and KV head.

    Reduction order: blocks of BM tokens ascending, and in each block the split's query heads
    ascending, in FP32. `partials` is [tokens, KV heads, SPLITS, 2, D] BF16.
    """
    HEADS_PER_SPLIT: tl.constexpr = Q_PER_KV // SPLITS
    work_index, split = tl.program_id(0) // (KV_HEADS * SPLITS), tl.program_id(0) % SPLITS
    head = tl.program_id(0) // SPLITS % KV_HEADS
    _, tile, bounds = read_work_tile(work, work_index)
    start, query_length = bounds.start, bounds.query_length

    position, d = tile * BN + tl.arange(0, BN), tl.arange(0, D)[None, :]
    valid = (position < bounds.length)[:, None]
    group = ((start + position).to(tl.int64) * KV_HEADS + head)[:, None]
    k = tl.load(qkv + (group * (Q_PER_KV + 2) + Q_PER_KV) * D + d, valid, 0.0)
    v = tl.load(qkv + (group * (Q_PER_KV + 2) + Q_PER_KV + 1) * D + d, valid, 0.0)

    k_acc, v_acc = tl.zeros((BN, D), tl.float32), tl.zeros((BN, D), tl.float32)
    # Each step takes BM tokens of one query head. Tokens past `query_length` load as zeros.
    begin, end = tile * BN // BM * HEADS_PER_SPLIT, tl.cdiv(query_length, BM) * HEADS_PER_SPLIT
    diagonal = tl.minimum(tl.cdiv(tile * BN + BN, BM) * HEADS_PER_SPLIT, end)
    for masked in tl.static_range(2):
        for step in range(begin if masked else diagonal, diagonal if masked else end):
            first = step // HEADS_PER_SPLIT * BM
            query = split * HEADS_PER_SPLIT + step % HEADS_PER_SPLIT
            q = load_ragged(
                qkv_desc, start, query_length, [first, (head * (Q_PER_KV + 2) + query) * D]
            )
            out_grad = load_ragged(
                grad, start, query_length, [first, (head * Q_PER_KV + query) * D]
            )
            stats_row, stats_column = 2 * (head * Q_PER_KV + query), bounds.stats_start + first
            row_lse = row_stats.load([stats_row, stats_column])
            delta = row_stats.load([stats_row + 1, stats_column])
            scores, prob_grad = tl.dot(k, q.T), tl.dot(v, out_grad.T)
            probs = tl.exp2(scores * (SCALE * LOG2_E) - row_lse)
            if masked:
                visible = position[:, None] <= first + tl.arange(0, BM)[None, :]
                probs = tl.where(visible, probs, 0.0)
            v_acc = tl.dot(probs.to(tl.bfloat16), out_grad, v_acc)
            score_grad = probs * (prob_grad - delta)
            k_acc = tl.dot(score_grad.to(tl.bfloat16), q, k_acc)
    target = partials + (group * SPLITS + split) * (2 * D) + d
    tl.store(target, k_acc * SCALE, valid)
    tl.store(target + D, v_acc, valid)
