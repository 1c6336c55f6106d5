"""The collectives of tensor and sequence parallelism. Their forwards only move data."""

import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor


def gather_tokens(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """All-gather along the tokens: [tokens / TP, ...] on each rank to [tokens, ...]."""
    if group.size() == 1:
        return x
    return tensor_parallel.gather_from_sequence_parallel_region(x, group=group)


def own_tokens(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Return this rank's sequence-parallel slice of `x`: [tokens, ...] to [tokens / TP, ...]."""
    return x.chunk(group.size())[group.rank()]


def gather_columns(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """All-gather along the columns: [tokens, columns / TP, ...] to [tokens, columns, ...]."""
    if group.size() == 1:
        return x
    return gather_tokens(x[None].contiguous(), group).transpose(0, 1).flatten(1, 2).contiguous()


def heads_to_tokens(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """All-to-all from sharded heads to sharded tokens: [tokens, W / TP] to [tokens / TP, W]."""
    if group.size() == 1:
        return x
    received = tensor_parallel.all_to_all(group, x.contiguous())
    return received.unflatten(0, (group.size(), -1)).transpose(0, 1).flatten(1)
