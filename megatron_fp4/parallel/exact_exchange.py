"""The exchange of training and prefill, which sends exact sizes."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from megatron_fp4.parallel.exchange import Exchange, InFlight
from megatron_fp4.parallel.transport import Transport
from megatron_fp4_kernels.gemm.grouped import Rows
from megatron_fp4_kernels.moe.combine import combine, copy_to_rows
from megatron_fp4_kernels.moe.exact_messages import pack_routed, plan_routes
from megatron_fp4_kernels.moe.grouping import group_by_expert
from megatron_fp4_kernels.moe.messages import unpack_tokens


class ExactExchange(Exchange):
    """A token goes to a rank once, however many of its experts live there.

    The host needs the sizes once a layer, in the forward. The device meanwhile does the oldest
    work in `backlog`, which an earlier backward left there.
    """

    def __init__(self, transport: Transport, backlog: deque[Callable[[], object]]) -> None:
        self.transport = transport
        self.backlog = backlog

    def dispatch(self, x: Rows, ids: Tensor, experts: int) -> Rows:
        transport, one_each = self.transport, [1] * self.transport.size
        routes = plan_routes(ids, experts, transport.size)
        senders = transport.all_to_all(routes.counts, one_each, one_each)
        read_counts = _start_reading(torch.cat((routes.counts, senders), 1))
        messages, self.message_index, self.returned_index = pack_routed(x, ids, experts, routes)
        if self.backlog:
            self.backlog.popleft()()
        self.tokens_out, self.rows_in, self.tokens_in, self.rows_out = read_counts()

        messages = messages[: sum(self.tokens_out)]
        messages = transport.all_to_all(messages, self.tokens_out, self.tokens_in)
        top_k = ids.shape[1]
        arrived, local_ids, targets = unpack_tokens(messages, x, top_k, range(experts), senders)
        self.grouping = group_by_expert(local_ids, experts, sum(self.rows_out), targets=targets)
        self.dispatch_bytes = messages.shape[1] * self._to_others(self.tokens_out)
        self.return_bytes = x.shape[1] * torch.bfloat16.itemsize * self._to_others(self.rows_out)
        return arrived

    def collect(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self.transport.all_to_all(rows, self.rows_out, self.rows_in), self.returned_index

    def spread(self, *tensors: Tensor) -> InFlight:
        start, splits = self.transport.start_all_to_all, (self.tokens_out, self.tokens_in)
        index, count = self.message_index, sum(self.tokens_out)
        pending = [start(copy_to_rows(tensor, index, count), *splits) for tensor in tensors]
        return lambda: [finish() for finish in pending]

    def add_back(self, *tensors: Tensor) -> InFlight:
        start, splits = self.transport.start_all_to_all, (self.tokens_in, self.tokens_out)
        pending = [start(tensor, *splits) for tensor in tensors]
        return lambda: [combine(finish(), self.message_index) for finish in pending]

    def when_idle(self, work: Callable[[], object]) -> None:
        self.backlog.append(work)

    def _to_others(self, counts: list[int]) -> int:
        return sum(counts) - counts[self.transport.rank]


def _start_reading(table: Tensor) -> Callable[[], list[list[int]]]:
    """The columns of `table`, on a call that does not wait for kernels launched since now."""
    if not table.is_cuda:
        return table.T.tolist
    on_host, copied = table.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()

    def finish() -> list[list[int]]:
        copied.synchronize()
        return on_host.T.tolist()

    return finish
