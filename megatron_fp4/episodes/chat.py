"""The `chat` object through which a user's episode talks to the model. It runs in a worker."""

import asyncio
import operator
import pickle
import threading
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from itertools import accumulate, takewhile
from typing import TYPE_CHECKING, Any

from megatron_fp4.episodes.channel import TurnChannel
from megatron_fp4.episodes.endpoint.history import Conversation, History
from megatron_fp4.episodes.messages import (
    MAX_REFUSALS,
    EpisodeResult,
    Message,
    Refusal,
    Reply,
    TurnRequest,
    content_text,
    cut_tool_output,
    to_json_types,
)
from megatron_fp4.episodes.tools import Toolbox, ToolError
from megatron_fp4.rewards import Grade
from megatron_fp4.workers.protocol import CallContext

if TYPE_CHECKING:
    from megatron_fp4.episodes.endpoint.server import Access

# Agents may ask for the endpoint from threads of their own.
_OPENING = threading.Lock()


class OutOfTurnsError(BaseException):
    """Ends an episode that keeps asking for replies. `except Exception` does not catch it."""


class Chat:
    """One conversation with the model.

    messages: the conversation so far, prompt included. Editing it does not affect the model.
    seed: a seed that is unique to this episode, for its own random draws.
    """

    def __init__(
        self,
        context: CallContext,
        toolbox: Toolbox,
        messages: list[Message],
        seed: int,
        max_tool_chars: int,
    ) -> None:
        self.messages = messages
        self.seed = seed
        self._context = context
        self._channel = TurnChannel(context)
        self._max_tool_chars = max_tool_chars
        self._tool_lists: dict[str, bytes] = {}
        self._toolbox = toolbox
        self._new_messages: list[Message] = []
        self._prompt_suffix = ""
        self._last_turn: bytes | None = None
        self._access: Access | None = None
        self._history = History()
        self._conversation = Conversation.start({}).extended(to_json_types(messages))
        self._calls = 0
        self._empty_replies = 0
        self._awaits_reply = False
        self._call_order = asyncio.Lock()
        self._loop = asyncio.get_running_loop()
        self._deadline = asyncio.timeout(None)

    @property
    def base_url(self) -> str:
        """The URL, ending in `/v1`, at which the model serves OpenAI's chat completions."""
        return self._open_endpoint().base_url

    @property
    def api_key(self) -> str:
        """The key that tells the endpoint which episode is calling. It expires with the episode."""
        return self._open_endpoint().api_key

    def add(self, role: str, content: Any, **fields: Any) -> None:
        """Add a message, which the model reads before its next reply and is not trained on."""
        text = "" if content is None else content_text(content)
        if role == "tool":
            text = cut_tool_output(text, self._max_tool_chars)
        message = to_json_types({"role": str(role), **fields, "content": text})
        self._new_messages.append(message)
        self.messages.append(dict(message))

    async def reply(
        self, max_tokens: int | None = None, stop: str | Iterable[str] | None = None
    ) -> Reply:
        """Sample the assistant's next turn. Past the episode's limits the reply is empty.

        The turn also ends with the token that completes a string of `stop` or of `rollout.stop`.
        """
        strings = (stop,) if isinstance(stop, str) else tuple(stop or ())
        if not all(isinstance(string, str) and string for string in strings):
            raise ValueError(f"stop is {stop!r}, but it takes strings that are not empty")
        strings = tuple(to_json_types(strings))
        if max_tokens is not None and (max_tokens := operator.index(max_tokens)) < 1:
            raise ValueError(f"max_tokens is {max_tokens}, but a reply has at least 1")
        if self._awaits_reply:
            raise RuntimeError("a chat gives one reply at a time: await each, and cancel none")
        if self._empty_replies or (reply := await self._request_turn(max_tokens, strings)) is None:
            self._empty_replies += 1
            if self._empty_replies > MAX_REFUSALS:
                raise OutOfTurnsError
            await asyncio.sleep(0)
            return Reply("")
        self.messages.append(assistant_message(reply))
        return reply

    async def call(self, tool_call: dict[str, Any]) -> str:
        """Run one of a reply's `tool_calls`, add its output or error as a message, and return that.

        Calls may overlap. Their messages are added in the order in which the calls started.
        """
        running = asyncio.create_task(self._toolbox.run(tool_call))
        result = None
        try:
            async with self._call_order:
                output = content_text(result := await running)
        except ToolError as error:
            self._channel.count_tool_error()
            output = str({"error": str(error)})  # This is TRL's format.
        finally:
            running.cancel()
        self._calls += 1
        fields = tool_fields(tool_call["function"]["name"], self._calls)
        self.add(content=output, **fields)
        if isinstance(result, list):
            self._keep_list(fields["tool_call_id"], result)
        return output

    def observe(self, text: str) -> None:
        """Append `text`, which an environment's `reset` returned, to the prompt's last message."""
        self._prompt_suffix += to_json_types(text)
        if self.messages and text:
            self.messages[-1]["content"] += text

    async def run(self, episode: Awaitable[Any]) -> Any:
        """Return what the user's `episode` returns, or None if it had to be ended at its limits."""
        try:
            async with self._deadline:
                return await episode
        except OutOfTurnsError:
            return None
        except Exception:
            if not self._deadline.expired():
                raise
            return None
        finally:
            self._channel.close()
            if self._access is not None:
                self._access.revoke()

    def result(self, grade: Grade | None, snapshot: dict[str, bytes] | None) -> EpisodeResult:
        """Sum up the episode for the trainer, once the user's code has returned."""
        counts = self._channel.has_asked, self._channel.tool_errors
        return EpisodeResult(grade, *counts, self._new_messages, snapshot, self._tool_lists)

    def _keep_list(self, call_id: str, items: list[Any]) -> None:
        """Keep a tool's list for TRL's `completions`, or as many of its first items as fit."""
        lengths = accumulate(len(str(item)) + len(", ") for item in items)
        count = sum(1 for _ in takewhile(lambda length: length <= self._max_tool_chars, lengths))
        if count or not items:
            with suppress(Exception):  # Pickling may raise anything. The text then stands in.
                self._tool_lists[call_id] = pickle.dumps(items[:count])

    async def _request_turn(self, max_tokens: int | None, stop: tuple[str, ...]) -> Reply | None:
        """Return the next turn, or None if the episode has no turns or tokens left."""
        self._awaits_reply = True
        added = list(self._new_messages)
        turn = await self._channel.ask(
            TurnRequest(self._last_turn, added, self.seed, max_tokens, stop, self._prompt_suffix)
        )
        self._awaits_reply = False
        if isinstance(turn, Refusal):
            return None
        del self._new_messages[: len(added)]
        self._last_turn = turn.id
        # A call of the endpoint may go on from this turn.
        prompt, message = self._conversation.extended(added), assistant_message(turn.reply)
        self._history.add(prompt, turn, message)
        self._conversation = prompt.extended([message])
        return turn.reply

    def _open_endpoint(self) -> "Access":
        """Only an episode that asks for the endpoint pays for importing and starting its server."""
        from megatron_fp4.episodes.endpoint.server import worker_server
        from megatron_fp4.episodes.endpoint.session import Session

        with _OPENING:
            if self._access is None:
                session = Session(
                    self._channel,
                    self._history,
                    self.seed,
                    self._max_tool_chars,
                    self._end_endless_loop,
                )
                self._access = worker_server().open(session)
            return self._access

    def _end_endless_loop(self) -> None:
        """End the episode from the server's thread, because its agent ignores every refusal."""

        def expire() -> None:
            with suppress(RuntimeError):  # The episode has ended meanwhile.
                self._deadline.reschedule(0)
            self._context.restart_worker()  # Nothing else ends the agent's threads and processes.

        self._loop.call_soon_threadsafe(expire)


def assistant_message(reply: Reply) -> Message:
    calls = {"tool_calls": reply.tool_calls} if reply.tool_calls else {}
    return {"role": "assistant", "content": reply.text, **calls}


def tool_fields(name: str, number: int) -> Message:
    """Return a tool message without its content. Mistral's templates need a 9-character id."""
    return {"role": "tool", "name": name, "tool_call_id": f"call{number:05}"}
