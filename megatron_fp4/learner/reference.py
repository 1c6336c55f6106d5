"""The frozen model that a KL penalty or `distill` follows. It is kept in host memory.

Its weights visit the GPU for one forward over an update's micro-batches, after the KV cache is
freed and before the gradient buffers are allocated. That forward leaves each token's final hidden
state on the host. Only the LM head stays for the policy's own pass, in which model/head.py computes
both models' logits block by block.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from megatron_fp4.errors import UserError
from megatron_fp4.learner.packing import MicroBatch
from megatron_fp4.learner.schedule import Schedule
from megatron_fp4.model.head import Objective, Teacher
from megatron_fp4.model.host_copy import HostCopy
from megatron_fp4.model.policy import Policy


class Reference:
    """Takes over a loaded `model`, whose weights must not be read outside `run` from then on.

    is_start: whether the policy started from `model`. The base of the policy's LoRA adapters is
        then already on the host, and is not copied again.
    vocab_size: the number of tokens that both this model and the policy have.
    """

    def __init__(self, model: Policy, policy: Policy, *, is_start: bool = False) -> None:
        self.model = model.eval()
        self.vocab_size = min(model.architecture.vocab_size, policy.architecture.vocab_size)
        head = model.head_weight if model.post_process else None
        tensors = [
            tensor
            for _, module in model.named_weights()
            for tensor in (module.weight, *(module.packed.tensors() if module.packed else ()))
        ]
        bases = _adapters_bases(model, policy) if is_start else {}
        self._head = [_Offloaded(tensor) for tensor in tensors if tensor is head]
        self._layers = [_Offloaded(x, bases.get(x)) for x in tensors if x is not head]

    @contextmanager
    def run(self, schedule: Schedule, objective: Objective) -> Iterator["ReferencePass"]:
        """Run the forward of `schedule`, for the policy's pass inside the block. All ranks call."""
        longest = max(rollout.input_length for rollout in schedule.rollouts)
        if longest > (positions := self.model.architecture.max_positions):
            raise UserError(
                f"A sequence has {longest} tokens, but the reference model only {positions} "
                "positions. Shorten the sequences, or choose another reference.path."
            )

        def keep(_: MicroBatch, hidden: Tensor) -> tuple[Tensor, _Offloaded]:
            return hidden.new_zeros(()), _Offloaded(hidden.clone())

        with _on_device(self._head):
            with _on_device(self._layers), torch.no_grad():
                states = schedule.run(self.model, keep)
            yield ReferencePass(self, states, objective)


def _adapters_bases(model: Policy, policy: Policy) -> dict[Tensor, HostCopy]:
    """Return the host copies that `policy` holds of the BF16 weights of its starting `model`."""
    adapters = {name: module.lora for name, module in policy.named_weights()}
    return {
        module.weight: adapter.base
        for name, module in model.named_weights()
        if (adapter := adapters[name]) and not adapter.is_spread and module.packed is None
    }


class ReferencePass:
    """The reference's final hidden states, which the policy's micro-batches take in turn."""

    def __init__(
        self, reference: Reference, states: Sequence["_Offloaded"], objective: Objective
    ) -> None:
        self._reference = reference
        self._states = deque(states)
        self._objective = objective

    def next_teacher(self, batch: MicroBatch, temperature: float) -> Teacher:
        model, states = self._reference.model, self._states.popleft()
        return Teacher(
            model.gather_rows(states.restore(), batch.rows),
            model.head_weight,
            model.architecture.logit_scale(temperature),
            self._reference.vocab_size,
            self._objective,
        )


class _Offloaded:
    """Frees a tensor's memory. Its values go to the host, unless a `copy` is there already."""

    def __init__(self, tensor: Tensor, copy: HostCopy | None = None) -> None:
        self._tensor = tensor
        self._storage = tensor.untyped_storage()
        self._size = self._storage.nbytes()
        self._copy = copy or HostCopy(self._as_bytes())
        self.free()

    def restore(self) -> Tensor:
        self._storage.resize_(self._size)
        self._copy.copy_to(self._as_bytes())
        return self._tensor

    def free(self) -> None:
        self._storage.resize_(0)

    def _as_bytes(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self._storage.device).set_(self._storage)


@contextmanager
def _on_device(tensors: Sequence[_Offloaded]) -> Iterator[None]:
    try:
        for tensor in tensors:
            tensor.restore()
        yield
    finally:
        for tensor in tensors:
            tensor.free()
