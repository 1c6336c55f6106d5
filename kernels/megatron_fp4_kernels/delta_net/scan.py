"""Carry each head's state through a sequence's solved chunks, in the terms of `reference.py`.

A program holds some columns of a state, transposed, and every product is transposed likewise.
Each result is then the left operand of the next product, and never leaves the registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch import quick_launch
from ..runtime.tiles import tuning
from .chunks import (
    head_columns,
    head_shape,
    last_of,
    load_head,
    load_new,
    locate,
    qkv_ring,
    read_span,
    square,
    store_new,
)
from .solve import Solved, load_factors
from .state import Placement, StateCache, cache_arguments, cache_pointer


def scan(
    qkv: Tensor,
    placement: Placement,
    cache: StateCache | None,
    solved: Solved,
    edges: Tensor | None = None,
) -> Tensor:
    """The output, [tokens, value heads, D] BF16.

    For the backward it gives U instead, and S transposed in `edges` [chunks, value heads, D, D].
    """
    heads, _, dim, _ = shape = head_shape(qkv)
    tiles = tuning(qkv.device)
    tile = tiles.delta_scan if edges is None else tiles.delta_backward_scan
    columns = min(dim, tile.columns)
    out = (torch.empty if cache is None else torch.zeros)(
        len(qkv), heads, dim, dtype=qkv.dtype, device=qkv.device
    )
    _scan[(len(placement.spans), heads, dim // columns)](
        qkv, placement.spans, *cache_arguments(cache, qkv, "qkv"), *solved, out, edges, *shape,
        solved.inverses.shape[-1], columns, tile.stages, num_warps=tile.warps,
        enable_fp_fusion=False,
    )  # fmt: skip
    return out


@quick_launch
@triton.jit(do_not_specialize=["ring"])
def _scan(
    qkv: tl.tensor, spans: tl.tensor, addresses: tl.tensor, ring: tl.int32,
    inverses: tl.tensor, scores: tl.tensor, factors: tl.tensor, out: tl.tensor, edges: tl.tensor,
    HEADS: tl.constexpr, PER_KEY: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    C: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    span, head, old_qkv = read_span(spans, ring, C), tl.program_id(1), qkv_ring(addresses)
    query, key, value = head_columns(head, PER_KEY, D)
    d, own = tl.arange(0, D), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    within = own[:, None] * D + d[None, :]
    states = cache_pointer(addresses + 3, tl.float32) + (span.slot * 2 * HEADS + head) * (D * D)
    state = tl.load(states + span.first % 2 * (HEADS * D * D) + within, span.first > 0, 0.0)
    for chunk in tl.range(span.first, span.stop, num_stages=STAGES):
        rows, entry = locate(span, chunk), (span.base + chunk) * HEADS + head
        k = load_head(qkv, old_qkv, rows, key + d, WIDTH)
        v = load_head(qkv, old_qkv, rows, value + own, WIDTH)
        beta, _, from_edge, to_end = load_factors(factors, entry, C)
        read = state.to(tl.bfloat16)
        errors = beta[None, :] * (v.T.to(tl.float32) - from_edge[None, :] * tl.dot(read, k.T))
        updates = tl.dot(errors.to(tl.bfloat16), tl.load(square(inverses, entry, C)).T)
        if edges is None:
            q = load_new(qkv, rows, query + d, WIDTH)
            result = from_edge[None, :] * tl.dot(read, q.T)
            result = tl.dot(updates.to(tl.bfloat16), tl.load(square(scores, entry, C)).T, result)
        else:
            tl.store(edges + entry * (D * D) + within, read)
            result = updates
        store_new(out, rows, head * D + own, result.to(tl.bfloat16).T, HEADS * D)
        # A chunk that is still open leaves the state as it was.
        is_full = (chunk + 1) * C <= span.end
        written = (tl.where(is_full, to_end, 0.0)[None, :] * updates).to(tl.bfloat16)
        state = tl.dot(written, k, state * tl.where(is_full, last_of(from_edge), 1.0))
    # With no cache, the ring has one row.
    if ring > 1 and span.end // C > span.first:
        tl.store(states + span.end // C % 2 * (HEADS * D * D) + within, state)
