"""Turn requests into rollouts, on all ranks at once."""

import time
from collections import abc
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch

from megatron_fp4.chat import Tokenizer
from megatron_fp4.config.sampling import RolloutConfig, SamplingConfig
from megatron_fp4.errors import UserError
from megatron_fp4.model.drafter import DraftModel
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world
from megatron_fp4.rollouts.episodes import Episodes
from megatron_fp4.rollouts.merge import merge_rollouts
from megatron_fp4.rollouts.record import Request, Rollout
from megatron_fp4.rollouts.selection import Selection
from megatron_fp4.sampler.admission import Admission
from megatron_fp4.sampler.capacity import Capacity, fit_limits
from megatron_fp4.sampler.counts import SamplerCounts
from megatron_fp4.sampler.decode_plan import DecodePlanner
from megatron_fp4.sampler.drafters import Drafter
from megatron_fp4.sampler.drafters.budget import DraftBudget
from megatron_fp4.sampler.drafters.ngram import NgramDrafter
from megatron_fp4.sampler.driver import Driver
from megatron_fp4.sampler.episode_relay import EpisodeRelay
from megatron_fp4.sampler.expert_placement import ExpertPlacement
from megatron_fp4.sampler.model_runner import ModelRunner
from megatron_fp4.sampler.scheduler import Scheduler
from megatron_fp4.sampler.sequence import Sequence
from megatron_fp4.sampler.stop_strings import StopStrings
from megatron_fp4.sampler.work_queue import WorkQueue
from megatron_fp4.terminal import say


class Sampler:
    """Samples from `policy`, the same model object that the learner trains.

    `generate` runs a whole rollout. It is built from `running`, `submit` and `step`.

    The KV cache and the gathered experts exist only while `running`, so neither outlives the
    weights that made it. `longest` is the longest sequence to expect. A longer one rebuilds the
    scheduler and the model runner, and so the CUDA graphs. By default, n-grams make the drafts.
    Another `drafter` replaces them, and a `draft_model` drafts beside them. Only stop strings need
    the `tokenizer`.

    in_lockstep: whether the ranks exchange tokens in every layer, and so must all step together.
    """

    scheduler: Scheduler
    runner: ModelRunner
    budget: DraftBudget

    def __init__(
        self,
        policy: Policy,
        config: RolloutConfig,
        eos_ids: tuple[int, ...],
        longest: int = 0,
        drafter: Drafter | None = None,
        tokenizer: Tokenizer | None = None,
        draft_model: DraftModel | None = None,
    ) -> None:
        self.policy = policy
        self.config = config
        self.stop_ids = () if config.ignore_eos else eos_ids
        self.drafter = drafter
        self.draft_model = draft_model if config.draft_tokens and policy.precision.aligned else None
        self.experts = ExpertPlacement(policy, config.ep or policy.rollout_ep)
        ep = self.experts.dispatcher.transport.size
        if (learner_ep := policy.dispatcher.transport.size) > 1:
            say(f"Sampling at rollout.ep={ep}, and learning at parallel.ep={learner_ep}")
        self.admission = Admission(config.prefix_cache and policy.architecture.shares_prefixes)
        self.counts = SamplerCounts()
        self._token_bytes = cache(tokenizer.token_bytes) if tokenizer else None
        self.in_lockstep = ep > 1
        self._capacity = Capacity(0, longest)

    def step(self) -> dict[int, Rollout]:
        """Run one prefill or multi-step decode, and return the finished rollouts by their keys."""
        batch = self.scheduler.schedule()
        output = self.runner.run(batch)
        finished = self.scheduler.collect(batch, output)
        return {sequence.key: sequence.to_rollout() for sequence in finished}

    def submit(self, key: int, request: Request) -> None:
        """Queue `request` under `key`, between any two steps, on all ranks of one replica."""
        stop_strings = None
        if strings := [*self.config.stop, *request.stop]:
            assert self._token_bytes is not None, "Stop strings need the sampler's tokenizer."
            stop_strings = StopStrings(strings, self._token_bytes)
        max_new_tokens = self._max_new_tokens(request, self._settings)
        self.scheduler.add(Sequence(key, request, max_new_tokens, stop_strings))

    def abort(self, keys: Collection[int]) -> None:
        """Drop these requests, between any two steps, on all ranks of one replica.

        Their pages are freed, and no other request's tokens change. Finished keys are ignored.
        """
        self.scheduler.abort(keys)

    def is_busy(self) -> bool:
        """Return whether this rank must step, for its own requests or to serve its experts."""
        return self.any_in_lockstep(bool(self.scheduler.admitted))

    @contextmanager
    def running(
        self, needed: Capacity, settings: SamplingConfig, multi_turn: bool = False
    ) -> Iterator[None]:
        """Hold the experts and a KV cache, so that requests can be submitted. All ranks enter.

        With `multi_turn`, a finished request's pages stay cached for as long as there is room.
        """
        start = time.perf_counter()
        self._settings, self.counts = settings, SamplerCounts()
        # A long-lived tensor that was cut from one of the update's freed blocks would pin it all.
        torch.cuda.empty_cache()
        with ExitStack() as stack:
            stack.callback(torch.cuda.empty_cache)
            stack.enter_context(self.experts.serving())
            self._grow_to(needed)
            stack.enter_context(self.scheduler.running(self.counts, multi_turn))
            stack.enter_context(self.runner.running(settings, self.counts))
            entered = time.perf_counter()
            yield
            leaving = time.perf_counter()
        self.counts.switch_seconds = entered - start + time.perf_counter() - leaving

    def generate(
        self,
        requests: abc.Sequence[Request],
        settings: SamplingConfig | None = None,
        on_progress: Callable[[float], None] | None = None,
        on_finish: Callable[[int, Rollout], None] | None = None,
        episodes: Episodes | None = None,
        selection: Selection | None = None,
    ) -> list[Rollout]:
        """Return one rollout for each request, in order. Every rank passes and gets the whole list.

        `on_progress` is called after each step, with the share that this replica has finished.
        `on_finish` is called as a rollout ends, with its request's index, on one rank of the job.
        `episodes` request the turns, on that same rank. Each turn keeps to the token limit and the
        stop strings of its episode's request. By default each request is one turn.
        With a `selection`, the result has only the rollouts that it turns out to need.
        """
        if not requests:
            return []
        settings = settings or self.config
        lengths = [len(r.input_ids) + self._max_new_tokens(r, settings) for r in requests]
        episode_length = episodes.max_prompt_tokens + settings.max_new_tokens if episodes else 0
        episode_length = min(episode_length, self.policy.architecture.max_positions)
        if selection is None:
            queue = WorkQueue.balanced(requests, lengths)
        else:
            queue = WorkQueue.dealt_in_turn(selection.lanes)
        relay = EpisodeRelay(requests, episodes)
        driver = Driver(self, requests, queue, relay, selection, on_progress, on_finish)
        capacity = Capacity(queue.largest_share, max(lengths), episode_length)
        with self.running(capacity, settings, multi_turn=episodes is not None):
            cache_tokens = self.scheduler.limits.cache_tokens
            if episodes is not None and cache_tokens < episode_length:
                episodes.max_prompt_tokens = cache_tokens - settings.max_new_tokens
            needed, finished = driver.run()
        self.counts.stolen_requests = queue.stolen
        finished = finished if world.is_replica_leader() else {}
        own = {place: finished[index] for place, index in enumerate(needed) if index in finished}
        return merge_rollouts([requests[index] for index in needed], own)

    def any_in_lockstep(self, own: bool) -> bool:
        """Return whether `own` is true on this rank or, in lockstep, on any rank."""
        return bool(world.maximum(own)[0]) if self.in_lockstep else own

    def _max_new_tokens(self, request: Request, settings: SamplingConfig) -> int:
        positions, prompt_tokens = self.policy.architecture.max_positions, len(request.prompt_ids)
        if not 0 < prompt_tokens < positions:
            raise UserError(
                f"A prompt has {prompt_tokens} tokens. "
                f"Give it at least 1, and fewer than the model's {positions} positions."
            )
        room = min(settings.max_new_tokens, positions - prompt_tokens) - len(request.earlier_ids)
        return min(request.max_new_tokens or room, room)

    def _grow_to(self, needed: Capacity) -> None:
        """Build the scheduler and the model runner, unless those of an earlier rollout suffice."""
        policy, config = self.policy, self.config
        needed = needed._replace(requests=min(max(needed.requests, 1), config.max_requests))
        capacity = Capacity(*map(max, needed, self._capacity))
        if not world.maximum(capacity != self._capacity)[0]:
            return
        learned = self.draft_model.shape if self.draft_model else None
        limits = fit_limits(policy, config, capacity, learned)
        # The attention of `naive-nvfp4` waits for the host, which no graph can do.
        fixed_shapes = config.cuda_graphs and policy.precision.aligned
        tp = policy.config.tensor_model_parallel_size
        self.budget = DraftBudget(policy.architecture, policy.precision, limits.drafts, learned, tp)
        only_ngrams = self.drafter is None and learned is None
        planner = DecodePlanner(self.budget, limits.sequences, tp, fixed_shapes, only_ngrams)
        self.scheduler = Scheduler(
            policy, limits, self.admission, planner, self.stop_ids, self.in_lockstep
        )
        drafter = None
        if limits.drafts:
            drafter = self.drafter or NgramDrafter(limits.sequences * capacity.tokens)
        self.runner = ModelRunner(
            policy, limits, self.experts, drafter, self.draft_model, self.stop_ids, fixed_shapes
        )
        self._capacity = capacity
