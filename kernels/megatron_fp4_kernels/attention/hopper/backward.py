"""The Hopper backward's launcher. Like the portable one, it runs two kernels without atomics."""

import torch
from torch import Tensor

from ...runtime import warp_groups as wg
from ...runtime.descriptors import tile_descriptor
from ...runtime.kernel_path import multiprocessors
from ...runtime.sizes import KEY_BLOCK
from ..backward import allocate_row_stats
from ..sequences import Sequences
from .blocks import block_descriptor
from .key_gradient import key_value_gradient
from .query_gradient import query_gradient
from .tile_scheduler import plan_schedule


def attention_backward(
    grad: Tensor, qkv: Tensor, out: Tensor, lse: Tensor, sequences: Sequences, scale: float
) -> Tensor:
    """Return the gradient of `qkv`. Shapes are those of the portable `attention_backward`."""
    tokens, kv_heads, group_heads, head_dim = qkv.shape
    qkv_grad, row_stats = torch.empty_like(qkv), allocate_row_stats(lse, sequences)
    shape = (kv_heads, group_heads - 2, scale)
    grid, schedule = plan_schedule(qkv, sequences)
    query_gradient[grid](
        *map(block_descriptor, (qkv, out, grad, qkv_grad)), lse, row_stats,
        tokens, row_stats.shape[1], *schedule, *shape, **wg.LAUNCH,
    )  # fmt: skip

    splits = _num_splits(qkv, sequences)
    target = qkv_grad if splits == 1 else qkv.new_empty(tokens, kv_heads, splits, 2, head_dim)
    work = sequences.work(1, 2 * KEY_BLOCK, of_keys=True)
    key_value_gradient[(len(work) * kv_heads * splits,)](
        block_descriptor(qkv), block_descriptor(grad),
        tile_descriptor(row_stats, (1, KEY_BLOCK), wg.UNSWIZZLED),
        block_descriptor(target), work, splits, target.shape[-2],
        *shape, **wg.LAUNCH,
    )  # fmt: skip
    if splits > 1:
        torch.sum(target, 2, out=qkv_grad[:, :, -2:])
    return qkv_grad


def _num_splits(qkv: Tensor, sequences: Sequences) -> int:
    """Return among how many programs to split a KV head's query heads.

    This is the fewest for which the longest program takes at most 1.05 times an SM's mean work.
    """
    total, longest = sequences.key_tile_work
    mean = qkv.shape[1] * total / multiprocessors(qkv.device)
    q_heads_per_kv = qkv.shape[2] - 2
    enough = (
        n
        for n in range(1, q_heads_per_kv)
        if q_heads_per_kv % n == 0 and longest <= 1.05 * n * mean
    )
    return next(enough, q_heads_per_kv)
