"""The delta rule's first kernel: the terms of each chunk that do not depend on the state.

Symbols are those of `reference.py`. Reduction order: every sum is either a matrix product of one
fixed shape, in which later rows enter only as zeros, or a sum of integers.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch import quick_launch
from .chunks import (
    chunk_rows,
    decay_matrix,
    head_columns,
    head_shape,
    last_of,
    load_head,
    load_new,
    matrix_pointers,
    qkv_ring,
    read_sequence,
    row_pointers,
)
from .state import Placement, StateCache, cache_arguments, cache_pointer

# Log-decays are summed in fixed point with this scale, so the order of the sum cannot matter.
_FIXED_POINT = tl.constexpr(2.0**30)
_MIN_LOG_DECAY = tl.constexpr(-1e4)


class Solved(NamedTuple):
    """The state-independent terms of each chunk and value head.

    inverses: [chunks, value heads, C, C] BF16, T.
    scores: [chunks, value heads, C, C] BF16, q k^T * Decay.
    factors: [chunks, value heads, 4, C] FP32, the fields of `Factors`.
    """

    inverses: Tensor
    scores: Tensor
    factors: Tensor


class Factors(NamedTuple):
    """Each is [C] FP32: beta, G, and the decays from the chunk's start and to its end."""

    beta: tl.tensor
    log_decay: tl.tensor
    from_start: tl.tensor
    to_end: tl.tensor


def solve(
    qkv: Tensor, gates: Tensor, placement: Placement, cache: StateCache | None, chunk: int
) -> Solved:
    """Compute `Solved` for chunks of `chunk` tokens. The tensors are those of `delta_rule`."""
    size = (placement.chunk_table_rows(chunk), gates.shape[1])
    inverses, scores = qkv.new_empty(2, *size, chunk, chunk)
    solved = Solved(inverses, scores, gates.new_empty(*size, 4, chunk))
    _solve[placement.chunk_grid(qkv.shape[1], chunk)](
        qkv, gates, placement.spans, *cache_arguments(cache, qkv, "qkv"), *solved, *head_shape(qkv),
        chunk, chunk.bit_length() - 1, num_warps=chunk // 16, num_stages=1, enable_fp_fusion=False,
    )  # fmt: skip
    return solved


@triton.jit
def load_factors(factors: tl.tensor, entry: tl.tensor, C: tl.constexpr) -> Factors:
    offset = factors + entry * (4 * C) + tl.arange(0, C)
    return Factors(
        tl.load(offset), tl.load(offset + C), tl.load(offset + 2 * C), tl.load(offset + 3 * C)
    )


@quick_launch
@triton.jit(do_not_specialize=["ring"])
def _solve(
    qkv: tl.tensor, gates: tl.tensor, spans: tl.tensor, addresses: tl.tensor, ring: tl.int32,
    inverses: tl.tensor, scores: tl.tensor, factors: tl.tensor,
    HEADS: tl.constexpr, PER_KEY: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    C: tl.constexpr, DOUBLINGS: tl.constexpr,
) -> None:  # fmt: skip
    """Solve chunks of one sequence, for all the value heads of one key head."""
    sequence, first_head = read_sequence(spans, ring, C), tl.program_id(1) * PER_KEY
    query, key, _ = head_columns(first_head, PER_KEY, D)
    cached_qkv, cached_gates = qkv_ring(addresses), cache_pointer(addresses + 2, tl.float32)
    for chunk in range(sequence.first + tl.program_id(2), sequence.stop, tl.num_programs(2)):
        rows = chunk_rows(sequence, chunk)
        k = load_head(qkv, cached_qkv, rows, key + tl.arange(0, D), WIDTH)
        q = load_new(qkv, rows, query + tl.arange(0, D), WIDTH)
        key_products, query_products = tl.dot(k, k.T), tl.dot(q, k.T)
        # Unrolled, since Triton fails on a loop here when it compiles for tcgen05.
        for index in tl.static_range(PER_KEY):
            head = first_head + index
            gate = row_pointers(gates, cached_gates, rows, 2 * HEADS) + 2 * head
            beta = tl.load(gate, rows.is_cached | rows.is_new, 0.0)
            g = tl.maximum(tl.load(gate + 1, rows.is_cached | rows.is_new, 0.0), _MIN_LOG_DECAY)
            log_decay = tl.cumsum((g * _FIXED_POINT).to(tl.int64), 0).to(tl.float32) * (
                1 / _FIXED_POINT
            )
            decay, entry = decay_matrix(log_decay), (sequence.base + chunk) * HEADS + head
            system = key_products * decay * beta[:, None]
            tl.store(matrix_pointers(inverses, entry, C), _invert(system, DOUBLINGS))
            tl.store(matrix_pointers(scores, entry, C), query_products * decay)
            head_factors = Factors(
                beta, log_decay, tl.exp(log_decay), tl.exp(last_of(log_decay) - log_decay)
            )
            for kind in tl.static_range(4):
                tl.store(factors + (4 * entry + kind) * C + tl.arange(0, C), head_factors[kind])


@triton.jit
def _invert(system: tl.tensor, DOUBLINGS: tl.constexpr) -> tl.tensor:
    """Return the inverse of I plus the strictly lower triangle of `system`, [C, C] FP32.

    This is blockwise inversion. T starts as the inverses of the 2 x 2 diagonal blocks, and each
    `T -= T B T` doubles their size, where B holds the blocks between them. No entry exceeds 1, so
    the products can use FP16, which has three more mantissa bits than BF16.
    """
    i, j = tl.arange(0, system.shape[0])[:, None], tl.arange(0, system.shape[0])[None, :]
    system = tl.where(i > j, system, 0.0)
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -system, 0.0))
    for level in range(1, DOUBLINGS):
        between = tl.where((i ^ j) >> level == 1, system, 0.0).to(tl.float16)
        blocks = inverse.to(tl.float16)
        inverse -= tl.dot(tl.dot(blocks, between).to(tl.float16), blocks)
    return inverse
