"""Choose the shape of each multi-step decode, which pays the host's bookkeeping once."""

from collections.abc import Callable

import numpy as np

from megatron_fp4.sampler.batch import DecodeShape, StepOutput
from megatron_fp4.sampler.drafters.budget import DraftBudget
from megatron_fp4.sampler.sequence import Integers, Sequence
from megatron_fp4_kernels.runtime.sizes import next_power_of_2, round_up

# A finished sequence is noticed only between multi-step decodes. So the next decode is twice as
# long if at most _STEADY_SHARE of the sequences finished in the last one, and otherwise half.
MIN_STEPS, MAX_STEPS = 32, 128
_STEADY_SHARE = 1 / 16
# Attention's jobs are planned for the KV lengths at which every draft is accepted. The longer a
# decode is, the further the real lengths fall behind, and the less evenly the jobs fill the GPU.
_MAX_STEPS_WITH_DRAFTS = 64


class DecodePlanner:
    """Picks the steps, the padded batch size and the drafts, alike on all ranks of a replica.

    The batch size is a multiple of `tp`, and at most `max_rows`. With `bucketed` it is one of a few
    sizes (1, 2, 3, 4, 6, 8, 12, ...), since each size needs a CUDA graph of its own.

    only_ngrams: whether all drafts come from the n-gram table. That table is updated only
        between decodes, so a decode with drafts is then limited to MIN_STEPS.
    """

    def __init__(
        self, budget: DraftBudget, max_rows: int, tp: int, bucketed: bool, only_ngrams: bool
    ) -> None:
        self._budget = budget
        self._max_rows = max_rows
        self._tp = tp
        self._bucketed = bucketed
        self._steps_with_drafts = MIN_STEPS if only_ngrams else _MAX_STEPS_WITH_DRAFTS
        self.reset()

    def reset(self) -> None:
        """Forget the previous rollout."""
        self._budget.reset()
        self._has_decoded, self._steps = False, MIN_STEPS

    def plan(self, sequences: list[Sequence], fits: Callable[[Integers], bool]) -> DecodeShape:
        """Return the longest useful decode for whose KV lengths `fits` finds pages."""
        rows = self._padded(max(len(sequences), 1))
        if not sequences:  # This rank only serves its experts, so it limits no other rank.
            return DecodeShape(MAX_STEPS, rows, self._budget.max_drafts)
        drafts = self._budget.choose(np.array([seq.length for seq in sequences]))
        steps = min(self._steps, self._steps_with_drafts) if drafts else self._steps
        steps = min(steps, max(seq.max_length - seq.length for seq in sequences))
        while steps and not fits(DecodeShape(steps, rows, drafts).kv_lengths(sequences)):
            steps //= 2
        # The engine has already made room for one token of each sequence.
        return DecodeShape(steps, rows, drafts) if steps else DecodeShape(1, rows, 0)

    def observe(self, shape: DecodeShape, output: StepOutput, finished: int) -> None:
        """Learn from a decode that has run. `finished` counts the sequences that ended in it."""
        is_steady = finished <= _STEADY_SHARE * len(output.counts)
        # The first decode had no response to draft from, so it cannot show that drafts do not pay.
        steps = 2 * shape.steps if is_steady and self._has_decoded else shape.steps // 2
        self._steps = min(max(steps, MIN_STEPS), MAX_STEPS)
        self._has_decoded |= output.drafts.steps > 0
        self._budget.record(*output.drafts)

    def _padded(self, rows: int) -> int:
        if self._bucketed:
            rows = round_up(rows, max(next_power_of_2(rows) // 4, 1))
        return min(round_up(rows, self._tp), self._max_rows)
