"""Speculative decoding. A draft is kept only if the policy samples it, so it changes no token."""

from typing import Protocol

from torch import Tensor

from megatron_fp4.sampler.batch import StepOutput
from megatron_fp4.sampler.sequence import Sequence


class Drafter(Protocol):
    """Guesses each sequence's next tokens. All ranks of a replica must make the same guesses."""

    def reset(self) -> None:
        """Start a new rollout."""

    def observe(self, sequences: list[Sequence], output: StepOutput) -> None:
        """Learn from a step's new tokens, which have not yet been appended to `sequences`."""

    def guess(
        self, groups: Tensor, seeds: Tensor, recent: Tensor, positions: Tensor, count: int
    ) -> Tensor:
        """Return [rows, count] guesses of what follows `recent`, with -1 from the first unknown on.

        `recent` is [rows, last few tokens]. `groups`, `seeds` and `positions`, those of the last
        tokens, are [rows]. All are int64 on the device, and a CUDA graph captures the call.
        """
