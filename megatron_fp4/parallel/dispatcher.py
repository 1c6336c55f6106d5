"""Expert parallelism: dispatch tokens to the ranks that hold their experts, and combine results.

A token is dispatched as NVFP4 if the recipe quantises it. The combine returns each expert's output
as a separate BF16 row, and the token's own rank sums them. Summing on the experts' ranks would
make the rounding depend on the EP size.
"""

from dataclasses import dataclass, field

from torch import Tensor

from megatron_fp4.parallel.deferred import DeferredGradients, Work
from megatron_fp4.parallel.exact_exchange import ExactExchange
from megatron_fp4.parallel.exchange import Exchange, LocalExchange
from megatron_fp4.parallel.padded_exchange import PaddedExchange
from megatron_fp4.parallel.traffic import Traffic
from megatron_fp4.parallel.transport import Transport


@dataclass
class TokenDispatcher:
    """Gives each MoE layer an exchange of exact sizes among the ranks of `transport`.

    traffic: the counter that the exchanges add their bytes to.
    deferred: weight gradients that a backward has left for the exchanges' waits.
    """

    transport: Transport
    traffic: Traffic
    deferred: DeferredGradients = field(default_factory=DeferredGradients)

    def new_exchange(self) -> Exchange:
        """Return the exchange for one layer of one forward."""
        if self.transport.size == 1:
            return LocalExchange()
        return ExactExchange(self.transport, self.traffic, self.deferred)

    def defer_projection(self, work: Work) -> None:
        """Compute a projection's weight gradient during the next exchange, if there is one."""
        if self.transport.size == 1:
            work()
        else:
            self.deferred.add_projection(work)


@dataclass(kw_only=True)
class PaddedDispatcher(TokenDispatcher):
    """Gives each MoE layer a `PaddedExchange`, whose fixed shapes a CUDA graph can capture."""

    capacity_factor: int
    overflow: Tensor

    def new_exchange(self) -> Exchange:
        return PaddedExchange(self.transport, self.traffic, self.capacity_factor, self.overflow)
