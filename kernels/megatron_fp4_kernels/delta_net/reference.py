"""The gated delta rule in PyTorch: float64 inside, and rounded where the kernels round.

Token by token, a value head's state S [D, D] follows

    S = exp(g) S;    S += k^T beta (v - k S);    out = q S

Every path computes that in chunks at fixed absolute positions. Given the state S at a chunk's
start, the running sum G of its g, and Decay[i, j] = exp(G[i] - G[j]) for j <= i:

    T = inverse(I + beta (k k^T * Decay) below the diagonal)
    U = T beta (v - exp(G) k S)
    out = exp(G) q S + (q k^T * Decay) U
    next S = exp(G[-1]) S + k^T Decay[-1] U

The operands of each product are rounded to BF16, and S is kept in FP32. A row depends on no later
row, so an unfinished chunk gives its rows the bits that they will have when it is full.
"""

import torch
from torch import Tensor

from .state import CHUNK, Placement, StateCache


def delta_rule_reference(
    qkv: Tensor, gates: Tensor, placement: Placement, cache: StateCache | None
) -> Tensor:
    tokens, key_heads, parts, dim = qkv.shape
    spans = placement.spans.long()
    start, length, past_length, slot = spans[spans[:, 1] > 0].unbind(1)
    first, end = past_length // CHUNK, past_length + length
    inputs64 = qkv.double(), gates.double()
    out = inputs64[0].new_zeros(tokens, key_heads * (parts - 2), dim)
    states = out.new_zeros(len(start), out.shape[1], dim, dim)
    if cache is not None:
        has_state = first > 0
        states[has_state] = cache.states[slot[has_state], first[has_state] % 2].double()

    for step in range(placement.max_chunks(CHUNK)):
        (live,) = ((first + step) * CHUNK < end).nonzero(as_tuple=True)
        if not len(live):
            break
        position = (first[live, None] + step) * CHUNK + torch.arange(CHUNK, device=qkv.device)
        is_cached = position < past_length[live, None]
        is_new = ~is_cached & (position < end[live, None])
        token = (position + (start - past_length)[live, None])[is_new]
        rows = [part.new_zeros(len(live), CHUNK, *part.shape[1:]) for part in inputs64]
        for chunk, part in zip(rows, inputs64, strict=True):
            chunk[is_new] = part[token]
        if cache is not None:
            offset = (
                slot[live, None].expand_as(position)[is_cached],
                position[is_cached] % cache.qkv.shape[1],
            )
            rows[0][is_cached], rows[1][is_cached] = (
                cache.qkv[offset].double(),
                cache.gates[offset].double(),
            )
        result, next_state = _chunk(rows[0], rows[1], states[live])
        out[token] = result[is_new]
        states = states.index_copy(0, live, next_state)
        if cache is not None:
            is_full = position[:, -1] < end[live]
            full = live[is_full]
            cache.states[slot[full], (first[full] + step + 1) % 2] = next_state[is_full].float()
    return out.to(qkv.dtype)


def _chunk(qkv: Tensor, gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return one chunk's outputs [sequences, CHUNK, value heads, D], and the states after it."""
    q, k = (qkv[:, :, :, part].repeat_interleave(qkv.shape[3] - 2, 2) for part in (0, 1))
    q, k, v, gates = (x.transpose(1, 2) for x in (q, k, qkv[:, :, :, 2:].flatten(2, 3), gates))
    beta, log_decay = gates[..., :1], _rounded(gates[..., 1:].cumsum(2), torch.float32)
    decay = (log_decay - log_decay.mT).tril().exp().tril()
    identity = torch.eye(CHUNK, dtype=qkv.dtype, device=qkv.device)
    system = identity + (beta * (k @ k.mT) * decay).tril(-1)
    inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
    state_bf16 = _rounded(state)
    updates = _rounded(inverse) @ _rounded(beta * (v - log_decay.exp() * (k @ state_bf16)))
    out = log_decay.exp() * (q @ state_bf16) + _rounded(q @ k.mT * decay) @ _rounded(updates)
    last = log_decay[:, :, -1:]
    next_state = last.exp() * state + k.mT @ _rounded((last - log_decay).exp() * updates)
    return out.transpose(1, 2), _rounded(next_state, torch.float32)


def _rounded(x: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Round a float64 tensor to `dtype` and back, with a straight-through gradient."""
    return x.detach().to(dtype).double() + (x - x.detach())
