"""Finds the sampled turn that a list of messages continues.

A client sends the whole chat with each call, and its replies as text. Tokenising those again could
give other ids than were sampled. So each reply is recognised, and only what follows it is new.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from itertools import accumulate
from typing import Any, NamedTuple, Self

from megatron_fp4.episodes.messages import Message, SampledTurn

_sorted_json = json.JSONEncoder(sort_keys=True).encode


class Conversation(NamedTuple):
    """A digest of a chat's tools and messages.

    It leaves out what clients often drop or change as they send a chat back: the thinking, the ids
    of tool calls, the spelling of their JSON, and the whitespace around a reply.
    """

    digest: bytes

    @classmethod
    def start(cls, template_args: dict[str, Any]) -> Self:
        return cls(sha256(json.dumps(template_args).encode()).digest())

    def extended(self, messages: Iterable[Message]) -> Self:
        digest = self.digest
        for message in messages:
            digest = sha256(digest + _essence(message).encode()).digest()
        return type(self)(digest)


class Link(NamedTuple):
    """How a call continues the earlier ones: the turn that it follows, and its further messages."""

    parent: bytes | None
    new_messages: list[Message]
    conversation: Conversation


@dataclass(frozen=True)
class _Reply:
    """A turn's `message` as the client got it, and the `forms` in which it may come back."""

    turn_id: bytes
    message: Message
    forms: set[str]
    rank: tuple[int, ...]

    def differences(self, message: Message) -> tuple[bool, ...]:
        """Compare what the digest leaves out, to choose between replies that read alike."""
        own = self.message
        thinking = message.get("reasoning_content")
        return (
            _call_ids(message) != _call_ids(own),
            bool(thinking) and thinking != own.get("reasoning_content"),
        )


class History:
    """The replies that one episode has been given, by the conversation that each answered."""

    def __init__(self) -> None:
        self._replies: dict[Conversation, list[_Reply]] = defaultdict(list)

    def add(
        self,
        prompt: Conversation,
        turn: SampledTurn,
        message: Message,
        stop: Iterable[str] = (),
        rank: tuple[int, ...] = (),
    ) -> None:
        """Remember that `turn` answered `prompt` as `message`.

        A client may put one of its `stop` strings back at the end. Among replies that it cannot
        tell apart, the one with the lowest `rank` is continued.
        """
        content, reply = message["content"] or "", turn.reply
        texts = {content, reply.content, *(content + string for string in stop)}
        forms = [message | {"content": text} for text in texts]
        forms.append({"role": "assistant", "content": reply.text})
        self._replies[prompt].append(_Reply(turn.id, message, set(map(_essence, forms)), rank))

    def link(self, template_args: dict[str, Any], messages: list[Message]) -> Link:
        """Find the last of `messages` that is a reply to exactly the messages before it."""
        start = Conversation.start(template_args)
        prefixes = list(accumulate(messages, lambda c, m: c.extended([m]), initial=start))
        for index, message in reversed(list(enumerate(messages))):
            if replies := self._replies.get(prefixes[index]):
                form = _essence(message)
                if matches := [reply for reply in replies if form in reply.forms]:
                    best = min(matches, key=lambda reply: (reply.differences(message), reply.rank))
                    return Link(best.turn_id, messages[index + 1 :], prefixes[-1])
        return Link(None, messages, prefixes[-1])


def _essence(message: Message) -> str:
    role, content = message["role"], message.get("content") or ""
    if role != "assistant":
        return json.dumps([role, content, None if role == "tool" else message.get("name")])
    calls = [call.get("function") for call in _calls(message)]
    return _sorted_json([role, str(content).strip(), calls])


def _call_ids(message: Message) -> list[str | None]:
    return [call.get("id") for call in _calls(message)]


def _calls(message: Message) -> list[dict[str, Any]]:
    """Return a message's tool calls. In a row or in `chat.add`, that field may hold anything."""
    calls = message.get("tool_calls")
    return [call for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []
