"""The delta rule's backward over packed sequences, in the terms of `reference.py`.

It need not keep the forward's bits, so it takes longer chunks, which leave fewer states to store.
It computes those states, walks each sequence's chunks backwards for their gradients, and then takes
every chunk on its own. There are no atomics, so gradients repeat bit for bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch import quick_launch
from ..runtime.tiles import DELTA_BACKWARD_CHUNK as CHUNK
from ..runtime.tiles import tuning
from .chunks import (
    decay_matrix,
    head_columns,
    head_shape,
    last_of,
    load_new,
    locate,
    read_span,
    square,
    store_new,
)
from .scan import scan
from .solve import load_factors, solve
from .state import Placement


def delta_rule_backward(
    grad: Tensor, qkv: Tensor, gates: Tensor, placement: Placement
) -> tuple[Tensor, Tensor]:
    """The gradients of `qkv` and of `gates`."""
    heads, per_key, dim, _ = shape = head_shape(qkv)
    solved = solve(qkv, gates, placement, None, CHUNK)
    edges, edge_grads = qkv.new_empty(2, placement.chunk_room(CHUNK), heads, dim, dim)
    updates = scan(qkv, placement, None, solved, edges)

    tile = tuning(qkv.device).delta_backward_scan
    error_grads, columns = torch.empty_like(updates), min(dim, tile.columns)
    _reverse_scan[(len(placement.spans), heads, dim // columns)](
        qkv, placement.spans, *solved, grad, error_grads, edge_grads, *shape, CHUNK, columns,
        tile.stages, num_warps=tile.warps,
    )  # fmt: skip

    tile = tuning(qkv.device).delta_gradients
    qkv_grad, gates_grad = torch.empty_like(qkv), torch.empty_like(gates)
    partials = qkv.new_empty(*qkv.shape[:2], per_key, 2, dim)
    _chunk_gradients[placement.chunk_grid(heads, CHUNK)](
        qkv, placement.spans, solved.factors, grad, updates, error_grads, edges, edge_grads,
        qkv_grad, partials, gates_grad, *shape, CHUNK, min(dim, tile.columns), **tile.launch,
    )  # fmt: skip
    torch.sum(partials, 2, out=qkv_grad[:, :, :2])
    return qkv_grad, gates_grad


@quick_launch
@triton.jit
def _reverse_scan(
    qkv: tl.tensor, spans: tl.tensor, inverses: tl.tensor, scores: tl.tensor, factors: tl.tensor,
    grad: tl.tensor, error_grads: tl.tensor, edge_grads: tl.tensor,
    HEADS: tl.constexpr, PER_KEY: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    C: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of what T multiplies, and of the state that each chunk leaves.

    All is transposed, as in `scan.py`.
    """
    span, head = read_span(spans, 1, C), tl.program_id(1)
    query, key, _ = head_columns(head, PER_KEY, D)
    d, own = tl.arange(0, D), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    state_grad = tl.zeros((COLUMNS, D), tl.float32)
    for done in tl.range(span.stop, num_stages=STAGES):
        chunk = span.stop - 1 - done
        rows, entry = locate(span, chunk), (span.base + chunk) * HEADS + head
        q, k = load_new(qkv, rows, query + d, WIDTH), load_new(qkv, rows, key + d, WIDTH)
        incoming = load_new(grad, rows, head * D + own, HEADS * D).T
        beta, _log_decay, from_edge, to_end = load_factors(factors, entry, C)
        later = state_grad.to(tl.bfloat16)
        tl.store(edge_grads + entry * (D * D) + (own[:, None] * D + d[None, :]), later)

        update_grad = to_end[None, :] * tl.dot(later, k.T)
        update_grad = tl.dot(incoming, tl.load(square(scores, entry, C)), update_grad)
        error_grad = tl.dot(update_grad.to(tl.bfloat16), tl.load(square(inverses, entry, C)))
        store_new(error_grads, rows, head * D + own, error_grad.to(tl.bfloat16).T, HEADS * D)
        output_grad = (from_edge[None, :] * incoming).to(tl.bfloat16)
        read_grad = ((-beta * from_edge)[None, :] * error_grad).to(tl.bfloat16)
        state_grad = tl.dot(read_grad, k, tl.dot(output_grad, q, state_grad * last_of(from_edge)))


@quick_launch
@triton.jit
def _chunk_gradients(
    qkv: tl.tensor, spans: tl.tensor, factors: tl.tensor, grad: tl.tensor,
    updates: tl.tensor, error_grads: tl.tensor, edges: tl.tensor, edge_grads: tl.tensor,
    qkv_grad: tl.tensor, partials: tl.tensor, gates_grad: tl.tensor, HEADS: tl.constexpr,
    PER_KEY: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, C: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`partials` receives each value head's share of its query's and its key's gradient."""
    span, head = read_span(spans, 1, C), tl.program_id(1)
    query, key, value = head_columns(head, PER_KEY, D)
    d, i = tl.arange(0, D), tl.arange(0, C)
    for chunk in range(tl.program_id(2), span.stop, tl.num_programs(2)):
        rows, entry = locate(span, chunk), (span.base + chunk) * HEADS + head
        beta, log_decay, from_edge, to_end = load_factors(factors, entry, C)

        # Two passes over the state's columns, since five sums would overflow tensor memory.
        k_reading, k_writing = tl.zeros((C, D), tl.float32), tl.zeros((C, D), tl.float32)
        beta_grad, carried = tl.zeros((C,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
        for first in range(0, D, COLUMNS):
            own = first + tl.arange(0, COLUMNS)
            at = entry * (D * D) + (own[:, None] * D + d[None, :])
            state, state_grad = tl.load(edges + at), tl.load(edge_grads + at)
            update = load_new(updates, rows, head * D + own, HEADS * D)
            error_grad = load_new(error_grads, rows, head * D + own, HEADS * D)
            k_reading = tl.dot(error_grad, state, k_reading)
            k_writing = tl.dot(update, state_grad, k_writing)
            v = load_new(qkv, rows, value + own, WIDTH).to(tl.float32)
            beta_grad += tl.sum(error_grad.to(tl.float32) * v, 1)
            carried += tl.sum(state.to(tl.float32) * state_grad.to(tl.float32), 1)
            store_new(qkv_grad, rows, value + own, beta[:, None] * error_grad, WIDTH)
        k = load_new(qkv, rows, key + d, WIDTH)
        k_reading *= -from_edge[:, None]
        k_writing *= to_end[:, None]
        reading, writing = tl.sum(k_reading * k, 1), tl.sum(k_writing * k, 1)
        k_grad = beta[:, None] * k_reading + k_writing

        q_grad = tl.zeros((C, D), tl.float32)
        score_grad, system_grad = tl.zeros((C, C), tl.float32), tl.zeros((C, C), tl.float32)
        for first in range(0, D, COLUMNS):
            own = first + tl.arange(0, COLUMNS)
            state = tl.load(edges + entry * (D * D) + (own[:, None] * D + d[None, :]))
            incoming = load_new(grad, rows, head * D + own, HEADS * D)
            update = load_new(updates, rows, head * D + own, HEADS * D)
            error_grad = load_new(error_grads, rows, head * D + own, HEADS * D)
            q_grad = tl.dot(incoming, state, q_grad)
            score_grad = tl.dot(incoming, update.T, score_grad)
            system_grad = tl.dot(error_grad, update.T, system_grad)
        q = load_new(qkv, rows, query + d, WIDTH)
        q_grad *= from_edge[:, None]
        log_decay_grad = tl.sum(q_grad * q, 1) + beta * reading

        decay, is_below = decay_matrix(log_decay), i[:, None] > i[None, :]
        score_grad *= decay
        system_grad = tl.where(is_below, -system_grad * decay, 0.0)
        by_pair = system_grad * tl.dot(k, k.T)
        beta_grad += reading + tl.sum(by_pair, 1)
        by_pair = tl.where(is_below, beta[:, None] * by_pair + score_grad * tl.dot(q, k.T), 0.0)
        log_decay_grad += tl.sum(by_pair, 1) - tl.sum(by_pair, 0)
        # A row's g decays the earlier rows' writes, the later rows' reads, and the carried state.
        g_grad = tl.sum(tl.where(is_below, writing[None, :], log_decay_grad[None, :]), 1)
        gate = gates_grad + (rows.token * HEADS + head) * 2
        tl.store(gate, beta_grad, rows.is_new)
        tl.store(gate + 1, g_grad + last_of(from_edge) * tl.sum(carried), rows.is_new)

        of_scores = score_grad.to(tl.bfloat16)
        of_system = (beta[:, None] * system_grad).to(tl.bfloat16)
        k_grad = tl.dot(of_scores.T, q, tl.dot(of_system, k, tl.dot(of_system.T, k, k_grad)))
        store_new(partials, rows, 2 * head * D + d, tl.dot(of_scores, k, q_grad), 2 * HEADS * D)
        store_new(partials, rows, (2 * head + 1) * D + d, k_grad, 2 * HEADS * D)
