"""The interface of a token exchange, and the exchange of a rank that holds all the experts."""

from collections.abc import Callable

from torch import Tensor

from megatron_fp4_kernels.gemm.grouped import Rows
from megatron_fp4_kernels.moe.grouping import Grouping, group_by_expert

# An asynchronous transfer. Calling it makes the current stream wait, and returns the tensors.
InFlight = Callable[[], list[Tensor]]
# Adds the weight gradient of some of this rank's experts to `main_grad`.
ExpertGradient = Callable[[range], object]


class Exchange:
    """The dispatch and the combine of one MoE layer in one forward, and their backward.

    `dispatch` sets `grouping`, which sorts by expert the rows that this rank must compute.
    """

    grouping: Grouping

    def dispatch(self, x: Rows, ids: Tensor, experts: int) -> Rows:
        """Send each token to the ranks of its experts, and return the tokens that this rank got.

        `x` is [tokens, H] in BF16 or NVFP4. `ids` [tokens, top_k] int32 are global expert ids, or
        -1 for no expert. Each rank holds `experts` experts.
        """
        raise NotImplementedError

    def combine(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Send the experts' outputs, `rows` [rows, H] BF16, back to their tokens' ranks.

        `rows` must already be scattered to `grouping.targets`. Returns the outputs for this rank's
        tokens, not yet summed, and the row of each (token, choice) in them: [tokens, top_k] int32.
        """
        raise NotImplementedError

    def start_combine_backward(self, *tensors: Tensor) -> InFlight:
        """Start sending [tokens, ...] tensors to the ranks that `dispatch` sent the tokens to."""
        raise NotImplementedError

    def start_dispatch_backward(self, *tensors: Tensor) -> InFlight:
        """Start sending the received tokens' gradients back, to be summed for each token."""
        raise NotImplementedError

    def defer(self, gradient: ExpertGradient, experts: int, *, may_queue: bool) -> None:
        """Compute the `gradient` of all `experts`, now or when the device would otherwise idle.

        Without `may_queue`, the queue of deferred gradients does not grow: its oldest one runs now.
        """
        gradient(range(experts))


class LocalExchange(Exchange):
    """The exchange at EP 1, which sends nothing. Given a `grouping`, it does not sort either."""

    def __init__(self, grouping: Grouping | None = None) -> None:
        self._known_grouping = grouping

    def dispatch(self, x: Rows, ids: Tensor, experts: int) -> Rows:
        self.grouping = self._known_grouping or group_by_expert(ids, experts)
        return x

    def combine(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return rows, self.grouping.positions

    def start_combine_backward(self, *tensors: Tensor) -> InFlight:
        return lambda: list(tensors)

    def start_dispatch_backward(self, *tensors: Tensor) -> InFlight:
        return lambda: list(tensors)
