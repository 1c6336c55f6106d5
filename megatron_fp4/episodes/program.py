"""What a worker runs for each response, when the config names an episode, tools or environment."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from megatron_fp4.config.sampling import RolloutConfig
from megatron_fp4.errors import UserError
from megatron_fp4.rewards.episodes.chat import Chat, OutOfTurnsError
from megatron_fp4.rewards.episodes.environment import Environments
from megatron_fp4.rewards.episodes.tools import Tool, Toolbox, describe
from megatron_fp4.rewards.functions import is_async, load_callable, load_callables
from megatron_fp4.rewards.grade import Grade
from megatron_fp4.rewards.protocol import Line, Loaded, Responses, Service
from megatron_fp4.rewards.snapshot import take_snapshot

Play = Callable[[Chat, dict[str, Any]], Awaitable[Any]]


async def use_tools(chat: Chat, row: dict[str, Any]) -> None:
    """The built-in episode: answer the model's calls, in order, until it makes none."""
    while (reply := await chat.reply()).tool_calls and reply.finish_reason == "stop":
        for call in reply.tool_calls:
            await chat.call(call)


@dataclass(frozen=True)
class EpisodeProgram:
    """A job's answer is one grade, or none if the episode leaves that to the reward function.

    If it `keeps_environment`, that function sees the environment, and adds to its grade. Loading
    gives the tools' schemas only if it `describes_tools`.
    """

    config: RolloutConfig
    keeps_environment: bool = False
    describes_tools: bool = False
    subject = "the episode"

    @property
    def spec(self) -> str:
        return self.config.episode or self.config.environment or ", ".join(self.config.tools)

    def load(self) -> Service:
        play = self._load_episode()
        tools = [t for spec in self.config.tools for t in load_callables(spec, "rollout.tools")]
        environments = None
        if spec := self.config.environment:
            environments = Environments(load_callable(spec, "rollout.environment"), spec)
        schemas: tuple[dict[str, Any], ...] = ()
        if self.describes_tools:
            methods = environments.tools_to_describe() if environments else []
            schemas = describe([*tools, *methods])

        def call(responses: Responses, line: Line) -> Awaitable[Any]:
            return self._run(play, tools, environments, line, **responses[0])

        def read(result: Any, _: int) -> list[Grade]:
            return [] if result is None else [Grade.from_result(result, self.subject)]

        return Service(call, read, Loaded(is_async=True, tool_schemas=schemas))

    def _load_episode(self) -> Play:
        if not (spec := self.config.episode):
            return use_tools
        play = load_callable(spec, "rollout.episode")
        with suppress(TypeError):
            inspect.signature(play).bind("chat", "row")
            if is_async(play):
                return play
        raise UserError(f"{spec} is no episode. Define it as `async def play(chat, row)`.")

    async def _run(
        self,
        play: Play,
        tools: list[Tool],
        environments: Environments | None,
        line: Line,
        row: dict[str, Any],
        messages: list[dict[str, Any]],
        seed: int,
    ) -> Any:
        with closing(Toolbox(tools)) as toolbox:
            chat = Chat(line, toolbox, messages, seed)
            environment = await environments.start(chat, toolbox, row) if environments else None
            result = snapshot = None
            with suppress(OutOfTurnsError):
                result = await play(chat, row)
            if hasattr(environment, "get_reward"):
                result = await toolbox.invoke(environment.get_reward)  # type: ignore[union-attr]
            if environments and self.keeps_environment:
                snapshot = await toolbox.invoke(lambda: take_snapshot(environment))
        line.tell(chat.ending(snapshot))
        return result
