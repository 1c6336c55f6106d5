"""Expert parallelism: send tokens to the ranks that hold their experts, and bring rows back.

A token travels as NVFP4 if the recipe quantises it. Each expert's output comes back as a row of
its own, because adding rows on the way would let rank boundaries decide where rounding happens.
"""

from collections import deque
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_fp4.parallel import world
from megatron_fp4.parallel.exact_exchange import ExactExchange
from megatron_fp4.parallel.exchange import Exchange, LocalExchange
from megatron_fp4.parallel.padded_exchange import PaddedExchange
from megatron_fp4.parallel.transport import Transport
from megatron_fp4_kernels.gemm.grouped import Rows


class ExpertNetwork:
    """The ranks that share a model's experts, and the forward bytes that this one has sent them.

    While `headroom` is set, exchanges have fixed shapes, and may set `overflow`.
    `backlog` holds weight gradients that are still to be computed. See `catch_up`.
    """

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.headroom: int | None = None
        self.overflow = torch.zeros(1, dtype=torch.int32, device=world.device())
        self.backlog: deque[Callable[[], object]] = deque()
        self.dispatch_bytes = 0
        self.return_bytes = 0

    @property
    def group(self) -> dist.ProcessGroup:
        assert self.transport.group is not None
        return self.transport.group

    def dispatch(self, x: Rows, ids: Tensor, experts: int) -> tuple[Exchange, Rows]:
        """Start one layer's exchange. Gives it, and the tokens that have arrived."""
        exchange = self._new_exchange()
        arrived = exchange.dispatch(x, ids, experts)
        self.dispatch_bytes += exchange.dispatch_bytes
        self.return_bytes += exchange.return_bytes
        return exchange, arrived

    def catch_up(self) -> None:
        """Do what no forward has come by for. Until then the experts' gradients are incomplete."""
        while self.backlog:
            self.backlog.popleft()()

    def _new_exchange(self) -> Exchange:
        if self.transport.size == 1:
            return LocalExchange()
        if self.headroom is None:
            return ExactExchange(self.transport, self.backlog)
        return PaddedExchange(self.transport, self.headroom, self.overflow)
