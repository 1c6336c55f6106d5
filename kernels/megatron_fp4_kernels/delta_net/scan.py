"""The delta rule's second kernel, which carries each head's state through a sequence's chunks.

Symbols are those of `reference.py`. A program holds some columns of a state, transposed, and every
product is transposed too. Each result is then operand A of the next product, and never leaves the
registers. Reduction order: chunks ascending, and products of one fixed shape within each.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch import quick_launch
from ..runtime.tiles import tuning
from .chunks import (
    chunk_rows,
    head_columns,
    head_shape,
    last_of,
    load_head,
    load_new,
    matrix_pointers,
    qkv_ring,
    read_sequence,
    store_new,
)
from .solve import Solved, load_factors
from .state import Placement, StateCache, cache_arguments, cache_pointer


def scan(
    qkv: Tensor,
    placement: Placement,
    cache: StateCache | None,
    solved: Solved,
    chunk_states: Tensor | None = None,
) -> Tensor:
    """Return the output, [tokens, value heads, D] BF16.

    The backward passes `chunk_states` [chunks, value heads, D, D] BF16, which receives S transposed
    at each chunk's start. The result is then U instead of the output.
    """
    heads, _, dim, _ = shape = head_shape(qkv)
    tiles = tuning(qkv.device)
    tile = tiles.delta_scan if chunk_states is None else tiles.delta_backward_scan
    width = min(dim, tile.columns)
    out = (torch.empty if cache is None else torch.zeros)(
        len(qkv), heads, dim, dtype=qkv.dtype, device=qkv.device
    )
    _scan[(len(placement.spans), heads, dim // width)](
        qkv, placement.spans, *cache_arguments(cache, qkv, "qkv"), *solved, out, chunk_states,
        *shape, solved.inverses.shape[-1], width, tile.stages, num_warps=tile.warps,
        enable_fp_fusion=False,
    )  # fmt: skip
    return out


@quick_launch
@triton.jit(do_not_specialize=["ring"])
def _scan(
    qkv: tl.tensor, spans: tl.tensor, addresses: tl.tensor, ring: tl.int32,
    inverses: tl.tensor, scores: tl.tensor, factors: tl.tensor, out: tl.tensor,
    chunk_states: tl.tensor, HEADS: tl.constexpr, PER_KEY: tl.constexpr, D: tl.constexpr,
    WIDTH: tl.constexpr, C: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    sequence = read_sequence(spans, ring, C)
    head = tl.program_id(1)
    cached_qkv = qkv_ring(addresses)
    query, key, value = head_columns(head, PER_KEY, D)
    d, columns = tl.arange(0, D), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    state_offsets = columns[:, None] * D + d[None, :]
    states = cache_pointer(addresses + 3, tl.float32) + (sequence.slot * 2 * HEADS + head) * (D * D)
    state = tl.load(
        states + sequence.first % 2 * (HEADS * D * D) + state_offsets, sequence.first > 0, 0.0
    )
    for chunk in tl.range(sequence.first, sequence.stop, num_stages=STAGES):
        rows, entry = chunk_rows(sequence, chunk), (sequence.base + chunk) * HEADS + head
        k = load_head(qkv, cached_qkv, rows, key + d, WIDTH)
        v = load_head(qkv, cached_qkv, rows, value + columns, WIDTH)
        beta, _, from_start, to_end = load_factors(factors, entry, C)
        state_bf16 = state.to(tl.bfloat16)
        errors = beta[None, :] * (
            v.T.to(tl.float32) - from_start[None, :] * tl.dot(state_bf16, k.T)
        )
        updates = tl.dot(errors.to(tl.bfloat16), tl.load(matrix_pointers(inverses, entry, C)).T)
        if chunk_states is None:
            q = load_new(qkv, rows, query + d, WIDTH)
            result = from_start[None, :] * tl.dot(state_bf16, q.T)
            result = tl.dot(
                updates.to(tl.bfloat16), tl.load(matrix_pointers(scores, entry, C)).T, result
            )
        else:
            tl.store(chunk_states + entry * (D * D) + state_offsets, state_bf16)
            result = updates
        store_new(out, rows, head * D + columns, result.to(tl.bfloat16).T, HEADS * D)
        # An unfinished chunk leaves the state unchanged.
        is_full = (chunk + 1) * C <= sequence.end
        decayed_updates = (tl.where(is_full, to_end, 0.0)[None, :] * updates).to(tl.bfloat16)
        state = tl.dot(decayed_updates, k, state * tl.where(is_full, last_of(from_start), 1.0))
    # With no cache, the ring has one row.
    if ring > 1 and sequence.end // C > sequence.first:
        tl.store(states + sequence.end // C % 2 * (HEADS * D * D) + state_offsets, state)
