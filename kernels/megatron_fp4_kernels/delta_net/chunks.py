"""How the delta rule's kernels find and read a chunk of C tokens."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .state import cache_pointer


class Span(NamedTuple):
    """One sequence, whose positions from `earlier` to `end` are in the batch from `start` on.

    They touch the chunks from `first` to `stop`. Chunk c has row `base + c` in tables of chunks.
    kept: [C], where the cache's rings hold the rows of the first chunk.
    """

    start: tl.tensor
    earlier: tl.tensor
    end: tl.tensor
    slot: tl.tensor
    first: tl.tensor
    stop: tl.tensor
    base: tl.tensor
    kept: tl.tensor


class Rows(NamedTuple):
    """A chunk's rows, [C] each: a new one's token in the batch, or an old one's row of the ring."""

    token: tl.tensor
    is_new: tl.tensor
    kept: tl.tensor
    is_old: tl.tensor


def head_shape(qkv: Tensor) -> tuple[int, int, int, int]:
    """The kernels' HEADS, PER_KEY, D and WIDTH."""
    _, key_heads, parts, dim = qkv.shape
    return key_heads * (parts - 2), parts - 2, dim, key_heads * parts * dim


@triton.jit
def read_span(spans: tl.tensor, ring: tl.tensor, C: tl.constexpr) -> Span:
    """Of the sequence on the grid's first axis."""
    row = spans + 4 * tl.program_id(0)
    start, earlier, slot = tl.load(row), tl.load(row + 2), tl.load(row + 3).to(tl.int64)
    end, first = earlier + tl.load(row + 1), earlier // C
    base = (start // C + 2 * tl.program_id(0) - first).to(tl.int64)
    kept = slot * ring + (first * C + tl.arange(0, C)) % ring
    return Span(start, earlier, end, slot, first, tl.cdiv(end, C), base, kept)


@triton.jit
def locate(span: Span, chunk: tl.tensor) -> Rows:
    C: tl.constexpr = span.kept.shape[0]
    position = chunk * C + tl.arange(0, C)
    token = (span.start + position - span.earlier).to(tl.int64)
    is_new = (position >= span.earlier) & (position < span.end)
    return Rows(token, is_new, span.kept, position < span.earlier)


@triton.jit
def load_new(batch: tl.tensor, rows: Rows, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """`columns` of the rows that are in `batch` [tokens, WIDTH], and zeros for the others."""
    return tl.load(
        batch + rows.token[:, None] * WIDTH + columns[None, :], rows.is_new[:, None], 0.0
    )


@triton.jit
def store_new(
    batch: tl.tensor, rows: Rows, columns: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr
) -> None:
    tl.store(batch + rows.token[:, None] * WIDTH + columns[None, :], values, rows.is_new[:, None])


@triton.jit
def qkv_ring(addresses: tl.tensor) -> tl.tensor:
    return cache_pointer(addresses + 1, tl.bfloat16)


@triton.jit
def row_pointers(batch: tl.tensor, ring: tl.tensor, rows: Rows, WIDTH: tl.constexpr) -> tl.tensor:
    """Where each of the chunk's rows starts: in the ring if it is old, and else in the batch."""
    return tl.where(rows.is_old, ring + rows.kept * WIDTH, batch + rows.token * WIDTH)


@triton.jit
def load_head(
    qkv: tl.tensor, ring: tl.tensor, rows: Rows, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """`columns` of the chunk's new and old rows, and zeros past the sequence's end."""
    at = row_pointers(qkv, ring, rows, WIDTH)[:, None] + columns[None, :]
    return tl.load(at, (rows.is_old | rows.is_new)[:, None], 0.0)


@triton.jit
def head_columns(
    head: tl.tensor, PER_KEY: tl.constexpr, D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where a value head's query, key and value start in a token's row."""
    query = head // PER_KEY * (PER_KEY + 2)
    return query * D, (query + 1) * D, (query + 2 + head % PER_KEY) * D


@triton.jit
def decay_matrix(log_decay: tl.tensor) -> tl.tensor:
    """What is left at row i of what row j wrote, [C, C] FP32, with zeros above the diagonal."""
    i = tl.arange(0, log_decay.shape[0])
    gap = log_decay[:, None] - log_decay[None, :]
    return tl.exp(tl.where(i[:, None] >= i[None, :], gap, -float("inf")))


@triton.jit
def square(table: tl.tensor, entry: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Pointers to one [C, C] entry of `table`."""
    i = tl.arange(0, C)
    return table + entry * (C * C) + (i[:, None] * C + i[None, :])


@triton.jit
def last_of(values: tl.tensor) -> tl.tensor:
    C: tl.constexpr = values.shape[0]
    return tl.sum(tl.where(tl.arange(0, C) == C - 1, values, 0.0))
