"""A drafter of known accuracy, since no real drafter can predict a model with random weights."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megatron_fp4.parallel import world
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.sampler.batch import StepOutput


class StandInDrafter:
    """Drafts from the known `rollouts`, and is right with probability `accuracy`.

    Each request's seed must be its index in `rollouts`. Whether a draft is right is drawn once for
    each position, and the drafter never abstains.
    """

    def __init__(self, rollouts: Sequence[Rollout], accuracy: float, max_drafts: int) -> None:
        longest = max(rollout.input_length for rollout in rollouts) + 1
        texts = np.zeros((len(rollouts), longest + max_drafts), np.int64)
        for text, rollout in zip(texts, rollouts, strict=True):
            text[: rollout.input_length + 1] = np.append(rollout.prompt_ids, rollout.response_ids)
        generator = np.random.default_rng(0)
        # A wrong draft is a random token of the texts, so that it routes as real tokens do.
        others = generator.choice(np.concatenate([r.response_ids for r in rollouts]), texts.shape)
        others = np.where(others == texts, texts == 0, others)
        guesses = np.where(generator.random(texts.shape) < accuracy, texts, others)
        self._guesses = torch.from_numpy(guesses).to(world.device())
        self._ahead = torch.arange(1, max_drafts + 1, device=world.device())

    def reset(self) -> None: ...

    def observe(self, sequences: object, output: StepOutput) -> None: ...

    def guess(
        self, groups: Tensor, seeds: Tensor, recent: Tensor, positions: Tensor, count: int
    ) -> Tensor:
        return self._guesses[seeds[:, None], positions[:, None] + self._ahead[:count]]
