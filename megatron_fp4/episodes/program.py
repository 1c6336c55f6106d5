"""The workers' program for episodes: one call plays one episode from start to end."""

import asyncio
import gc
import inspect
import sys
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from megatron_fp4.config.sampling import RolloutConfig
from megatron_fp4.episodes.chat import Chat
from megatron_fp4.episodes.environment import EnvironmentPool
from megatron_fp4.episodes.messages import EpisodeResult, Message
from megatron_fp4.episodes.tools import Tool, Toolbox, UserThread, tool_schemas
from megatron_fp4.errors import UserError
from megatron_fp4.rewards import Grade
from megatron_fp4.rewards.snapshot import take_snapshot
from megatron_fp4.workers.importing import is_async, load_callable, load_callables
from megatron_fp4.workers.protocol import CallContext, LoadedProgram

# The signature of `rollout.episode`: `async def play(chat, row)`.
EpisodeFunction = Callable[[Chat, dict[str, Any]], Awaitable[Any]]
# The payload of one call: the data's row, the prompt's messages and the episode's seed.
EpisodeInput = tuple[dict[str, Any], list[Message], int]


async def use_tools(chat: Chat, row: dict[str, Any]) -> None:
    """The default episode: run the model's tool calls, in order, until a reply has none."""
    while (reply := await chat.reply()).tool_calls and reply.finish_reason == "stop":
        for call in reply.tool_calls:
            await chat.call(call)


@dataclass(frozen=True)
class EpisodeProgram:
    """Loads `rollout.episode`, `rollout.tools` and `rollout.environment`, and plays episodes.

    max_tool_chars: a tool's output is cut to this length at once. The trainer, which has the
        tokenizer, reads no further than that when it cuts the output to its limit in tokens.
    snapshots_environment: whether results carry the environment, for a user's reward function.
    describes_tools: whether loading reports the tools' JSON schemas, as the pool's `info`.
    """

    config: RolloutConfig
    max_tool_chars: int = sys.maxsize
    snapshots_environment: bool = False
    describes_tools: bool = False
    subject = "the episode"

    @property
    def spec(self) -> str:
        return self.config.episode or self.config.environment or ", ".join(self.config.tools)

    def load(self) -> LoadedProgram:
        play = self._load_episode_function()
        tools = [t for spec in self.config.tools for t in load_callables(spec, "rollout.tools")]
        if not (spec := self.config.environment):
            schemas = tool_schemas(tools) if self.describes_tools else ()
            _freeze_imports()
            return LoadedProgram(partial(self._play, play, tools), is_async=True, info=schemas)
        pool = EnvironmentPool(load_callable(spec, "rollout.environment"), spec)
        schemas = ()
        if self.describes_tools:
            schemas = asyncio.get_event_loop().run_until_complete(pool.describe(tools))
        handler = partial(self._play_in_environment, pool, tools)
        return LoadedProgram(handler, is_async=True, info=schemas, cleanup=pool.close)

    async def _play(
        self, play: EpisodeFunction, tools: list[Tool], payload: EpisodeInput, context: CallContext
    ) -> EpisodeResult:
        row, messages, seed = payload
        with closing(UserThread()) as thread:
            toolbox = Toolbox(tools, thread, self.config.tool_timeout_s, context)
            chat = Chat(context, toolbox, messages, seed, self.max_tool_chars)
            reward = await chat.run(play(chat, row))
        return chat.result(self._grade(reward), None)

    async def _play_in_environment(
        self, pool: EnvironmentPool, tools: list[Tool], payload: EpisodeInput, context: CallContext
    ) -> EpisodeResult:
        row, messages, seed = payload
        async with pool.lend(row) as environment:
            thread, reward, snapshot = environment.thread, None, None
            tools = [*tools, *environment.tools]
            toolbox = Toolbox(tools, thread, self.config.tool_timeout_s, context)
            chat = Chat(context, toolbox, messages, seed, self.max_tool_chars)
            chat.observe(environment.observation)
            await use_tools(chat, row)
            if hasattr(environment.instance, "get_reward"):
                reward = await thread.call(environment.instance.get_reward)
            if self.snapshots_environment:
                snapshot = await thread.call(take_snapshot, environment=environment.instance)
            environment.is_reusable = not toolbox.has_timed_out
            return chat.result(self._grade(reward), snapshot)

    def _grade(self, reward: Any) -> Grade | None:
        return None if reward is None else Grade.from_result(reward, self.subject)

    def _load_episode_function(self) -> EpisodeFunction:
        if not (spec := self.config.episode):
            return use_tools
        play = load_callable(spec, "rollout.episode")
        with suppress(TypeError):
            inspect.signature(play).bind("chat", "row")
            if is_async(play):
                return play
        raise UserError(f"{spec} is not an episode. Define it as `async def play(chat, row)`.")


def _freeze_imports() -> None:
    """Keep the garbage collector from scanning the imported modules again and again.

    HTTP clients allocate enough to start full collections often, and with an agent's SDK imported,
    each one would hold up all of the worker's episodes for a tenth of a second.
    """
    gc.collect()
    gc.freeze()
