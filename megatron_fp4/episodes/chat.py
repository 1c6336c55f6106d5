"""The `chat` that an episode is given."""

import asyncio
import json
import operator
from typing import Any

from megatron_fp4.rewards.episodes.messages import Ending, Message, Question, Reply, content_text
from megatron_fp4.rewards.episodes.tools import Toolbox, ToolError
from megatron_fp4.rewards.protocol import Line

# A loop of fixed length may run on past the limits and return its reward. An endless one is ended.
_MOST_EMPTY_REPLIES = 100


class OutOfTurnsError(BaseException):
    """Ends an episode that goes on asking for replies. No `except Exception` holds it up."""


class Chat:
    """One conversation with the model.

    messages: the prompt's, and all since. Changing them changes nothing that the model sees.
    seed: this episode's own, for whatever it draws at random.
    """

    def __init__(self, line: Line, toolbox: Toolbox, messages: list[Message], seed: int) -> None:
        self.messages = messages
        self.seed = seed
        self._line = line
        self._toolbox = toolbox
        self._added: list[Message] = []
        self._observation = ""
        self._turns = 0
        self._calls = 0
        self._tool_errors = 0
        self._empty_replies = 0
        self._is_asking = False
        self._call_order = asyncio.Lock()

    def add(self, role: str, content: Any, **fields: Any) -> None:
        """Add a message, which the model reads before its next reply and is not trained on."""
        text = "" if content is None else content_text(content)
        message = _plain({"role": str(role), **fields, "content": text})
        self._added.append(message)
        self.messages.append(dict(message))

    async def reply(self, max_tokens: int | None = None) -> Reply:
        """Sample the assistant's next turn. Past the episode's limits it is empty, and cut."""
        if max_tokens is not None and (max_tokens := operator.index(max_tokens)) < 1:
            raise ValueError(f"max_tokens is {max_tokens}, but a reply has at least 1")
        if self._is_asking:
            raise RuntimeError("a chat gives one reply at a time: await each, and cancel none")
        if self._empty_replies or (reply := await self._ask(max_tokens)) is None:
            self._empty_replies += 1
            if self._empty_replies > _MOST_EMPTY_REPLIES:
                raise OutOfTurnsError
            await asyncio.sleep(0)
            return Reply("")
        self._turns += 1
        self.messages.append(assistant_message(reply))
        return reply

    async def call(self, tool_call: dict[str, Any]) -> str:
        """Run one of a reply's `tool_calls`. Its output or its error is added, and returned.

        Calls may overlap. Their messages keep the order in which they began, whichever ends first.
        """
        running = asyncio.create_task(self._toolbox.run(tool_call))
        try:
            async with self._call_order:
                output = content_text(await running)
        except ToolError as error:
            self._tool_errors += 1
            output = str({"error": str(error)})  # As TRL words it.
        finally:
            running.cancel()
        self._calls += 1
        self.add(content=output, **tool_fields(tool_call["function"]["name"], self._calls))
        return output

    def observe(self, text: str) -> None:
        """Lengthen the prompt's last message, as an environment's `reset` does."""
        self._observation += _plain(text)
        if self.messages:
            self.messages[-1]["content"] += text

    def ending(self, environment: dict[str, bytes] | None) -> Ending:
        was_refused = self._empty_replies > 0
        return Ending(self._turns, self._added, self._tool_errors, was_refused, environment)

    async def _ask(self, max_tokens: int | None) -> Reply | None:
        self._is_asking = True
        added = list(self._added)
        reply: Reply | None = await self._line.ask(
            Question(self._turns, added, self._observation, max_tokens, self._tool_errors)
        )
        if reply is not None:
            del self._added[: len(added)]
        self._is_asking = False
        return reply


def assistant_message(reply: Reply) -> Message:
    calls = {"tool_calls": reply.tool_calls} if reply.tool_calls else {}
    return {"role": "assistant", "content": reply.text, **calls}


def tool_fields(name: str, number: int) -> Message:
    """A tool's message without its content. Mistral's templates insist on an id of this length."""
    return {"role": "tool", "name": name, "tool_call_id": f"call{number:05}"}


def _plain(value: Any) -> Any:
    """`value` in JSON's types and valid Unicode, so that the trainer needs no class of a user's."""
    return json.loads(json.dumps(value, default=str, ensure_ascii=False).encode(errors="replace"))
