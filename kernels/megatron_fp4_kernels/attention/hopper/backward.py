"""The backward's two passes, as in its portable twin. Neither uses atomics."""

import torch
from torch import Tensor

from ...runtime import warp_groups as wg
from ...runtime.descriptors import tile_descriptor
from ...runtime.kernel_path import multiprocessors
from ...runtime.tiles import KEY_BLOCK
from ..backward import empty_row_terms
from ..sequences import Sequences
from .blocks import block_descriptor
from .key_gradient import key_value_gradient
from .query_gradient import query_gradient
from .strips import plan_strips


def attention_backward(
    grad: Tensor, qkv: Tensor, out: Tensor, lse: Tensor, sequences: Sequences, scale: float
) -> Tensor:
    tokens, kv_heads, slots, head_dim = qkv.shape
    qkv_grad, row_terms = torch.empty_like(qkv), empty_row_terms(lse, sequences)
    shape = (kv_heads, slots - 2, scale)
    grid, schedule = plan_strips(qkv, sequences)
    query_gradient[grid](
        *map(block_descriptor, (qkv, out, grad, qkv_grad)), lse, row_terms,
        tokens, row_terms.shape[1], *schedule, *shape, **wg.LAUNCH,
    )  # fmt: skip

    shares = _shares(qkv, sequences)
    target = qkv_grad if shares == 1 else qkv.new_empty(tokens, kv_heads, shares, 2, head_dim)
    work = sequences.work(1, 2 * KEY_BLOCK, of_keys=True)
    key_value_gradient[(len(work) * kv_heads * shares,)](
        block_descriptor(qkv), block_descriptor(grad),
        tile_descriptor(row_terms, (1, KEY_BLOCK), wg.UNSWIZZLED),
        block_descriptor(target), work, shares, target.shape[-2],
        *shape, **wg.LAUNCH,
    )  # fmt: skip
    if shares > 1:
        torch.sum(target, 2, out=qkv_grad[:, :, -2:])
    return qkv_grad


def _shares(qkv: Tensor, sequences: Sequences) -> int:
    """The fewest programs to divide a KV head's queries among, so that none outlasts the rest."""
    total, longest = sequences.key_tile_work
    mean = qkv.shape[1] * total / multiprocessors(qkv.device)
    q_heads_per_kv = qkv.shape[2] - 2
    enough = (
        n
        for n in range(1, q_heads_per_kv)
        if q_heads_per_kv % n == 0 and longest <= 1.05 * n * mean
    )
    return next(enough, q_heads_per_kv)
