"""Attention's backward over packed sequences: one pass for queries, one for keys and values.

Neither uses atomics, so gradients repeat bit for bit.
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
from .sequences import Sequences, locate_keys, read_work

LOG2_E = tl.constexpr(math.log2(math.e))


def attention_backward(
    grad: Tensor, qkv: Tensor, out: Tensor, lse: Tensor, sequences: Sequences, scale: float
) -> Tensor:
    tokens, kv_heads, slots, head_dim = qkv.shape
    q_heads_per_kv = slots - 2
    qkv_grad, shape = torch.empty_like(qkv), (scale, kv_heads, q_heads_per_kv, head_dim)
    row_terms = empty_row_terms(lse, sequences)

    tile = attention_tuning(qkv.device, head_dim).query_gradient
    work = sequences.work(q_heads_per_kv, tile.rows)
    _query_gradient[(len(work) * kv_heads,)](
        qkv, ragged_descriptor(qkv, (tile.columns, head_dim)), out, grad,
        lse, row_terms, qkv_grad, work, tokens, row_terms.shape[1],
        *shape, tile.rows, tile.columns, **tile.launch,
    )  # fmt: skip

    # Few KV heads make too few programs to balance, so several share each head's queries.
    shares = math.gcd(q_heads_per_kv, max(8 // kv_heads, 1))
    partials = qkv.new_empty(tokens, kv_heads, shares, 2, head_dim)
    tile = attention_tuning(qkv.device, head_dim).key_gradient
    work = sequences.work(1, tile.rows, of_keys=True)
    _key_value_gradient[(len(work) * kv_heads * shares,)](
        qkv, ragged_descriptor(qkv, (tile.columns, head_dim)),
        ragged_descriptor(grad, (tile.columns, head_dim)),
        tile_descriptor(row_terms, (1, tile.columns)), partials, work,
        *shape, shares, tile.rows, tile.columns, **tile.launch,
    )  # fmt: skip
    torch.sum(partials, 2, out=qkv_grad[:, :, q_heads_per_kv:])
    return qkv_grad


def empty_row_terms(lse: Tensor, sequences: Sequences) -> Tensor:
    """For each row's log-sum-exp and delta. Sequences are padded with zeros, for whole blocks."""
    return lse.new_zeros(2 * len(lse), sequences.padded_terms)


@quick_launch
@triton.jit(do_not_specialize=["tokens", "padded"])
def _query_gradient(
    qkv: tl.tensor, memory: tl.tensor, out: tl.tensor, grad: tl.tensor, lse: tl.tensor,
    row_terms: tl.tensor, qkv_grad: tl.tensor, work: tl.tensor,
    tokens: tl.int32, padded: tl.int32,
    SCALE: tl.constexpr, KV_HEADS: tl.constexpr, Q_PER_KV: tl.constexpr, D: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    job, head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    _, tile, spans = read_work(work, job)
    start, length = spans.start, spans.length

    row, d = tile * BM + tl.arange(0, BM), tl.arange(0, D)[None, :]
    real, position, query = row < length * Q_PER_KV, row // Q_PER_KV, row % Q_PER_KV
    group = (start + position).to(tl.int64) * KV_HEADS + head
    q_at = (group * (Q_PER_KV + 2) + query)[:, None] * D + d
    out_at = (group * Q_PER_KV + query)[:, None] * D + d
    q = tl.load(qkv + q_at, real[:, None], 0.0)
    incoming = tl.load(grad + out_at, real[:, None], 0.0)
    delta = tl.sum(tl.load(out + out_at, real[:, None], 0.0).to(tl.float32) * incoming, 1)
    row_lse = tl.load(lse + (head * Q_PER_KV + query) * tokens + start + position, real, 0)
    row_terms += 2 * (head * Q_PER_KV + query) * padded + position
    for is_for_prefix in tl.static_range(2):
        target = row_terms + (spans.prefix_terms if is_for_prefix else spans.terms)
        tl.store(target, row_lse, real)
        tl.store(target + padded, delta, real)

    acc = tl.zeros((BM, D), tl.float32)
    column = (head * (Q_PER_KV + 2) + Q_PER_KV) * D
    position += spans.prefix_length
    diagonal = spans.prefix_length + (tile * BM // Q_PER_KV + 1) // BN * BN
    end = spans.prefix_length + tl.minimum((tile * BM + BM - 1) // Q_PER_KV + 1, length)
    for masked in tl.static_range(2):
        for first in range(diagonal if masked else 0, end if masked else diagonal, BN):
            source_start, source_length, at = locate_keys(spans, first)
            k = load_ragged(memory, source_start, source_length, [at, column])
            v = load_ragged(memory, source_start, source_length, [at, column + D])
            scores, weight_grad = tl.dot(q, k.T), tl.dot(incoming, v.T)
            weights = tl.exp2(scores * (SCALE * LOG2_E) - row_lse[:, None])
            if masked:
                visible = first + tl.arange(0, BN)[None, :] <= position[:, None]
                weights = tl.where(visible, weights, 0.0)
            acc = tl.dot((weights * (weight_grad - delta[:, None])).to(tl.bfloat16), k, acc)
    tl.store(qkv_grad + q_at, acc * SCALE, real[:, None])


@quick_launch
@triton.jit
def _key_value_gradient(
    qkv: tl.tensor, memory: tl.tensor, grad: tl.tensor, row_terms: tl.tensor,
    partials: tl.tensor, work: tl.tensor,
    SCALE: tl.constexpr, KV_HEADS: tl.constexpr, Q_PER_KV: tl.constexpr, D: tl.constexpr,
    SHARES: tl.constexpr, BN: tl.constexpr, BM: tl.constexpr,
) -> None:  # fmt: skip
    OWN: tl.constexpr = Q_PER_KV // SHARES
    job, share = tl.program_id(0) // (KV_HEADS * SHARES), tl.program_id(0) % SHARES
    head = tl.program_id(0) // SHARES % KV_HEADS
    _, tile, spans = read_work(work, job)
    start, reach = spans.start, spans.reach

    position, d = tile * BN + tl.arange(0, BN), tl.arange(0, D)[None, :]
    real = (position < spans.length)[:, None]
    group = ((start + position).to(tl.int64) * KV_HEADS + head)[:, None]
    k = tl.load(qkv + (group * (Q_PER_KV + 2) + Q_PER_KV) * D + d, real, 0.0)
    v = tl.load(qkv + (group * (Q_PER_KV + 2) + Q_PER_KV + 1) * D + d, real, 0.0)

    k_acc, v_acc = tl.zeros((BN, D), tl.float32), tl.zeros((BN, D), tl.float32)
    # A step is one query head's block of tokens. Those past the reach load as zeros.
    begin, end = tile * BN // BM * OWN, tl.cdiv(reach, BM) * OWN
    diagonal = tl.minimum(tl.cdiv(tile * BN + BN, BM) * OWN, end)
    for masked in tl.static_range(2):
        for step in range(begin if masked else diagonal, diagonal if masked else end):
            first, query = step // OWN * BM, share * OWN + step % OWN
            q = load_ragged(memory, start, reach, [first, (head * (Q_PER_KV + 2) + query) * D])
            incoming = load_ragged(grad, start, reach, [first, (head * Q_PER_KV + query) * D])
            terms, at = 2 * (head * Q_PER_KV + query), spans.terms + first
            row_lse, delta = row_terms.load([terms, at]), row_terms.load([terms + 1, at])
            scores, weight_grad = tl.dot(k, q.T), tl.dot(v, incoming.T)
            weights = tl.exp2(scores * (SCALE * LOG2_E) - row_lse)
            if masked:
                visible = position[:, None] <= first + tl.arange(0, BM)[None, :]
                weights = tl.where(visible, weights, 0.0)
            v_acc = tl.dot(weights.to(tl.bfloat16), incoming, v_acc)
            score_grad = weights * (weight_grad - delta)
            k_acc = tl.dot(score_grad.to(tl.bfloat16), q, k_acc)
    target = partials + (group * SHARES + share) * (2 * D) + d
    tl.store(target, k_acc * SCALE, real)
    tl.store(target + D, v_acc, real)
