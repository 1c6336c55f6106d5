"""dQ as int32, so that programs can add their parts in any order and still give the same bits.

For one query, dQ[d] is the sum over the keys of p * (dO·V - delta) * K[d], where the p add up to 1
and delta is their mean of dO·V. So neither it nor any part of it exceeds

    |dO| * max |V| * max |K[d]|

where |dO| and |V| are norms, and the maxima are over the keys of the query's sequence group. That
bound is mapped to 2^30. It is a product of a row factor and a column factor, so neither a query
with a small gradient nor a channel beside an outlier loses precision.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.launch import quick_launch
from ...runtime.sizes import KEY_BLOCK
from ..sequences import Sequences, read_work_tile

# Each head's rows in `row_stats`: the log-sum-exp, delta, and the row factor 1 / |dO|.
STATS = tl.constexpr(3)
_BLOCK = tl.constexpr(KEY_BLOCK)
# This is added to a sum of squares. It outweighs any terms that underflow, so the bound holds.
_UNDERFLOW = tl.constexpr(1e-34)


class FixedPoint(NamedTuple):
    """The buffers of one backward.

    sums: [tokens, query heads, D] int32, with the columns in the order of `interleave`.
    row_stats: [STATS * query heads, stats_length] FP32. Each sequence is padded with zeros, so that
        whole blocks can be loaded.
    maxima: [sequences, KV heads, D + 1] FP32, each group's max |K[d]| and then its max |V|.
    """

    sums: Tensor
    row_stats: Tensor
    maxima: Tensor


def prepare(
    grad: Tensor, qkv: Tensor, out: Tensor, lse: Tensor, sequences: Sequences
) -> FixedPoint:
    """Return zeroed sums, and the statistics and maxima for these arguments of the backward."""
    tokens, kv_heads, q_heads_per_kv, head_dim = out.shape
    buffers = FixedPoint(
        lse.new_zeros(tokens, len(lse), head_dim, dtype=torch.int32),
        lse.new_zeros(STATS.value * len(lse), sequences.stats_length),
        lse.new_zeros(len(sequences.kv_lengths), kv_heads, head_dim + 1),
    )
    work = sequences.work(1, KEY_BLOCK)
    _prepare[(len(work) * len(lse),)](
        grad, qkv, out, lse, buffers.row_stats, buffers.maxima, work,
        tokens, sequences.stats_length, kv_heads, q_heads_per_kv, head_dim, num_warps=8,
    )  # fmt: skip
    return buffers


def finish(
    buffers: FixedPoint, partials: Tensor, qkv_grad: Tensor, sequences: Sequences, scale: float
) -> None:
    """Fill `qkv_grad` from the sums, and from `partials` [tokens, KV heads, splits, 2, D] BF16."""
    _, kv_heads, group_heads, head_dim = qkv_grad.shape
    work = sequences.work(1, KEY_BLOCK)
    _finish[(len(work) * buffers.sums.shape[1],)](
        *buffers, partials, qkv_grad, work, sequences.stats_length, partials.shape[2],
        scale, kv_heads, group_heads - 2, head_dim, num_warps=8,
    )  # fmt: skip


@triton.jit
def column_factors(maxima: tl.tensor, columns: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Return the factors of `columns` in BF16. `maxima` points to one group's and KV head's."""
    bound = tl.maximum(tl.load(maxima + columns) * tl.load(maxima + D), 1e-28)
    return (2.0**30 / bound).to(tl.bfloat16)


@triton.jit
def interleave(block: tl.tensor) -> tl.tensor:
    """Permute the columns of `block`, in a way that a second call undoes.

    A wgmma leaves each thread 2 of every 8 columns. This makes 8 of them adjacent, so that they go
    to shared memory without a bank conflict.
    """
    ROWS: tl.constexpr = block.shape[0]
    COLUMNS: tl.constexpr = block.shape[1]
    block = block.reshape(ROWS, COLUMNS // 32, 4, 4, 2).permute(0, 1, 3, 2, 4)
    return block.reshape(ROWS, COLUMNS)


@triton.jit
def _norms(rows: tl.tensor) -> tl.tensor:
    return tl.sqrt(tl.sum(rows * rows, 1) + _UNDERFLOW)


@quick_launch
@triton.jit(do_not_specialize=["tokens", "stats_stride"])
def _prepare(
    grad: tl.tensor, qkv: tl.tensor, out: tl.tensor, lse: tl.tensor, row_stats: tl.tensor,
    maxima: tl.tensor, work: tl.tensor, tokens: tl.int32, stats_stride: tl.int32,
    KV_HEADS: tl.constexpr, Q_PER_KV: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    """Write the statistics of one block of one query head. Each sum is a tree that D fixes."""
    HEADS: tl.constexpr = KV_HEADS * Q_PER_KV
    _, block, bounds = read_work_tile(work, tl.program_id(0) // HEADS)
    head, row, d = tl.program_id(0) % HEADS, block * _BLOCK + tl.arange(0, _BLOCK), tl.arange(0, D)
    valid, token = row < bounds.length, (bounds.start + row).to(tl.int64)
    offsets = (token * HEADS + head)[:, None] * D + d[None, :]
    out_grad = tl.load(grad + offsets, valid[:, None], 0.0).to(tl.float32)
    delta = tl.sum(tl.load(out + offsets, valid[:, None], 0.0).to(tl.float32) * out_grad, 1)
    row_lse, row_factor = tl.load(lse + head * tokens + token, valid), 1 / _norms(out_grad)
    row_stats += STATS * head * stats_stride + row
    for in_prefix_region in tl.static_range(2):
        target = row_stats + (bounds.prefix_stats_start if in_prefix_region else bounds.stats_start)
        tl.store(target, row_lse, valid)
        tl.store(target + stats_stride, delta, valid)
        tl.store(target + 2 * stats_stride, row_factor, valid)

    if head % Q_PER_KV == 0:
        kv_head = head // Q_PER_KV
        key = qkv + ((token * KV_HEADS + kv_head) * (Q_PER_KV + 2) + Q_PER_KV)[:, None] * D + d
        k = tl.load(key, valid[:, None], 0.0).to(tl.float32)
        v = tl.load(key + D, valid[:, None], 0.0).to(tl.float32)
        maxima += (bounds.group * KV_HEADS + kv_head) * (D + 1)
        tl.atomic_max(maxima + d, tl.max(tl.abs(k), 0), sem="relaxed")
        tl.atomic_max(maxima + D, tl.max(_norms(v)), sem="relaxed")


@quick_launch
@triton.jit(do_not_specialize=["stats_stride", "splits"])
def _finish(
    sums: tl.tensor, row_stats: tl.tensor, maxima: tl.tensor, partials: tl.tensor,
    qkv_grad: tl.tensor, work: tl.tensor, stats_stride: tl.int32, splits: tl.int32,
    SCALE: tl.constexpr, KV_HEADS: tl.constexpr, Q_PER_KV: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    """Write one block of one query head. Reduction order of dK and dV: splits ascending."""
    HEADS: tl.constexpr = KV_HEADS * Q_PER_KV
    _, block, bounds = read_work_tile(work, tl.program_id(0) // HEADS)
    head, row, d = tl.program_id(0) % HEADS, block * _BLOCK + tl.arange(0, _BLOCK), tl.arange(0, D)
    valid, token = row < bounds.length, (bounds.start + row).to(tl.int64)
    kv_head = head // Q_PER_KV
    total = tl.load(sums + (token * HEADS + head)[:, None] * D + d, valid[:, None])
    row_stats += (STATS * head + 2) * stats_stride + bounds.stats_start
    row_factor = tl.load(row_stats + row, valid, 1.0)
    column_factor = column_factors(maxima + (bounds.group * KV_HEADS + kv_head) * (D + 1), d, D)
    values = interleave(total).to(tl.float32) * (SCALE / column_factor.to(tl.float32))
    values *= (1 / row_factor)[:, None]
    slot = token * (HEADS + 2 * KV_HEADS) + head + 2 * kv_head
    tl.store(qkv_grad + slot[:, None] * D + d, values, valid[:, None])

    # The programs of a KV head's first two query heads also write dK and dV.
    for which in range(head % Q_PER_KV, 2, Q_PER_KV):
        source = partials + ((token * KV_HEADS + kv_head) * splits * 2 + which)[:, None] * D + d
        acc = tl.zeros((_BLOCK, D), tl.float32)
        for split in range(splits):
            acc += tl.load(source + split * 2 * D, valid[:, None]).to(tl.float32)
        target = (token * KV_HEADS + kv_head) * (Q_PER_KV + 2) + Q_PER_KV + which
        tl.store(qkv_grad + target[:, None] * D + d, acc, valid[:, None])
