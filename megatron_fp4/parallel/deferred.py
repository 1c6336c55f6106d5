"""Weight gradients that wait, so that the GPU has work while tokens travel between ranks.

No kernel needs a weight gradient before the optimizer does. Each of a layer's four waits gets one:

| The GPU would wait for | And computes |
|---|---|
| The host, which reads the split sizes | The first part of an earlier micro-batch's gate_up |
| The combine | The second part |
| The gradient of the experts' outputs | The mixer's projections of the layer above |
| The gradient of the experts' inputs | This layer's down, which is never queued |

Both queues are first in, first out. So each weight's gradients add up in a fixed order.
"""

from collections import deque
from collections.abc import Callable

import torch

Work = Callable[[], object]
# A mixer has two projections. Without this limit, layers with no exchange would queue them all.
_MAX_PROJECTIONS = 2


class DeferredGradients:
    """The queues of one model. Each entry keeps its operands alive until it has run."""

    def __init__(self) -> None:
        self.experts: deque[Work] = deque()
        self.projections: deque[Work] = deque()

    def add_projection(self, work: Work) -> None:
        self.projections.append(work)
        _run(self.projections, len(self.projections) - _MAX_PROJECTIONS)

    def run_projections(self) -> None:
        _run(self.projections, len(self.projections))

    def run_experts(self, count: int) -> None:
        """Compute the oldest `count` parts of the experts' gradients, or as many as there are."""
        _run(self.experts, min(count, len(self.experts)))

    def run_all(self) -> None:
        """Compute every gradient that is still deferred. Call this before reducing them."""
        self.run_projections()
        self.run_experts(len(self.experts))

    def clear(self) -> None:
        self.experts.clear()
        self.projections.clear()


@torch.no_grad()  # A forward may be running.
def _run(queue: deque[Work], count: int) -> None:
    for _ in range(count):
        queue.popleft()()
