"""Guess a response's next tokens. A guess is kept only if the noise draws it, so none can harm."""

from typing import Protocol

import torch
from torch import Tensor

from megatron_fp4.parallel import world
from megatron_fp4.sampler.active import Integers
from megatron_fp4_kernels.runtime.sizes import next_power_of_2
from megatron_fp4_kernels.vocabulary.ngrams import add_ngrams, guess_tokens

_MOST_ENTRIES = 1 << 22
_ENTRIES_PER_TOKEN = 8


class Drafter(Protocol):
    """A source of guesses. All ranks of a replica must make the same ones."""

    def forget(self) -> None:
        """A rollout starts."""

    def learn(self, groups: Integers, texts: Integers, counts: Integers) -> None:
        """Row i of `texts` holds the tokens that `guess` last saw, then `counts[i]` new ones."""

    def guess(
        self, groups: Tensor, seeds: Tensor, recent: Tensor, positions: Tensor, count: int
    ) -> Tensor:
        """The `count` tokens that follow each row of `recent`, and -1 from the first unknown on.

        All are int64 on the device, and a CUDA graph captures the call. `positions` [rows] are
        those of the last tokens in `recent`.
        """


class NgramDrafter:
    """Guesses what last followed the same few tokens, in the prompt or in any of its responses.

    `tokens` is about how many it will learn in one rollout.
    """

    def __init__(self, tokens: int) -> None:
        entries = min(next_power_of_2(_ENTRIES_PER_TOKEN * tokens), _MOST_ENTRIES)
        self._table = torch.zeros(entries, dtype=torch.int64, device=world.device())
        self._lessons = 0

    def forget(self) -> None:
        self._table.zero_()
        self._lessons = 0

    def learn(self, groups: Integers, texts: Integers, counts: Integers) -> None:
        self._lessons += 1
        add_ngrams(self._table, groups, texts, counts, self._lessons)

    def guess(
        self, groups: Tensor, seeds: Tensor, recent: Tensor, positions: Tensor, count: int
    ) -> Tensor:
        return guess_tokens(self._table, groups, recent, count)
