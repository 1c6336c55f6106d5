"""The tokens that a chat template puts between one reply and the next.

A chat's history is never rendered again, as that could change what was sampled. The template
renders a stand-in for the last reply, and only what follows the stand-in is tokenised.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from megatron_fp4.data.tokenizer import Tokenizer
from megatron_fp4.data.values import Message
from megatron_fp4.errors import UserError

CUT_MARK = "\n[output cut]"

# A Unicode noncharacter. Text is tokenised in pieces that end there, so no token spans one.
_SEAM = "\ufdd0"
_REPLY = "REPLY-4f1d9c"
_ASKED: list[Message] = [
    {"role": "user", "content": "QUESTION"},
    {"role": "assistant", "content": _REPLY},
]
# Bounds the text that is tokenised only to be cut.
_MOST_CHARS_PER_TOKEN = 32


class TurnTemplate:
    """A tokenizer's chat template, for chats that go on after a reply. `stop_ids` end a reply."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._stop_ids = set(stop_ids)
        controls = "|".join(re.escape(t) for t in tokenizer.control_tokens if len(t) > 1)
        self._control_start = re.compile(f"(?={controls or _SEAM})(.)", re.DOTALL)
        self._separator = "\n\n" if tokenizer.covers("\n\n") else ""
        self._shown_roles: set[tuple[str, ...]] = set()

    def as_text(self, value: Any) -> Any:
        """`value`, with its strings marked so that `encode` finds no special token in them."""
        if isinstance(value, dict):
            return {self.as_text(key): self.as_text(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.as_text(item) for item in value]
        if not isinstance(value, str):
            return value
        return self._control_start.sub(rf"\1{_SEAM}", value.replace(_SEAM, ""))

    def encode(self, text: str) -> list[int]:
        """The ids of rendered text that follows other tokens."""
        pieces = text.split(_SEAM)
        return [id_ for piece in pieces for id_ in self._tokenizer.encode_continuation(piece)]

    def prompt(
        self, messages: list[Message], arguments: Mapping[str, Any]
    ) -> tuple[str, list[int]]:
        """The text and ids that ask for a first reply. The messages may have been `as_text`."""
        text = self._render(messages, arguments)
        first, _, rest = text.partition(_SEAM)
        tokenizer = self._tokenizer
        encode = tokenizer.encode if tokenizer.has_template else tokenizer.encode_untemplated
        return text.replace(_SEAM, ""), encode(first) + self.encode(rest)

    def between(
        self, last_id: int, added: list[Message], arguments: Mapping[str, Any]
    ) -> list[int]:
        """The ids that close a reply which ended in `last_id`, say `added`, and ask for another."""
        ids = self.encode(self._after_reply([*_ASKED, *self.as_text(added)], arguments))
        stop = next((at for at, id_ in enumerate(ids) if id_ in self._stop_ids), None)
        if last_id not in self._stop_ids or stop is None:
            return ids
        if self._tokenizer.decode(ids[:stop]).strip():
            return ids
        # Where the next role's token ends a reply, as in GLM, another one cannot stand for it.
        if ids[stop] != last_id and not self._closes_replies(arguments):
            return ids
        return ids[stop + 1 :]

    def cut(self, text: str, tokens: int) -> str:
        """`text` if it has at most so many tokens, or else its start and a mark."""
        start = text[: tokens * _MOST_CHARS_PER_TOKEN]
        ids = self.encode(self.as_text(start))
        if len(ids) <= tokens and start == text:
            return text
        return self._tokenizer.decode(ids[:tokens]).rstrip("\ufffd") + CUT_MARK

    def check(self, message: Message, arguments: Mapping[str, Any]) -> None:
        """Refuse a template under which a chat cannot go on with a message like `message`."""
        said = message | {"content": "MESSAGE"}
        answered: Message = {"role": "assistant", "content": "EARLIER"}
        if "tool_call_id" in message:
            function = {"name": message["name"], "arguments": {}}
            call = {"id": message["tool_call_id"], "type": "function", "function": function}
            answered["tool_calls"] = [call]
        earlier = [_ASKED[0], answered, message | {"content": "EARLIER"}]
        chats = [_ASKED[:1], [*_ASKED, said], [*earlier, _ASKED[1], said]]
        heads = {self._render(chat, arguments).partition("QUESTION")[:2] for chat in chats}
        tails = {self._after_reply(chat, arguments) for chat in chats[1:]}
        if len(heads) > 1:
            raise _cannot_extend("it changes the start of a chat as the chat grows")
        if len(tails) > 1:
            raise _cannot_extend("what it puts after a reply depends on the earlier turns")
        if "MESSAGE" not in tails.pop():
            raise _cannot_extend(f"it does not put a {message['role']} message after the reply")

    def check_shown(
        self, added: list[Message], arguments: Mapping[str, Any], *, after_reply: bool
    ) -> None:
        """Refuse messages that the template would pass over, as many do with an unknown role."""
        marked = [message | {"content": f"MESSAGE-{at}."} for at, message in enumerate(added)]
        messages = [*(_ASKED if after_reply else _ASKED[:1]), *marked]
        if (roles := tuple(message["role"] for message in messages)) in self._shown_roles:
            return
        text = self._render(messages, arguments)
        for message in marked:
            if message["content"] not in text:
                role = message["role"]
                raise UserError(f"the chat template leaves out a message with the role {role!r}")
        self._shown_roles.add(roles)

    def _closes_replies(self, arguments: Mapping[str, Any]) -> bool:
        ending = self._after_reply(_ASKED, {**arguments, "add_generation_prompt": False})
        return bool(self._stop_ids.intersection(self.encode(ending)))

    def _after_reply(self, messages: list[Message], arguments: Mapping[str, Any]) -> str:
        _, reply, rest = self._render(messages, arguments).partition(_REPLY)
        if not reply:
            raise _cannot_extend("it leaves out an earlier reply")
        return rest

    def _render(self, messages: list[Message], arguments: Mapping[str, Any]) -> str:
        if self._tokenizer.has_template:
            return self._tokenizer.render(messages, arguments)
        return self._separator.join(message["content"] for message in messages)


def _cannot_extend(reason: str) -> UserError:
    return UserError(
        f"the chat template cannot be extended turn by turn: {reason}. "
        "Set model.tokenizer to a folder with a template that only appends."
    )
