"""The gated delta rule in PyTorch: float64 inside, and rounded where the kernels round.

Token by token, a value head's state S [D, D] follows

    S = exp(g) S;    S += k^T beta (v - k S);    out = q S

Every path computes that in chunks at fixed absolute positions. Given the state S at a chunk's
edge, the running sum G of its g, and Decay[i, j] = exp(G[i] - G[j]) for j <= i:

    T = inverse(I + beta (k k^T * Decay) below the diagonal)
    U = T beta (v - exp(G) k S)
    out = exp(G) q S + (q k^T * Decay) U
    next S = exp(G[-1]) S + k^T Decay[-1] U

The operands of each product are rounded to BF16, and S is kept in FP32. A row depends on no later
row, so a chunk that is still open gives its rows the bits that they will have when it is full.
"""

import torch
from torch import Tensor

from .state import CHUNK, Placement, StateCache


def delta_rule_reference(
    qkv: Tensor, gates: Tensor, placement: Placement, cache: StateCache | None
) -> Tensor:
    tokens, key_heads, parts, dim = qkv.shape
    spans = placement.spans.long()
    start, length, earlier, slot = spans[spans[:, 1] > 0].unbind(1)
    first, end = earlier // CHUNK, earlier + length
    wide = qkv.double(), gates.double()
    out = wide[0].new_zeros(tokens, key_heads * (parts - 2), dim)
    states = out.new_zeros(len(start), out.shape[1], dim, dim)
    if cache is not None:
        begun = first > 0
        states[begun] = cache.states[slot[begun], first[begun] % 2].double()

    for step in range(placement.most_chunks(CHUNK)):
        (live,) = ((first + step) * CHUNK < end).nonzero(as_tuple=True)
        if not len(live):
            break
        position = (first[live, None] + step) * CHUNK + torch.arange(CHUNK, device=qkv.device)
        is_old = position < earlier[live, None]
        is_new = ~is_old & (position < end[live, None])
        token = (position + (start - earlier)[live, None])[is_new]
        rows = [part.new_zeros(len(live), CHUNK, *part.shape[1:]) for part in wide]
        for chunk, part in zip(rows, wide, strict=True):
            chunk[is_new] = part[token]
        if cache is not None:
            at = slot[live, None].expand_as(position)[is_old], position[is_old] % cache.qkv.shape[1]
            rows[0][is_old], rows[1][is_old] = cache.qkv[at].double(), cache.gates[at].double()
        result, following = _chunk(rows[0], rows[1], states[live])
        out[token] = result[is_new]
        states = states.index_copy(0, live, following)
        if cache is not None:
            is_full = position[:, -1] < end[live]
            full = live[is_full]
            cache.states[slot[full], (first[full] + step + 1) % 2] = following[is_full].float()
    return out.to(qkv.dtype)


def _chunk(qkv: Tensor, gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs [sequences, CHUNK, value heads, D] of one chunk of each, and the next states."""
    q, k = (qkv[:, :, :, part].repeat_interleave(qkv.shape[3] - 2, 2) for part in (0, 1))
    q, k, v, gates = (x.transpose(1, 2) for x in (q, k, qkv[:, :, :, 2:].flatten(2, 3), gates))
    beta, log_decay = gates[..., :1], _rounded(gates[..., 1:].cumsum(2), torch.float32)
    decay = (log_decay - log_decay.mT).tril().exp().tril()
    identity = torch.eye(CHUNK, dtype=qkv.dtype, device=qkv.device)
    system = identity + (beta * (k @ k.mT) * decay).tril(-1)
    inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
    read = _rounded(state)
    updates = _rounded(inverse) @ _rounded(beta * (v - log_decay.exp() * (k @ read)))
    out = log_decay.exp() * (q @ read) + _rounded(q @ k.mT * decay) @ _rounded(updates)
    last = log_decay[:, :, -1:]
    following = last.exp() * state + k.mT @ _rounded((last - log_decay).exp() * updates)
    return out.transpose(1, 2), _rounded(following, torch.float32)


def _rounded(x: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The gradient passes straight through."""
    return x.detach().to(dtype).double() + (x - x.detach())
