"""The delta rule's backward over packed sequences. Symbols are those of `reference.py`.

The backward need not keep the forward's bits, so it uses longer chunks, which leave fewer states to
store. It recomputes those states, scans each sequence's chunks in reverse for the states'
gradients, and then differentiates every chunk independently. There are no atomics, so gradients
repeat bit for bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch import quick_launch
from ..runtime.sizes import DELTA_BACKWARD_CHUNK as CHUNK
from ..runtime.tiles import tuning
from .chunks import (
    chunk_rows,
    decay_matrix,
    head_columns,
    head_shape,
    last_of,
    load_new,
    matrix_pointers,
    read_sequence,
    store_new,
)
from .scan import scan
from .solve import load_factors, solve
from .state import Placement


def delta_rule_backward(
    grad: Tensor, qkv: Tensor, gates: Tensor, placement: Placement
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `qkv` and `gates`, given `grad` [tokens, value heads, D] BF16."""
    heads, per_key, dim, _ = shape = head_shape(qkv)
    solved = solve(qkv, gates, placement, None, CHUNK)
    chunk_states, state_grads = qkv.new_empty(2, placement.chunk_table_rows(CHUNK), heads, dim, dim)
    updates = scan(qkv, placement, None, solved, chunk_states)

    tile = tuning(qkv.device).delta_backward_scan
    error_grads, columns = torch.empty_like(updates), min(dim, tile.columns)
    _reverse_scan[(len(placement.spans), heads, dim // columns)](
        qkv, placement.spans, *solved, grad, error_grads, state_grads, *shape, CHUNK, columns,
        tile.stages, num_warps=tile.warps,
    )  # fmt: skip

    tile = tuning(qkv.device).delta_gradients
    qkv_grad, gates_grad = torch.empty_like(qkv), torch.empty_like(gates)
    partials = qkv.new_empty(*qkv.shape[:2], per_key, 2, dim)
    _chunk_gradients[placement.chunk_grid(heads, CHUNK)](
        qkv, placement.spans, solved.factors, grad, updates, error_grads, chunk_states, state_grads,
        qkv_grad, partials, gates_grad, *shape, CHUNK, min(dim, tile.columns), **tile.launch,
    )  # fmt: skip
    torch.sum(partials, 2, out=qkv_grad[:, :, :2])
    return qkv_grad, gates_grad


@quick_launch
@triton.jit
def _reverse_scan(
    qkv: tl.tensor, spans: tl.tensor, inverses: tl.tensor, scores: tl.tensor, factors: tl.tensor,
    grad: tl.tensor, error_grads: tl.tensor, state_grads: tl.tensor,
    HEADS: tl.constexpr, PER_KEY: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    C: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradients of each chunk's final state, and of its errors, `beta (v - exp(G) k S)`.

    Reduction order: chunks descending. Every product is transposed, as in `scan.py`.
    """
    sequence, head = read_sequence(spans, 1, C), tl.program_id(1)
    query, key, _ = head_columns(head, PER_KEY, D)
    d, columns = tl.arange(0, D), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    state_grad = tl.zeros((COLUMNS, D), tl.float32)
    for step in tl.range(sequence.stop, num_stages=STAGES):
        chunk = sequence.stop - 1 - step
        rows, entry = chunk_rows(sequence, chunk), (sequence.base + chunk) * HEADS + head
        q, k = load_new(qkv, rows, query + d, WIDTH), load_new(qkv, rows, key + d, WIDTH)
        dy = load_new(grad, rows, head * D + columns, HEADS * D).T
        beta, _log_decay, from_start, to_end = load_factors(factors, entry, C)
        state_grad16 = state_grad.to(tl.bfloat16)
        tl.store(state_grads + entry * (D * D) + (columns[:, None] * D + d[None, :]), state_grad16)

        update_grad = to_end[None, :] * tl.dot(state_grad16, k.T)
        update_grad = tl.dot(dy, tl.load(matrix_pointers(scores, entry, C)), update_grad)
        error_grad = tl.dot(
            update_grad.to(tl.bfloat16), tl.load(matrix_pointers(inverses, entry, C))
        )
        store_new(error_grads, rows, head * D + columns, error_grad.to(tl.bfloat16).T, HEADS * D)
        output_grad = (from_start[None, :] * dy).to(tl.bfloat16)
        read_grad = ((-beta * from_start)[None, :] * error_grad).to(tl.bfloat16)
        state_grad = tl.dot(read_grad, k, tl.dot(output_grad, q, state_grad * last_of(from_start)))


@quick_launch
@triton.jit
def _chunk_gradients(
    qkv: tl.tensor, spans: tl.tensor, factors: tl.tensor, grad: tl.tensor,
    updates: tl.tensor, error_grads: tl.tensor, chunk_states: tl.tensor, state_grads: tl.tensor,
    qkv_grad: tl.tensor, partials: tl.tensor, gates_grad: tl.tensor, HEADS: tl.constexpr,
    PER_KEY: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, C: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Differentiate chunks of one sequence and value head.

    `partials` [tokens, key heads, PER_KEY, 2, D] receives the head's part of its query's and key's
    gradients. Reduction order: the state's columns ascending, COLUMNS at a time.
    """
    sequence, head = read_sequence(spans, 1, C), tl.program_id(1)
    query, key, value = head_columns(head, PER_KEY, D)
    d, i = tl.arange(0, D), tl.arange(0, C)
    for chunk in range(tl.program_id(2), sequence.stop, tl.num_programs(2)):
        rows, entry = chunk_rows(sequence, chunk), (sequence.base + chunk) * HEADS + head
        beta, log_decay, from_start, to_end = load_factors(factors, entry, C)

        # Two passes over the state's columns, since five accumulators would overflow tensor memory.
        k_read_grad, k_write_grad = tl.zeros((C, D), tl.float32), tl.zeros((C, D), tl.float32)
        beta_grad, state_dot = tl.zeros((C,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
        for first in range(0, D, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)
            offset = entry * (D * D) + (columns[:, None] * D + d[None, :])
            state, state_grad = tl.load(chunk_states + offset), tl.load(state_grads + offset)
            update = load_new(updates, rows, head * D + columns, HEADS * D)
            error_grad = load_new(error_grads, rows, head * D + columns, HEADS * D)
            k_read_grad = tl.dot(error_grad, state, k_read_grad)
            k_write_grad = tl.dot(update, state_grad, k_write_grad)
            v = load_new(qkv, rows, value + columns, WIDTH).to(tl.float32)
            beta_grad += tl.sum(error_grad.to(tl.float32) * v, 1)
            state_dot += tl.sum(state.to(tl.float32) * state_grad.to(tl.float32), 1)
            store_new(qkv_grad, rows, value + columns, beta[:, None] * error_grad, WIDTH)
        k = load_new(qkv, rows, key + d, WIDTH)
        k_read_grad *= -from_start[:, None]
        k_write_grad *= to_end[:, None]
        read_dot, write_dot = tl.sum(k_read_grad * k, 1), tl.sum(k_write_grad * k, 1)
        k_grad = beta[:, None] * k_read_grad + k_write_grad

        q_grad = tl.zeros((C, D), tl.float32)
        score_grad, system_grad = tl.zeros((C, C), tl.float32), tl.zeros((C, C), tl.float32)
        for first in range(0, D, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)
            state = tl.load(chunk_states + entry * (D * D) + (columns[:, None] * D + d[None, :]))
            dy = load_new(grad, rows, head * D + columns, HEADS * D)
            update = load_new(updates, rows, head * D + columns, HEADS * D)
            error_grad = load_new(error_grads, rows, head * D + columns, HEADS * D)
            q_grad = tl.dot(dy, state, q_grad)
            score_grad = tl.dot(dy, update.T, score_grad)
            system_grad = tl.dot(error_grad, update.T, system_grad)
        q = load_new(qkv, rows, query + d, WIDTH)
        q_grad *= from_start[:, None]
        log_decay_grad = tl.sum(q_grad * q, 1) + beta * read_dot

        decay, is_below = decay_matrix(log_decay), i[:, None] > i[None, :]
        score_grad *= decay
        system_grad = tl.where(is_below, -system_grad * decay, 0.0)
        pair_grad = system_grad * tl.dot(k, k.T)
        beta_grad += read_dot + tl.sum(pair_grad, 1)
        pair_grad = tl.where(is_below, beta[:, None] * pair_grad + score_grad * tl.dot(q, k.T), 0.0)
        log_decay_grad += tl.sum(pair_grad, 1) - tl.sum(pair_grad, 0)
        # A row's g decays the earlier rows' writes, the later rows' reads, and the carried state.
        g_grad = tl.sum(tl.where(is_below, write_dot[None, :], log_decay_grad[None, :]), 1)
        gate = gates_grad + (rows.token * HEADS + head) * 2
        tl.store(gate, beta_grad, rows.is_new)
        tl.store(gate + 1, g_grad + last_of(from_start) * tl.sum(state_dot), rows.is_new)

        score_grad16 = score_grad.to(tl.bfloat16)
        system_grad16 = (beta[:, None] * system_grad).to(tl.bfloat16)
        k_grad = tl.dot(
            score_grad16.T, q, tl.dot(system_grad16, k, tl.dot(system_grad16.T, k, k_grad))
        )
        store_new(partials, rows, 2 * head * D + d, tl.dot(score_grad16, k, q_grad), 2 * HEADS * D)
        store_new(partials, rows, (2 * head + 1) * D + d, k_grad, 2 * HEADS * D)
