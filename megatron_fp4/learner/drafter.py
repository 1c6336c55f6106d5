"""Train the drafter on hidden states from the learner's forward, with an optimizer of its own.

It reads only copies of the policy's tensors, and no global random generator.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain, count, islice, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save
from torch import Tensor

from megatron_fp4.config.sampling import RolloutConfig
from megatron_fp4.families.drafter import BATCH_TOKENS, MAX_DEPTH
from megatron_fp4.learner.drafter_loss import Integers, Targets, Text, backward
from megatron_fp4.learner.drafter_optimizer import DrafterOptimizer
from megatron_fp4.learner.schedule import MicroBatchContext
from megatron_fp4.model.drafter import DraftModel
from megatron_fp4.model.hooks import wrapped
from megatron_fp4.model.policy import Policy
from megatron_fp4.model.taps import gather_taps
from megatron_fp4.parallel import world
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.terminal import warn
from megatron_fp4.weights.drafter import find_drafter, load_drafter, save_drafter, saved_drafter
from megatron_fp4.weights.source import ModelSource
from megatron_fp4_kernels.runtime.sizes import cdiv

_STATE = "training_state.safetensors"
# An update's tokens are split into about this many optimizer steps, of at least so many tokens.
_STEPS, _MIN_BATCH_TOKENS = 64, 128
# The tokens' counts are multiplied by this at each update, so the vocabulary follows the run.
_COUNT_DECAY = 0.9


class _Recording(NamedTuple):
    """A micro-batch's `Text` to be, and this rank's part of its hidden states, on the host."""

    text: Callable[[], Text]
    states: dict[int, Tensor | None]


class DrafterTrainer:
    """An update is the learner's forwards under `recording`, and then `learn`, on every rank.

    All ranks of the job are data-parallel, and each has the whole optimizer state.
    """

    def __init__(self, model: DraftModel, config: RolloutConfig) -> None:
        self.model = model
        self._config = config
        self._recordings: list[_Recording] = []
        self._room = config.drafter_tokens
        self._token_counts = np.zeros(model.policy.architecture.vocab_size)
        self._optimizer = DrafterOptimizer(model)

    @classmethod
    def open(cls, policy: Policy, config: RolloutConfig, source: ModelSource) -> "DrafterTrainer":
        """Start to train the drafter that `config` names, or go on with the one in `source`."""
        trainer = cls(load_drafter(policy, config.drafter, source), config)
        folder = saved_drafter(source)
        if folder is not None and folder == find_drafter(config.drafter, source):
            trainer._restore(load_file(folder / _STATE))
        trainer._reset_if_not_finite()
        return trainer

    def save(self, folder: Path) -> None:
        """Write the drafter and its optimizer's state to the new folder `folder`, on one rank."""
        save_drafter(self.model, folder)
        state = self._optimizer.state | {
            "token_counts": torch.from_numpy(self._token_counts),
            "has_own_head": torch.tensor(self.model.has_own_head),
        }
        (folder / _STATE).write_bytes(save({name: x.cpu() for name, x in state.items()}))

    def recording(self, rollouts: Sequence[Rollout]) -> AbstractContextManager[None]:
        """Keep the hidden states of evenly spaced micro-batches of the forwards over `rollouts`."""
        sampled = np.concatenate([r.response_ids[r.response_mask] for r in rollouts])
        self._token_counts *= _COUNT_DECAY
        self._token_counts += np.bincount(sampled, minlength=len(self._token_counts))
        tokens = sum(rollout.input_length for rollout in rollouts)
        stride = cdiv(tokens, world.data_parallel_size() * self._config.drafter_tokens)
        self._recordings, self._room = [], self._config.drafter_tokens
        is_chosen = (index % stride == 0 for index in count())
        return wrapped(self.model.policy, "hidden_states", partial(self._record, is_chosen))

    def learn(self) -> dict[str, float]:
        """Take optimizer steps on the recorded micro-batches, and return the metrics."""
        model = self.model
        commonest = np.argsort(-self._token_counts, kind="stable")[: len(model.token_ids)]
        head = model.follow_policy(torch.from_numpy(np.sort(commonest)))
        texts = [recording.text() for recording in self._recordings]
        batches = self._split(texts)
        # An update that fills at most half of `drafter_tokens` is trained on twice.
        passes = 2 if 2 * self._room >= self._config.drafter_tokens else 1
        (steps,) = world.maximum(passes * sum(map(len, batches)))
        gradient = torch.zeros_like(model.flat, dtype=torch.float32)
        for name, view in model.views(gradient):
            model.weights[name].main_grad = view  # type: ignore[attr-defined]
        totals = torch.zeros(passes, 3, device=world.device())
        backwards = (self._backwards(texts, batches, head, row) for row in totals)
        # A replica that runs out of batches still takes part in the others' steps.
        for done, _ in enumerate(islice(chain(*backwards, repeat(None)), steps)):
            self._step(gradient, 1 - done / steps, totals[0])
        for weight in model.weights.values():
            del weight.main_grad  # type: ignore[attr-defined]
        self._recordings = []
        self._reset_if_not_finite()
        totals[0, 2] = totals[:, 2].sum()  # The other metrics are the first pass's.
        tokens, distance, failures = np.sum(world.gather(totals[0].tolist()), 0).tolist()
        if failures:
            warn(f"The drafter ran out of memory in {failures:.0f} batches. No result changes.")
        metrics = {"drafter/tokens": tokens}
        return metrics | ({"drafter/total_variation": distance / tokens} if tokens else {})

    def _record(
        self,
        is_chosen: Iterator[bool],
        forward: Callable[..., Tensor],
        tokens: Tensor,
        context: MicroBatchContext,
    ) -> Tensor:
        if not next(is_chosen) or self._room <= 0:
            return forward(tokens, context)
        policy = self.model.policy
        self._room -= len(tokens)
        states = context.taps = dict.fromkeys(self.model.shape.taps)
        hidden = forward(tokens, context)
        context.taps = None  # Recompute must not fill it again.
        if policy.post_process:
            states[policy.architecture.layers] = hidden.squeeze(1)
        on_host: dict[int, Tensor | None] = {
            layer: state.detach().to("cpu", non_blocking=True, copy=True)
            for layer, state in states.items()
            if state is not None
        }
        text = partial(Text, tokens, context.positions, context.rows, context.sequences)
        self._recordings.append(_Recording(text, on_host))
        return hidden

    def _split(self, texts: list[Text]) -> list[list[Integers]]:
        """Return this rank's anchors for each optimizer step on each text.

        The ranks of a replica have the same texts, and take different anchors. The steps are
        shuffled, since neighbours in a text are responses to the same prompt.
        """
        groups = self.model.policy.pg_collection
        ranks = groups.tp.size() * groups.pp.size()
        rank = groups.pp.rank() * groups.tp.size() + groups.tp.rank()
        total = sum(len(text.anchors) for text in texts)
        size = min(max(total // _STEPS, _MIN_BATCH_TOKENS), BATCH_TOKENS * ranks)
        generator, batches = np.random.default_rng(int(self._optimizer.state["step"])), []
        for text in texts:
            steps = cdiv(len(text.anchors), size)
            parts = np.array_split(text.anchors, max(steps, 1) * ranks)[rank::ranks]
            batches.append([parts[step] for step in generator.permutation(steps)])
        return batches

    def _backwards(
        self, texts: list[Text], batches: list[list[Integers]], head: Tensor, totals: Tensor
    ) -> Iterator[None]:
        """Yield after each batch's backward. `totals` sums tokens, total variation and failures."""
        model, config, policy = self.model, self._config, self.model.policy
        layers = (*model.shape.taps, policy.architecture.layers)
        depth = min(config.draft_tokens, MAX_DEPTH)
        for recording, text, own in zip(self._recordings, texts, batches, strict=True):
            if not own:
                continue
            *taps, hidden = gather_taps(policy, recording.states, layers, len(text.tokens))
            targets = Targets(hidden, head, config.temperature)
            for anchors in own:
                try:
                    if len(anchors):
                        totals[1] += backward(model, text, taps, targets, anchors, depth)
                        totals[0] += len(anchors)
                except torch.OutOfMemoryError:
                    totals[2] += 1
                yield

    def _step(self, gradient: Tensor, remaining: float, totals: Tensor) -> None:
        """Apply the ranks' summed gradient, and zero it. `totals[2]` counts OOM errors."""
        if world.size() > 1:
            dist.all_reduce(gradient)
        try:
            self._optimizer.step(gradient, remaining)
        except torch.OutOfMemoryError:
            totals[2] += 1
        gradient.zero_()

    def _restore(self, saved: dict[str, Tensor]) -> None:
        for name, tensor in self._optimizer.state.items():
            tensor.copy_(saved[name])
        self._token_counts = saved["token_counts"].numpy().copy()
        self.model.has_own_head = bool(saved["has_own_head"])

    def _reset_if_not_finite(self) -> None:
        model = self.model
        if world.maximum(not (model.flat.isfinite().all() and model.head.isfinite().all()))[0]:
            warn("The drafter's weights are not finite, so it starts again. No result changes.")
            model.initialize()
            self._optimizer = DrafterOptimizer(model)
