"""Extends a multi-turn chat's token ids one turn at a time.

The history is never rendered or tokenised again, because that could change the tokens that were
sampled. Instead, the chat template renders a short chat with a stub reply and the new
messages, and only the text after the stub is tokenised.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from megatron_fp4.chat.tokenizer import STUB_CHAT, STUB_REPLY, Message, Tokenizer
from megatron_fp4.errors import UserError

_TRUNCATION_MARK = "\n[output cut]"

# A Unicode noncharacter. `encode` splits text at it and drops it, so no token can span it.
_TOKEN_BREAK = "\ufdd0"
# `truncate` tokenises only this many characters per token kept, however long the text is.
MAX_CHARS_PER_TOKEN = 32


class TurnTemplate:
    """Applies a tokenizer's chat template incrementally. `stop_ids` are the ids that end a reply.

    In every method, `arguments` are the chat template's keyword arguments.
    """

    def __init__(self, tokenizer: Tokenizer, stop_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._stop_ids = set(stop_ids)
        controls = "|".join(re.escape(t) for t in tokenizer.control_tokens if len(t) > 1)
        self._control_start = re.compile(f"(?={controls or _TOKEN_BREAK})(.)", re.DOTALL)
        self._separator = "\n\n" if tokenizer.can_encode("\n\n") else ""
        self._checked_roles: set[tuple[str, ...]] = set()

    def escape(self, value: Any) -> Any:
        """Return `value` with a token break inside each control token in its strings.

        `encode` then tokenises those as plain text, so a tool's output cannot forge a turn.
        """
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if not isinstance(value, str):
            return value
        return self._control_start.sub(rf"\1{_TOKEN_BREAK}", value.replace(_TOKEN_BREAK, ""))

    def encode(self, text: str) -> list[int]:
        """Encode rendered text that continues a sequence, splitting it at each token break."""
        pieces = text.split(_TOKEN_BREAK)
        return [id_ for piece in pieces for id_ in self._tokenizer.encode_continuation(piece)]

    def first_prompt(
        self, messages: list[Message], arguments: Mapping[str, Any]
    ) -> tuple[str, list[int]]:
        """Return the text and ids of the first turn's prompt. `messages` may be escaped."""
        text = self._render(messages, arguments)
        first, _, rest = text.partition(_TOKEN_BREAK)
        tokenizer = self._tokenizer
        encode = tokenizer.encode if tokenizer.has_template else tokenizer.encode_untemplated
        return text.replace(_TOKEN_BREAK, ""), encode(first) + self.encode(rest)

    def next_turn_ids(
        self, last_id: int, added: list[Message], arguments: Mapping[str, Any]
    ) -> list[int]:
        """Return the ids to append after a reply whose last token is `last_id`.

        They close the reply, render the `added` messages and end with the generation prompt. If
        the model already sampled the stop token that the template writes, it is not repeated.
        """
        ids = self.encode(self._text_after_reply([*STUB_CHAT, *self.escape(added)], arguments))
        stop = next((index for index, id_ in enumerate(ids) if id_ in self._stop_ids), None)
        if last_id not in self._stop_ids or stop is None:
            return ids
        if self._tokenizer.decode(ids[:stop]).strip():
            return ids
        # GLM has no end-of-turn token: the next role's token ends a reply. If the model sampled
        # a different role's token, the right one must still be appended.
        if ids[stop] != last_id and not self._has_end_of_turn_token(arguments):
            return ids
        return ids[stop + 1 :]

    def truncate(self, text: str, tokens: int) -> str:
        """Cut `text` to at most `tokens` tokens, and append a mark if anything was cut."""
        start = text[: tokens * MAX_CHARS_PER_TOKEN]
        ids = self.encode(self.escape(start))
        if len(ids) <= tokens and start == text:
            return text
        return self._tokenizer.decode(ids[:tokens]).rstrip("\ufffd") + _TRUNCATION_MARK

    def check_appendable(self, message: Message, arguments: Mapping[str, Any]) -> None:
        """Refuse a template that does more than append when such a `message` follows a reply.

        Chats of three lengths are rendered. They must all start alike, and the text after the
        last reply must not depend on the turns before it.
        """
        probe = message | {"content": "MESSAGE"}
        earlier_reply: Message = {"role": "assistant", "content": "EARLIER"}
        if "tool_call_id" in message:
            function = {"name": message["name"], "arguments": {}}
            call = {"id": message["tool_call_id"], "type": "function", "function": function}
            earlier_reply["tool_calls"] = [call]
        earlier = [STUB_CHAT[0], earlier_reply, message | {"content": "EARLIER"}]
        chats = [STUB_CHAT[:1], [*STUB_CHAT, probe], [*earlier, STUB_CHAT[1], probe]]
        prefixes = {self._render(chat, arguments).partition("QUESTION")[:2] for chat in chats}
        suffixes = {self._text_after_reply(chat, arguments) for chat in chats[1:]}
        if len(prefixes) > 1:
            raise _not_appendable("it changes the start of a chat as the chat grows")
        if len(suffixes) > 1:
            raise _not_appendable("what it puts after a reply depends on the earlier turns")
        if "MESSAGE" not in suffixes.pop():
            raise _not_appendable(f"it does not put a {message['role']} message after the reply")

    def check_roles(
        self, added: list[Message], arguments: Mapping[str, Any], *, after_reply: bool
    ) -> None:
        """Refuse messages that the template would leave out, as many do for an unknown role."""
        probes = [message | {"content": f"MESSAGE-{index}."} for index, message in enumerate(added)]
        messages = [*(STUB_CHAT if after_reply else STUB_CHAT[:1]), *probes]
        if (roles := tuple(message["role"] for message in messages)) in self._checked_roles:
            return
        text = self._render(messages, arguments)
        for message in probes:
            if message["content"] not in text:
                role = message["role"]
                raise UserError(f"the chat template leaves out a message with the role {role!r}")
        self._checked_roles.add(roles)

    def _has_end_of_turn_token(self, arguments: Mapping[str, Any]) -> bool:
        """Return whether the template writes a stop token after a chat's final reply."""
        ending = self._text_after_reply(STUB_CHAT, {**arguments, "add_generation_prompt": False})
        return bool(self._stop_ids.intersection(self.encode(ending)))

    def _text_after_reply(self, messages: list[Message], arguments: Mapping[str, Any]) -> str:
        _, reply, rest = self._render(messages, arguments).partition(STUB_REPLY)
        if not reply:
            raise _not_appendable("it leaves out an earlier reply")
        return rest

    def _render(self, messages: list[Message], arguments: Mapping[str, Any]) -> str:
        if self._tokenizer.has_template:
            return self._tokenizer.render(messages, arguments)
        return self._separator.join(message["content"] for message in messages)


def _not_appendable(reason: str) -> UserError:
    return UserError(
        f"the chat template cannot be extended turn by turn: {reason}. "
        "Set model.tokenizer to a folder with a template that only appends."
    )
