"""Run the sampler and the learner on the same tokens, and find where they first differ."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product

import numpy as np

from megatron_fp4.chat import Tokenizer
from megatron_fp4.config.schema import Config
from megatron_fp4.data import PromptSet, PromptStream
from megatron_fp4.diagnostics.align.divergence import (
    LayerDivergence,
    Location,
    compare_layers,
    first_difference,
)
from megatron_fp4.diagnostics.align.gap_statistics import Gap, measure_gap
from megatron_fp4.diagnostics.align.prefixes import Prefixes
from megatron_fp4.diagnostics.align.switches import Switch, switched
from megatron_fp4.diagnostics.align.taps import tapped
from megatron_fp4.episodes.runner import EpisodeBatch, open_episodes
from megatron_fp4.errors import UserError
from megatron_fp4.learner.forward import score
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world
from megatron_fp4.rollouts.gap import logprob_gaps
from megatron_fp4.rollouts.record import Floats, Request, Rollout
from megatron_fp4.sampler import Sampler
from megatron_fp4.seeds import derive_seed
from megatron_fp4.terminal import progress
from megatron_fp4.weights.source import ModelSource

# The whole batch runs again, but the taps record only the worst responses, up to this many tokens.
MAX_TAPPED_TOKENS = 4096


@dataclass(frozen=True)
class Comparison:
    """Rollouts with the sampler's log-probs, and the learner's log-probs of the same tokens."""

    rollouts: list[Rollout]
    learner_logprobs: list[Floats]
    gap: Gap

    @property
    def equal(self) -> bool:
        return self.gap.differing == 0

    def worst_first(self) -> list[int]:
        """Return the rollouts' indices, ordered by their largest absolute gap. NaN comes first."""
        pairs = zip(self.rollouts, self.learner_logprobs, strict=True)
        worst = [np.abs(logprob_gaps([rollout], [row])).max() for rollout, row in pairs]
        return np.argsort(-np.nan_to_num(worst, nan=np.inf), kind="stable").tolist()


@dataclass(frozen=True)
class Trace:
    """The result of a run with taps, which recorded `tokens` distinct tokens."""

    tokens: int
    first_difference: Location | None
    layers: list[LayerDivergence]


@dataclass(frozen=True)
class Aligner:
    """Samples, scores and traces a batch. Every rank calls each method and gets the same result.

    switch: a change to apply to the sampler alone.
    play: starts the episodes that belong to the requests, or is None for single-turn requests.
    tokenizer: lets the sampler match stop strings.
    """

    policy: Policy
    config: Config
    eos_ids: tuple[int, ...]
    switch: Switch | None = None
    play: Callable[[], EpisodeBatch] | None = None
    tokenizer: Tokenizer | None = None

    def sample(self, requests: Sequence[Request]) -> list[Rollout]:
        sampler = Sampler(self.policy, self.config.rollout, self.eos_ids, tokenizer=self.tokenizer)
        with switched(self.policy, self.switch), progress("sampling", len(requests)) as show:
            return self._generate(sampler, requests, show)

    def compare(self, rollouts: list[Rollout]) -> Comparison:
        """Score `rollouts` with the learner, and measure the gap to their sampled log-probs."""
        settings = self.config.rollout.temperature, self.config.learner.micro_batch_tokens
        logprobs = score(self.policy, rollouts, *settings).logprobs
        gap = measure_gap(rollouts, logprobs, self.config.algorithm)
        return Comparison(rollouts, logprobs, gap)

    def trace(self, requests: Sequence[Request], untapped: Comparison) -> Trace:
        """Run both sides again with taps, and locate their first difference.

        Sampling noise depends only on seed and position, so this samples the tokens of `untapped`
        again.
        """
        selected = _rollouts_to_tap(untapped)
        prefixes = Prefixes(rollout.input_ids.tolist() for rollout in selected)
        without_graphs = self.config.rollout.model_copy(update={"cuda_graphs": False})
        sampler = Sampler(self.policy, without_graphs, self.eos_ids, tokenizer=self.tokenizer)
        with switched(self.policy, self.switch), tapped(self.policy, prefixes) as sampler_records:
            rollouts = self._generate(sampler, requests)
        with tapped(self.policy, prefixes) as learner_records:
            retraced = self.compare(rollouts)
        layers = compare_layers(sampler_records, learner_records, self.policy.architecture.layers)
        location = first_difference(layers)
        if location is None and not retraced.equal:
            location = Location(None, "head")
        return Trace(len(prefixes), location, layers)

    def trace_prompts(self, given: Sequence[Rollout]) -> Trace:
        """Trace our sampler on the prompts of another engine's rollouts, at their length."""
        longest = max(len(rollout.response_ids) for rollout in given)
        settings = self.config.rollout.model_copy(update={"max_new_tokens": longest})
        aligner = replace(self, config=self.config.model_copy(update={"rollout": settings}))
        seed = self.config.run.seed
        requests = [
            Request(r.prompt_ids.tolist(), derive_seed(seed, 0, i, 0)) for i, r in enumerate(given)
        ]
        return aligner.trace(requests, aligner.compare(aligner.sample(requests)))

    def _generate(
        self,
        sampler: Sampler,
        requests: Sequence[Request],
        show: Callable[[float], None] | None = None,
    ) -> list[Rollout]:
        episodes = self.play() if self.play else None
        others: dict[int, list[Rollout]] = {}

        def keep_other_sequences(index: int, _main: Rollout) -> None:
            others[index] = episodes.response(index).rollouts[1:] if episodes else []

        rollouts = sampler.generate(requests, None, show, keep_other_sequences, episodes)
        rollouts += chain.from_iterable(world.merge(others))
        if not (sampled := [rollout for rollout in rollouts if rollout.sampled_tokens]):
            raise UserError("No episode sampled a reply. Run `generate` to see their errors.")
        return sampled


@contextmanager
def first_step(
    config: Config, source: ModelSource
) -> Iterator[tuple[list[Request], Callable[[], EpisodeBatch] | None]]:
    """Yield the requests of the first training step, and the `Aligner.play` for their episodes."""
    with open_episodes(config, source) as (agent, data):
        vocab_size, seed = source.architecture.vocab_size, config.run.seed
        rows = PromptSet(
            data.train, data, source.tokenizer, need_answers=False, vocab_size=vocab_size
        )
        batch = PromptStream(rows, data, seed).take(config.rollout.prompts_per_step)
        pairs = list(product(range(len(batch)), range(config.rollout.group_size)))
        prompts = [batch[row] for row, _ in pairs]
        requests = [Request(batch[row].ids, derive_seed(seed, 1, 0, row, n)) for row, n in pairs]
        yield requests, partial(agent.play, prompts, requests, config.rollout) if agent else None


def _rollouts_to_tap(comparison: Comparison) -> list[Rollout]:
    """Return the rollouts with the largest gaps: at least one, and more up to MAX_TAPPED_TOKENS."""
    selected: list[Rollout] = []
    tokens = 0
    for index in comparison.worst_first():
        tokens += comparison.rollouts[index].input_length
        if selected and tokens > MAX_TAPPED_TOKENS:
            break
        selected.append(comparison.rollouts[index])
    return selected
