"""The collectives that carry tokens between expert-parallel ranks."""

from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor


class Transport:
    """Collectives over the ranks of `group`. A `group` of None stands for this rank alone."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.size = 1 if group is None else group.size()
        self.rank = 0 if group is None else group.rank()

    def all_gather(self, rows: Tensor, out: Tensor | None = None) -> Tensor:
        """Concatenate every rank's `rows` [count, width] into [ranks * count, width]."""
        if out is None:
            out = rows.new_empty(self.size * len(rows), rows.shape[1])
        dist.all_gather_into_tensor(out, rows, group=self.group)
        return out

    def all_to_all(self, rows: Tensor, sending: list[int], receiving: list[int]) -> Tensor:
        """Send `sending[r]` of `rows` [count, width] to rank r, and get `receiving[r]` from it."""
        out = rows.new_empty(sum(receiving), rows.shape[1])
        dist.all_to_all_single(out, rows, receiving, sending, group=self.group)
        return out

    def start_all_to_all(
        self, rows: Tensor, sending: list[int], receiving: list[int]
    ) -> Callable[[], Tensor]:
        """Start an asynchronous `all_to_all`, which overlaps with the kernels launched next.

        The returned function makes the current stream wait for it, and returns the received rows.
        """
        out = rows.new_empty(sum(receiving), rows.shape[1])
        work = dist.all_to_all_single(out, rows, receiving, sending, self.group, async_op=True)

        def finish() -> Tensor:
            work.wait()
            return out

        return finish
