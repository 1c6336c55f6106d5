"""The exchange of training and prefill: all-to-alls with exact split sizes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from megatron_fp4.parallel.deferred import DeferredGradients
from megatron_fp4.parallel.exchange import Exchange, ExpertGradient, InFlight
from megatron_fp4.parallel.traffic import Traffic
from megatron_fp4.parallel.transport import Transport
from megatron_fp4_kernels.gemm.grouped import Rows
from megatron_fp4_kernels.moe.combine import combine, copy_to_rows
from megatron_fp4_kernels.moe.exact_messages import pack_routed, plan_routes
from megatron_fp4_kernels.moe.grouping import group_by_expert
from megatron_fp4_kernels.moe.messages import unpack_tokens


@dataclass
class ExactExchange(Exchange):
    """Sends a token to a rank once, however many of its experts that rank holds.

    The host must read the split sizes, once for each layer's forward. The device computes
    `deferred` weight gradients meanwhile, and also while the larger transfers are in flight.
    """

    transport: Transport
    traffic: Traffic
    deferred: DeferredGradients

    def dispatch(self, x: Rows, ids: Tensor, experts: int) -> Rows:
        transport, one_each = self.transport, [1] * self.transport.size
        routes = plan_routes(ids, experts, transport.size)
        senders = transport.all_to_all(routes.counts, one_each, one_each)
        wait_for_counts = _start_copy_to_host(torch.cat((routes.counts, senders), 1))
        messages, self.message_index, self.returned_index = pack_routed(x, ids, experts, routes)
        self.deferred.run_projections()
        self.deferred.run_experts(1)
        # Each list has a count for each rank. Tokens move in the dispatch, and rows in the combine.
        counts = wait_for_counts()
        self.tokens_sent, self.rows_received, self.tokens_received, self.rows_sent = counts

        messages = messages[: sum(self.tokens_sent)]
        messages = transport.all_to_all(messages, self.tokens_sent, self.tokens_received)
        top_k = ids.shape[1]
        received, local_ids, targets = unpack_tokens(messages, x, top_k, range(experts), senders)
        self.grouping = group_by_expert(local_ids, experts, sum(self.rows_sent), targets=targets)
        dispatch_bytes = messages.shape[1] * self._sent_to_others(self.tokens_sent)
        combine_bytes = x.shape[1] * torch.bfloat16.itemsize * self._sent_to_others(self.rows_sent)
        self.traffic.add(Traffic(dispatch_bytes, combine_bytes))
        return received

    def combine(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        wait_for_outputs = self.transport.start_all_to_all(rows, self.rows_sent, self.rows_received)
        self.deferred.run_experts(1)
        return wait_for_outputs(), self.returned_index

    def start_combine_backward(self, *tensors: Tensor) -> InFlight:
        start, splits = self.transport.start_all_to_all, (self.tokens_sent, self.tokens_received)
        index, count = self.message_index, sum(self.tokens_sent)
        pending = [start(copy_to_rows(tensor, index, count), *splits) for tensor in tensors]
        self.deferred.run_projections()
        return lambda: [finish() for finish in pending]

    def start_dispatch_backward(self, *tensors: Tensor) -> InFlight:
        start, splits = self.transport.start_all_to_all, (self.tokens_received, self.tokens_sent)
        pending = [start(tensor, *splits) for tensor in tensors]
        return lambda: [combine(finish(), self.message_index) for finish in pending]

    def defer(self, gradient: ExpertGradient, experts: int, *, may_queue: bool) -> None:
        # The first part runs while the host reads split sizes, which is shorter than the combine.
        parts = range(experts // 3), range(experts // 3, experts)
        self.deferred.experts.extend(partial(gradient, part) for part in parts)
        if not may_queue:
            self.deferred.run_experts(len(parts))

    def _sent_to_others(self, counts: list[int]) -> int:
        return sum(counts) - counts[self.transport.rank]


def _start_copy_to_host(table: Tensor) -> Callable[[], list[list[int]]]:
    """Start copying `table` to the host, and return a function that gives its columns as lists.

    That function waits for the copy alone, and not for kernels that were launched after it.
    """
    if not table.is_cuda:
        return table.T.tolist
    on_host, copied = table.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()

    def finish() -> list[list[int]]:
        copied.synchronize()
        return on_host.T.tolist()

    return finish
