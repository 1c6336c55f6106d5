"""The exchange of a decode step, whose fixed shapes let a CUDA graph capture it."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_fp4.parallel.exchange import Exchange
from megatron_fp4.parallel.traffic import Traffic
from megatron_fp4.parallel.transport import Transport
from megatron_fp4_kernels.gemm.grouped import Rows
from megatron_fp4_kernels.moe.grouping import group_by_expert
from megatron_fp4_kernels.moe.messages import unpack_tokens
from megatron_fp4_kernels.moe.padded_messages import pack_tokens
from megatron_fp4_kernels.runtime.sizes import cdiv

# Added to the capacity, since a small batch is often more unbalanced than a factor allows for.
_SPARE_ROWS = 8


@dataclass
class PaddedExchange(Exchange):
    """Dispatches by all-gather, and combines by an all-to-all of fixed size. It has no backward.

    All ranks must have equally many tokens. The combine's capacity for each pair of ranks is
    `capacity_factor` times the rows that balanced routing would need. A row that does not fit sets
    `overflow` [1] int32. The caller must then repeat the step with a larger factor, so no token is
    ever dropped.
    """

    transport: Transport
    traffic: Traffic
    capacity_factor: int
    overflow: Tensor

    def dispatch(self, x: Rows, ids: Tensor, experts: int) -> Rows:
        ranks, (tokens, top_k) = self.transport.size, ids.shape
        wanted = self.capacity_factor * cdiv(tokens * top_k, ranks) + _SPARE_ROWS
        self.capacity = min(wanted, tokens * min(top_k, experts))
        message, self.returned_index = pack_tokens(x, ids, experts, self.capacity, self.overflow)
        local_experts = range(self.transport.rank * experts, (self.transport.rank + 1) * experts)
        senders = _equal_senders(ranks, tokens, self.capacity, ids.device)
        messages = self.transport.all_gather(message)
        received, local_ids, targets = unpack_tokens(messages, x, top_k, local_experts, senders)
        rows = ranks * self.capacity
        self.grouping = group_by_expert(local_ids, experts, rows, ids.numel(), targets)
        dispatch_bytes = (ranks - 1) * message.nbytes
        combine_bytes = (ranks - 1) * self.capacity * x.shape[1] * torch.bfloat16.itemsize
        self.traffic.add(Traffic(dispatch_bytes, combine_bytes))
        return received

    def combine(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        splits = [self.capacity] * self.transport.size
        return self.transport.all_to_all(rows, splits, splits), self.returned_index


@functools.cache  # CUDA graphs hold the tensor's address.
def _equal_senders(ranks: int, tokens: int, capacity: int, device: torch.device) -> Tensor:
    """Return each sender's token count and row capacity, which are all equal: [ranks, 2] int32."""
    return torch.tensor([[tokens, capacity]] * ranks, dtype=torch.int32, device=device)
