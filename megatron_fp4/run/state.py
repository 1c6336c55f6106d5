"""A host copy of the weights and optimizer state, for undoing a step that failed part-way."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_fp4.compat.torch_adam import adam_shards, adam_steps
from megatron_fp4.learner.learner import Learner
from megatron_fp4.parallel import world
from megatron_fp4_kernels.runtime.sizes import round_up


class TrainingState:
    """This rank's weights and optimizer state. Every rank must call each method."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._copies: list[Tensor] = []
        self._copied_updates: int | None = None

    def adam_steps(self) -> int:
        """Return the highest number of updates that the optimizer has begun on any rank."""
        return world.maximum(adam_steps(self._learner.optimizer))[0]

    @torch.no_grad()
    def back_up(self, updates: int) -> None:
        """Copy the state to host memory. `updates` is its current number of optimizer updates."""
        self._copied_updates = None
        trained = list(self._tensors())
        self._copies = self._copies or _host_tensors_like(trained)
        for copy, tensor in zip(self._copies, trained, strict=True):
            copy.copy_(tensor)
        self._copied_updates = updates

    @torch.no_grad()
    def roll_back(self, updates: int) -> bool:
        """Restore the state as it was after `updates` updates. Return False if that is impossible.

        The packed weights are not restored, so the result can be saved but not trained on.
        """
        if self.adam_steps() == updates:
            return True
        if world.maximum(self._copied_updates != updates)[0]:
            return False
        for copy, tensor in zip(self._copies, self._tensors(), strict=True):
            tensor.copy_(copy)
        return True

    def drop_backup(self) -> None:
        self._copies = []
        self._copied_updates = None

    def _tensors(self) -> Iterator[Tensor]:
        yield from (p for p in self._learner.policy.parameters() if p.requires_grad)
        for _, _, state in adam_shards(self._learner.optimizer):
            yield from state.values()


def _host_tensors_like(tensors: list[Tensor]) -> list[Tensor]:
    """Allocate a host tensor for each of `tensors`, all in one unpinned buffer.

    Freeing one large buffer returns it to the operating system, while malloc keeps small ones.
    """
    sizes = [round_up(tensor.nbytes, 64) for tensor in tensors]
    parts = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu").split(sizes)
    return [
        part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for part, tensor in zip(parts, tensors, strict=True)
    ]
