"""Play a rollout's episodes in the workers, while the sampler serves their turns."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from megatron_fp4.config.data import DataConfig
from megatron_fp4.config.sampling import SamplingConfig
from megatron_fp4.config.schema import Config
from megatron_fp4.data import Prompt, Tokenizer
from megatron_fp4.data.layout import AgentData
from megatron_fp4.data.tool_calls import ToolCallParser
from megatron_fp4.data.turns import TurnTemplate
from megatron_fp4.errors import UserError
from megatron_fp4.rewards.episodes.chat import tool_fields
from megatron_fp4.rewards.episodes.episode import Episode, Outcome
from megatron_fp4.rewards.episodes.messages import Reply
from megatron_fp4.rewards.episodes.program import EpisodeProgram
from megatron_fp4.rewards.episodes.transcript import Limits, Transcript
from megatron_fp4.rewards.grade import Grade
from megatron_fp4.rewards.pool import Pool
from megatron_fp4.rollouts.episodes import Move
from megatron_fp4.rollouts.record import Request, Rollout
from megatron_fp4.terminal import warn
from megatron_fp4.weights.source import ModelSource

# An idle sampler waits this long for the next of a flurry of moves, to prefill them together.
_FLURRY_S = 0.002


class Agent:
    """A run's episodes, on prompts that were read under `data`."""

    def __init__(self, pool: Pool, data: DataConfig, config: Config, model: ModelSource) -> None:
        self._pool = pool
        self._config = config
        self._tokenizer: Tokenizer = model.tokenizer
        self._positions = model.architecture.max_positions
        self._template = TurnTemplate(model.tokenizer, model.eos_ids)
        self._parser = ToolCallParser(model.tokenizer.template_source)
        arguments = data.chat_template_args
        schemas = (config.rollout.tools or config.rollout.environment) and arguments.get("tools")
        try:
            if schemas:
                self._template.check(tool_fields("f", 1), arguments)
            if config.rollout.episode:
                self._template.check({"role": "user"}, arguments)
        except UserError as error:
            raise UserError(f"Episodes cannot be played with this tokenizer: {error}") from error
        if schemas and not model.tokenizer.template_reads("tools"):
            warn(
                "The chat template does not show the model its tools. Describe them in "
                'data.system_prompt, to be called as <tool_call>{"name": ..., "arguments": {...}}'
                "</tool_call>."
            )

    def play(
        self, prompts: Sequence[Prompt], requests: Sequence[Request], settings: SamplingConfig
    ) -> "Round":
        """An episode for each request, which starts from the prompt in the same place."""

        def begin(index: int, longest_prompt: int) -> tuple[Episode, dict[str, Any]]:
            limits = Limits(
                turns=self._config.rollout.max_turns,
                prompt_tokens=longest_prompt,
                response_tokens=settings.max_new_tokens,
                tool_tokens=self._config.rollout.max_tool_tokens,
                positions=self._positions,
            )
            prompt, seed = prompts[index], requests[index].seed
            episode = Episode(Transcript(prompt, seed, self._template, limits), self._read)
            return episode, {"row": prompt.row, "messages": prompt.messages or [], "seed": seed}

        return Round(
            self._pool, begin, min(self._config.data.max_prompt_tokens, self._positions - 1)
        )

    def _read(self, prompt: Prompt, turn: Rollout) -> Reply:
        text = self._tokenizer.decode(turn.response_ids.tolist())
        calls = self._parser.parse(text, prompt.template_args.get("tools") or ())
        return Reply(text, calls, turn.finish_reason)


class Round:
    """The episodes of one rollout, as the sampler takes them. `begin` makes one, and its job."""

    def __init__(
        self,
        pool: Pool,
        begin: Callable[[int, int], tuple[Episode, dict[str, Any]]],
        longest_prompt: int,
    ) -> None:
        self.longest_prompt = longest_prompt
        self._pool = pool
        self._begin = begin
        self._episodes: dict[int, Episode] = {}
        self._heard: SimpleQueue[tuple[int, Any, Any, float]] = SimpleQueue()
        self._moves: list[Move] = []
        self._pool_failure: BaseException | None = None

    def start(self, index: int) -> None:
        self._episodes[index], job = self._begin(index, self.longest_prompt)
        listen = partial(self._listen, index)
        self._pool.submit([job], listen).add_done_callback(listen)

    def answer(self, index: int, turn: Rollout) -> None:
        self._episodes[index].add(turn)
        self._advance(index)

    def moves(self, patience: float) -> list[Move]:
        deadline = time.monotonic() + patience
        with suppress(Empty):
            while True:
                left = max(deadline - time.monotonic(), 0.0)
                timeout = min(left, _FLURRY_S) if self._moves else left
                index, message, respond, at = self._heard.get(timeout=timeout)
                message = self._grades(message) if isinstance(message, Future) else message
                self._episodes[index].hear(message, respond, at)
                self._advance(index)
        moves, self._moves = self._moves, []
        return moves

    def outcome(self, index: int) -> Outcome:
        """That of an episode that has ended on this rank."""
        outcome = self._episodes[index].outcome
        assert outcome is not None
        return outcome

    def check_workers(self) -> None:
        """Raise what ended the pool, if anything did. The sampler's ranks could not fail alone."""
        if self._pool_failure is not None:
            raise self._pool_failure

    def _listen(self, index: int, message: Any, respond: Any = None) -> None:
        """Called on the pool's thread, which must not use the tokenizer."""
        self._heard.put((index, message, respond, time.monotonic()))

    def _grades(self, job: Future[list[Grade]]) -> list[Grade]:
        if (failure := job.exception()) is None:
            return job.result()
        self._pool_failure = failure
        return [Grade.failed(str(failure))]

    def _advance(self, index: int) -> None:
        if (move := self._episodes[index].move()) is not None:
            self._moves.append((index, move))


@contextmanager
def open_agent(config: Config, model: ModelSource) -> Iterator[tuple[Agent | None, DataConfig]]:
    """The agent, if the config has episodes, and the settings under which to read its prompts."""
    data = prompt_settings(config)
    if not config.rollout.has_episodes:
        yield None, data
        return
    program = EpisodeProgram(config.rollout, keeps_environment=not config.reward.is_builtin)
    with closing(Pool(config.reward, program)) as pool:
        yield Agent(pool, data, config, model), data


def prompt_settings(config: Config) -> DataConfig:
    """`config.data` as an agent reads it, with the tools' schemas for the chat template."""
    if not config.rollout.has_episodes:
        return config.data
    schemas = _tool_schemas(config)
    arguments = config.data.chat_template_args | ({"tools": schemas} if schemas else {})
    changes = {"chat_template_args": arguments, "needs_prompts": not config.rollout.environment}
    return AgentData.model_validate(dict(config.data) | changes)


def _tool_schemas(config: Config) -> list[dict[str, Any]]:
    """Made in a worker of their own: that imports torch, which would slow every worker's start."""
    if not (config.rollout.tools or config.rollout.environment):
        return []
    alone = config.reward.model_copy(update={"workers": 1})
    with closing(Pool(alone, EpisodeProgram(config.rollout, describes_tools=True))) as pool:
        return list(pool.function.tool_schemas)
