"""Helpers with which the delta rule's kernels locate and load a chunk of C tokens.

A chunk's rows are either new, and in the batch, or cached, and in the `StateCache`'s rings. Only a
sequence's first chunk in a forward can have cached rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .state import cache_pointer


class SequenceChunks(NamedTuple):
    """One sequence's part in a forward.

    start: its first token in the batch.
    past_length, end: the range of positions that are in the batch.
    slot: its slot in the cache.
    first, stop: the range of chunks that those positions touch.
    base: chunk c has row `base + c` in the per-chunk tables.
    ring_rows: [C], where the cache's rings hold the rows of its first chunk.
    """

    start: tl.tensor
    past_length: tl.tensor
    end: tl.tensor
    slot: tl.tensor
    first: tl.tensor
    stop: tl.tensor
    base: tl.tensor
    ring_rows: tl.tensor


class ChunkRows(NamedTuple):
    """A chunk's rows, [C] each: a new row's token in the batch, or a cached row's ring index."""

    token: tl.tensor
    is_new: tl.tensor
    ring_rows: tl.tensor
    is_cached: tl.tensor


def head_shape(qkv: Tensor) -> tuple[int, int, int, int]:
    """Return the kernels' constexprs: value heads, values per key, D, and a token's width."""
    _, key_heads, parts, dim = qkv.shape
    return key_heads * (parts - 2), parts - 2, dim, key_heads * parts * dim


@triton.jit
def read_sequence(spans: tl.tensor, ring: tl.tensor, C: tl.constexpr) -> SequenceChunks:
    """Load the sequence of `program_id(0)`. `ring` is the size of the cache's `qkv` ring."""
    row = spans + 4 * tl.program_id(0)
    start, past_length, slot = tl.load(row), tl.load(row + 2), tl.load(row + 3).to(tl.int64)
    end, first = past_length + tl.load(row + 1), past_length // C
    base = (start // C + 2 * tl.program_id(0) - first).to(tl.int64)
    ring_rows = slot * ring + (first * C + tl.arange(0, C)) % ring
    return SequenceChunks(start, past_length, end, slot, first, tl.cdiv(end, C), base, ring_rows)


@triton.jit
def chunk_rows(sequence: SequenceChunks, chunk: tl.tensor) -> ChunkRows:
    C: tl.constexpr = sequence.ring_rows.shape[0]
    position = chunk * C + tl.arange(0, C)
    token = (sequence.start + position - sequence.past_length).to(tl.int64)
    is_new = (position >= sequence.past_length) & (position < sequence.end)
    return ChunkRows(token, is_new, sequence.ring_rows, position < sequence.past_length)


@triton.jit
def load_new(
    batch: tl.tensor, rows: ChunkRows, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Load `columns` of the chunk's new rows from `batch` [tokens, WIDTH]. Other rows are zero."""
    return tl.load(
        batch + rows.token[:, None] * WIDTH + columns[None, :], rows.is_new[:, None], 0.0
    )


@triton.jit
def store_new(
    batch: tl.tensor, rows: ChunkRows, columns: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr
) -> None:
    tl.store(batch + rows.token[:, None] * WIDTH + columns[None, :], values, rows.is_new[:, None])


@triton.jit
def qkv_ring(addresses: tl.tensor) -> tl.tensor:
    return cache_pointer(addresses + 1, tl.bfloat16)


@triton.jit
def row_pointers(
    batch: tl.tensor, ring: tl.tensor, rows: ChunkRows, WIDTH: tl.constexpr
) -> tl.tensor:
    """Return a pointer to each of the chunk's rows: into the ring if cached, or else the batch."""
    return tl.where(rows.is_cached, ring + rows.ring_rows * WIDTH, batch + rows.token * WIDTH)


@triton.jit
def load_head(
    qkv: tl.tensor, ring: tl.tensor, rows: ChunkRows, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Load `columns` of the chunk's new and cached rows. Rows past the sequence's end are zero."""
    offset = row_pointers(qkv, ring, rows, WIDTH)[:, None] + columns[None, :]
    return tl.load(offset, (rows.is_cached | rows.is_new)[:, None], 0.0)


@triton.jit
def head_columns(
    head: tl.tensor, PER_KEY: tl.constexpr, D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return where a value head's query, key and value start in a token's row."""
    query = head // PER_KEY * (PER_KEY + 2)
    return query * D, (query + 1) * D, (query + 2 + head % PER_KEY) * D


@triton.jit
def decay_matrix(log_decay: tl.tensor) -> tl.tensor:
    """Return Decay[i, j] = exp(G[i] - G[j]) as [C, C] FP32, with zeros above the diagonal."""
    i = tl.arange(0, log_decay.shape[0])
    gap = log_decay[:, None] - log_decay[None, :]
    return tl.exp(tl.where(i[:, None] >= i[None, :], gap, -float("inf")))


@triton.jit
def matrix_pointers(table: tl.tensor, entry: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Return pointers to one [C, C] entry of `table`."""
    i = tl.arange(0, C)
    return table + entry * (C * C) + (i[:, None] * C + i[None, :])


@triton.jit
def last_of(values: tl.tensor) -> tl.tensor:
    C: tl.constexpr = values.shape[0]
    return tl.sum(tl.where(tl.arange(0, C) == C - 1, values, 0.0))
