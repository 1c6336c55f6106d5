"""All that a chunk needs and that does not depend on the state, in the terms of `reference.py`.

Every sum is a matrix product of one fixed shape, in which later rows enter only as zeros, or else
a sum of integers.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch import quick_launch
from .chunks import (
    decay_matrix,
    head_columns,
    head_shape,
    last_of,
    load_head,
    load_new,
    locate,
    qkv_ring,
    read_span,
    row_pointers,
    square,
)
from .state import Placement, StateCache, cache_arguments, cache_pointer

# Decays' logarithms are summed in this fixed point, where the order cannot matter.
_UNIT = tl.constexpr(2.0**30)
_LEAST_LOG_DECAY = tl.constexpr(-1e4)


class Solved(NamedTuple):
    """For each chunk and value head: T and the decayed scores, [C, C] BF16, and [4, C] Factors."""

    inverses: Tensor
    scores: Tensor
    factors: Tensor


class Factors(NamedTuple):
    """[C] FP32 each: beta, G, and the decay from the chunk's edge to a row, and on to its end."""

    beta: tl.tensor
    log_decay: tl.tensor
    from_edge: tl.tensor
    to_end: tl.tensor


def solve(
    qkv: Tensor, gates: Tensor, placement: Placement, cache: StateCache | None, chunk: int
) -> Solved:
    size = (placement.chunk_room(chunk), gates.shape[1])
    inverses, scores = qkv.new_empty(2, *size, chunk, chunk)
    solved = Solved(inverses, scores, gates.new_empty(*size, 4, chunk))
    _solve[placement.chunk_grid(qkv.shape[1], chunk)](
        qkv, gates, placement.spans, *cache_arguments(cache, qkv, "qkv"), *solved, *head_shape(qkv),
        chunk, chunk.bit_length() - 1, num_warps=chunk // 16, num_stages=1, enable_fp_fusion=False,
    )  # fmt: skip
    return solved


@triton.jit
def load_factors(factors: tl.tensor, entry: tl.tensor, C: tl.constexpr) -> Factors:
    at = factors + entry * (4 * C) + tl.arange(0, C)
    return Factors(tl.load(at), tl.load(at + C), tl.load(at + 2 * C), tl.load(at + 3 * C))


@quick_launch
@triton.jit(do_not_specialize=["ring"])
def _solve(
    qkv: tl.tensor, gates: tl.tensor, spans: tl.tensor, addresses: tl.tensor, ring: tl.int32,
    inverses: tl.tensor, scores: tl.tensor, factors: tl.tensor,
    HEADS: tl.constexpr, PER_KEY: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    C: tl.constexpr, DOUBLINGS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes the value heads of one key head."""
    span, first_head = read_span(spans, ring, C), tl.program_id(1) * PER_KEY
    query, key, _ = head_columns(first_head, PER_KEY, D)
    old_qkv, old_gates = qkv_ring(addresses), cache_pointer(addresses + 2, tl.float32)
    for chunk in range(span.first + tl.program_id(2), span.stop, tl.num_programs(2)):
        rows = locate(span, chunk)
        k = load_head(qkv, old_qkv, rows, key + tl.arange(0, D), WIDTH)
        q = load_new(qkv, rows, query + tl.arange(0, D), WIDTH)
        key_products, query_products = tl.dot(k, k.T), tl.dot(q, k.T)
        # Unrolled, since Triton fails on a loop here when it compiles for tcgen05.
        for index in tl.static_range(PER_KEY):
            head = first_head + index
            gate = row_pointers(gates, old_gates, rows, 2 * HEADS) + 2 * head
            beta = tl.load(gate, rows.is_old | rows.is_new, 0.0)
            g = tl.maximum(tl.load(gate + 1, rows.is_old | rows.is_new, 0.0), _LEAST_LOG_DECAY)
            log_decay = tl.cumsum((g * _UNIT).to(tl.int64), 0).to(tl.float32) * (1 / _UNIT)
            decay, entry = decay_matrix(log_decay), (span.base + chunk) * HEADS + head
            system = key_products * decay * beta[:, None]
            tl.store(square(inverses, entry, C), _invert(system, DOUBLINGS))
            tl.store(square(scores, entry, C), query_products * decay)
            own = Factors(
                beta, log_decay, tl.exp(log_decay), tl.exp(last_of(log_decay) - log_decay)
            )
            for kind in tl.static_range(4):
                tl.store(factors + (4 * entry + kind) * C + tl.arange(0, C), own[kind])


@triton.jit
def _invert(system: tl.tensor, DOUBLINGS: tl.constexpr) -> tl.tensor:
    """The inverse of the identity plus what lies below the diagonal of `system`, [C, C] FP32.

    The inverses of diagonal blocks double in size: T -= T (the blocks between them) T. No entry
    exceeds 1, so the products can take FP16, which has three more bits than BF16.
    """
    i, j = tl.arange(0, system.shape[0])[:, None], tl.arange(0, system.shape[0])[None, :]
    system = tl.where(i > j, system, 0.0)
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -system, 0.0))
    for level in range(1, DOUBLINGS):
        between = tl.where((i ^ j) >> level == 1, system, 0.0).to(tl.float16)
        blocks = inverse.to(tl.float16)
        inverse -= tl.dot(tl.dot(blocks, between).to(tl.float16), blocks)
    return inverse
