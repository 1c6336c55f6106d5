"""What passes between the scheduler and the model runner in one step of the sampler."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from megatron_fp4.rollouts.record import Floats
from megatron_fp4.sampler.sequence import Integers, Sequence


class DecodeShape(NamedTuple):
    """`steps` decode steps of a batch padded to `rows`, with `drafts` draft tokens in each row."""

    steps: int
    rows: int
    drafts: int

    def kv_lengths(self, sequences: list[Sequence]) -> Integers:
        """Return the most keys that each sequence can have after these steps."""
        gain, drafts = self.steps * (1 + self.drafts), self.drafts
        ends = [min(seq.length + gain, seq.max_length + drafts) for seq in sequences]
        return np.array(ends, np.int64) - 1


@dataclass(frozen=True)
class DecodeBatch:
    """A multi-step decode. `page_table` [sequences, max pages] has the pages for all its steps."""

    sequences: list[Sequence]
    page_table: NDArray[np.int32]
    shape: DecodeShape


@dataclass(frozen=True)
class PrefillBatch:
    """One forward over prompts or chunks of them, with a piggybacked token of each other sequence.

    page_table: [sequences, max pages].
    query_lengths: each sequence's tokens in this forward.
    kv_lengths: each sequence's keys after it.
    token_ids, positions: [tokens] on the host, sequence after sequence.
    write_pages: [tokens] on the host, the page that takes each token's key and value.
    """

    sequences: list[Sequence]
    page_table: NDArray[np.int32]
    query_lengths: list[int]
    kv_lengths: Integers
    token_ids: Tensor
    positions: Tensor
    write_pages: Tensor


Batch = PrefillBatch | DecodeBatch


class DraftCounts(NamedTuple):
    """Decode steps summed over sequences, those with a guess, and those whose guess was right."""

    steps: int = 0
    guessed: int = 0
    accepted: int = 0


class StepOutput(NamedTuple):
    """Row i of `tokens` and `logprobs` starts with the `counts[i]` new ones of sequence i."""

    tokens: Integers
    logprobs: Floats
    counts: Integers
    drafts: DraftCounts = DraftCounts()
