"""Drafts from a hash table of the n-grams in each group's prompt and responses."""

import numpy as np
import torch
from torch import Tensor

from megatron_fp4.parallel import world
from megatron_fp4.sampler.batch import StepOutput
from megatron_fp4.sampler.sequence import Integers, Sequence
from megatron_fp4_kernels.runtime.sizes import next_power_of_2
from megatron_fp4_kernels.vocabulary.ngrams import CONTEXT, add_ngrams, guess_tokens

_MAX_ENTRIES = 1 << 22
_ENTRIES_PER_TOKEN = 8


class NgramDrafter:
    """Guesses what last followed the same few tokens, in the prompt or in any response to it.

    `tokens` is about how many it will see in one rollout.
    """

    def __init__(self, tokens: int) -> None:
        entries = min(next_power_of_2(_ENTRIES_PER_TOKEN * tokens), _MAX_ENTRIES)
        self._table = torch.zeros(entries, dtype=torch.int64, device=world.device())
        self._updates = 0

    def reset(self) -> None:
        self._table.zero_()
        self._updates = 0

    def observe(self, sequences: list[Sequence], output: StepOutput) -> None:
        # A sequence's input is added with its first token, and a group's prompt only once.
        known_groups = {seq.group for seq in sequences if seq.sampled_tokens}
        for seq, count in zip(sequences, output.counts, strict=True):
            start = len(seq.request.prompt_ids) if seq.group in known_groups else 0
            if count and not seq.sampled_tokens and start < seq.length:
                known_groups.add(seq.group)
                text = seq.last_tokens(CONTEXT + seq.length - start)
                self._add([seq], np.array([text]), np.array([seq.length - start]))
        contexts = [seq.last_tokens(CONTEXT) for seq in sequences]
        self._add(sequences, np.column_stack((contexts, output.tokens)), output.counts)

    def guess(
        self, groups: Tensor, seeds: Tensor, recent: Tensor, positions: Tensor, count: int
    ) -> Tensor:
        return guess_tokens(self._table, groups, recent, count)

    def _add(self, sequences: list[Sequence], texts: Integers, counts: Integers) -> None:
        """Row i of `texts` holds `CONTEXT` earlier tokens, and then `counts[i]` new ones."""
        self._updates += 1
        groups = np.array([seq.group for seq in sequences])
        add_ngrams(self._table, groups, texts, counts, self._updates)
