"""Run a rollout's episodes in worker processes, while the sampler serves their turns."""

import threading
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from queue import Empty, Queue
from typing import Any

from megatron_fp4.chat.turns import MAX_CHARS_PER_TOKEN
from megatron_fp4.config.data import DataConfig
from megatron_fp4.config.sampling import SamplingConfig
from megatron_fp4.config.schema import Config
from megatron_fp4.data import EpisodeDataConfig, Prompt
from megatron_fp4.episodes.episode import Episode
from megatron_fp4.episodes.messages import EPISODE_ENDED, TurnRequest
from megatron_fp4.episodes.program import EpisodeProgram
from megatron_fp4.episodes.transcript import Limits
from megatron_fp4.episodes.turn_format import TurnFormat
from megatron_fp4.errors import UserError
from megatron_fp4.rewards import Response
from megatron_fp4.rollouts.episodes import EpisodeEvent
from megatron_fp4.rollouts.record import Request, Rollout
from megatron_fp4.terminal import warn
from megatron_fp4.weights.source import ModelSource
from megatron_fp4.workers.pool import Pool
from megatron_fp4.workers.protocol import Failure, PoolLimits

# Once `poll` has one event, it waits this long for each further one, so that the sampler can
# prefill turn requests that arrive close together in one batch.
_COALESCE_S = 0.002


class EpisodeRunner:
    """Holds what all episodes of a run share: the workers, and the format of their turns.

    `data` is the result of `prompt_settings`. The constructor raises `UserError` if the chat
    template cannot take further messages after a reply, or writes calls that cannot be parsed.
    """

    def __init__(self, pool: Pool, data: DataConfig, config: Config, model: ModelSource) -> None:
        self.pool = pool
        self.config = config
        self.model = model
        self._ignored_settings: set[str] = set()
        arguments = data.chat_template_args
        self.format = TurnFormat(model.tokenizer, model.eos_ids, arguments)
        if arguments.get("tools"):
            self.format.parser.check_format()
        has_tools = (config.rollout.tools or config.rollout.environment) and arguments.get("tools")
        try:
            if has_tools:
                self.format.check_tools()
            if config.rollout.episode:
                self.format.template.check_appendable({"role": "user"}, arguments)
        except UserError as error:
            raise UserError(f"Episodes cannot be played with this tokenizer: {error}") from error

    def play(
        self, prompts: Sequence[Prompt], requests: Sequence[Request], settings: SamplingConfig
    ) -> "EpisodeBatch":
        """Return the `episodes` for `Sampler.generate`: one for each prompt and its request."""
        if any(prompt.template_args.get("tools") for prompt in prompts):  # A row may have its own.
            self.format.parser.check_format()
        return EpisodeBatch(self, prompts, requests, settings)

    def warn_of_ignored(self, asked: dict[str, Any], settings: SamplingConfig) -> None:
        """Warn, once for each name, of the settings that a call of the endpoint `asked` in vain."""
        for name in sorted(asked.keys() - self._ignored_settings):
            is_ours = name in ("temperature", "top_p", "top_k")
            if is_ours and asked[name] == getattr(settings, name):
                continue
            self._ignored_settings.add(name)
            warn(
                f"An episode asked the endpoint for {name}={asked[name]}, which is ignored. "
                + (
                    f"Turns are sampled with rollout.{name}, or eval.{name} in an evaluation."
                    if is_ours
                    else "Only the config's rollout and eval sections set how turns are sampled."
                )
            )


@dataclass
class EpisodeBatch:
    """The episodes of one rollout. It implements `rollouts.episodes.Episodes` for the sampler."""

    runner: EpisodeRunner
    prompts: Sequence[Prompt]
    requests: Sequence[Request]
    settings: SamplingConfig

    def __post_init__(self) -> None:
        self._positions = self.runner.model.architecture.max_positions
        self.max_prompt_tokens = min(self.runner.config.data.max_prompt_tokens, self._positions - 1)
        self._episodes: dict[int, Episode] = {}
        # Python 3.12's `SimpleQueue.get` waits for ever if its timeout passes just as it starts.
        self._inbox: Queue[tuple[int, Any, Any, float]] = Queue()
        self._events: list[EpisodeEvent] = []
        self._pool_error: BaseException | None = None
        self._aborted: set[int] = set()
        self._abort_lock = threading.Lock()

    def start(self, index: int) -> None:
        runner, prompt, seed = self.runner, self.prompts[index], self.requests[index].seed
        limits = Limits(
            turns=runner.config.rollout.max_turns,
            prompt_tokens=self.max_prompt_tokens,
            response_tokens=self.settings.max_new_tokens,
            tool_tokens=runner.config.rollout.max_tool_tokens,
            positions=self._positions,
        )
        self._episodes[index] = Episode(prompt, runner.format, limits)
        enqueue = partial(self._enqueue, index)
        call = runner.pool.submit((prompt.row, prompt.messages or [], seed), on_question=enqueue)
        call.add_done_callback(enqueue)

    def deliver(self, index: int, turn: Rollout, slot: int) -> None:
        self._events += [(index, event) for event in self._episodes[index].add_turn(turn, slot)]

    def abort(self, indices: Collection[int]) -> None:
        """Tell these episodes that they have no turns left, now and whenever they ask again.

        Their code so runs to its end, and releases its environment. Nothing waits for that.
        """
        with self._abort_lock:
            self._aborted.update(indices)
        events = self.poll(0.0)  # This takes in what they asked before they were marked.
        self._events = [event for event in events if event[0] not in indices]
        for index in indices:
            self._episodes.pop(index).abort()

    def poll(self, timeout: float) -> list[EpisodeEvent]:
        deadline = time.monotonic() + timeout
        with suppress(Empty):
            while True:
                left = max(deadline - time.monotonic(), 0.0)
                timeout = min(left, _COALESCE_S) if self._events else left
                index, message, send_answer, at = self._inbox.get(timeout=timeout)
                message = self._result_of(message) if isinstance(message, Future) else message
                if isinstance(message, TurnRequest) and message.api:
                    self.runner.warn_of_ignored(message.api.sampling, self.settings)
                for event in self._episodes[index].receive(message, send_answer, at):
                    self._events.append((index, event))
        events, self._events = self._events, []
        return events

    def response(self, index: int) -> Response:
        """Return the response of an episode that has finished on this rank."""
        response = self._episodes[index].response
        assert response is not None
        return response

    def raise_pool_error(self) -> None:
        """Raise the error that shut down the worker pool, if there was one.

        It is held back until the rollout is over, because a rank that raised inside the sampler
        would leave the other ranks waiting in a collective.
        """
        if self._pool_error is not None:
            raise self._pool_error

    def _enqueue(self, index: int, message: Any, send_answer: Any = None) -> None:
        """Hand a message from the pool's thread to the main thread, which owns the tokenizer."""
        with self._abort_lock:
            if index not in self._aborted:
                self._inbox.put((index, message, send_answer, time.monotonic()))
            elif send_answer is not None:
                send_answer(EPISODE_ENDED)

    def _result_of(self, call: Future[Any]) -> Any:
        if (error := call.exception()) is None:
            return call.result()
        self._pool_error = error
        return Failure(str(error))


@contextmanager
def open_episodes(
    config: Config, model: ModelSource
) -> Iterator[tuple[EpisodeRunner | None, DataConfig]]:
    """Start the episodes' workers. Yield their runner, or None, and the `prompt_settings`."""
    data = prompt_settings(config)
    if not config.rollout.has_episodes:
        yield None, data
        return
    program = EpisodeProgram(
        config.rollout,
        max_tool_chars=config.rollout.max_tool_tokens * MAX_CHARS_PER_TOKEN,
        snapshots_environment=not config.reward.is_builtin,
    )
    with closing(Pool(episode_limits(config), program)) as pool:
        yield EpisodeRunner(pool, data, config, model), data


def episode_limits(config: Config) -> PoolLimits:
    workers, concurrency = config.reward.workers, config.reward.concurrency
    timeout_s = config.rollout.episode_timeout_s
    return PoolLimits(workers, concurrency, timeout_s, "rollout.episode_timeout_s")


def prompt_settings(config: Config) -> DataConfig:
    """Return `config.data`, with the tools' schemas added to the chat template's arguments."""
    if not config.rollout.has_episodes:
        return config.data
    schemas = _load_tool_schemas(config)
    arguments = config.data.chat_template_args | ({"tools": schemas} if schemas else {})
    changes = {"chat_template_args": arguments, "needs_prompts": not config.rollout.environment}
    return EpisodeDataConfig.model_validate(dict(config.data) | changes)


def _load_tool_schemas(config: Config) -> list[dict[str, Any]]:
    """Build the schemas in one short-lived worker.

    transformers builds them and imports torch, which would slow the start of every other worker.
    """
    if not (config.rollout.tools or config.rollout.environment):
        return []
    one_worker = replace(episode_limits(config), workers=1)
    with closing(Pool(one_worker, EpisodeProgram(config.rollout, describes_tools=True))) as pool:
        return list(pool.info)
