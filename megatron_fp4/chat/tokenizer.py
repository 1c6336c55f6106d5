"""Wraps a tokenizer with its chat template and its EOS ids."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

from megatron_fp4.chat.call_style import CALL_STYLES, CallStyle
from megatron_fp4.chat.tool_calls.calls import EXAMPLE_CALL
from megatron_fp4.errors import UserError

Message = dict[str, Any]
"""A chat message: `role`, `content`, and any other field that the chat template reads."""

# Some templates print today's date, which would change the prompts of a resumed run.
TEMPLATE_DATE = datetime(2025, 1, 1)
THINK, THINK_END = "<think>", "</think>"
GENERATION_CONFIG = "generation_config.json"
# A short chat. Where the reply's text appears in its rendering shows what the template adds.
STUB_REPLY = "REPLY-4f1d9c"
STUB_CHAT: list[Message] = [
    {"role": "user", "content": "QUESTION"},
    {"role": "assistant", "content": STUB_REPLY},
]

# `apply_chat_template` consumes these arguments itself, so a template need not mention them.
_RENDERING_OPTIONS = ("add_generation_prompt", "continue_final_message", "chat_template")
_STUB_CALL_ID = "call00001"  # Mistral's templates need nine characters.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    """Wraps a transformers tokenizer, the `backend`.

    Attributes:
        vocab_size: one more than the largest token id. The model's embedding may have more rows.
        eos_ids: the ids that end a reply: the tokenizer's EOS, those of the model's generation
            config, and those with which the chat template closes a reply.
    """

    def __init__(self, backend: Any, generation_config: dict[str, Any] | None = None) -> None:
        self._backend = backend
        self._generation_config = generation_config
        self.vocab_size: int = max(backend.get_vocab().values()) + 1
        eos = (generation_config or {}).get("eos_token_id")
        ids = [backend.eos_token_id, *(eos if isinstance(eos, list) else [eos])]
        self.eos_ids: tuple[int, ...] = tuple(dict.fromkeys(i for i in ids if i is not None))
        # A base model often has its instruct model's template, but not that template's EOS.
        for role in ("user", "tool"):
            if (closing := self.closing_id(role)) is not None and closing not in self.eos_ids:
                self.eos_ids += (closing,)
        # `decode` cannot skip every special token: <think> is one in some models, and rewards
        # need to see it.
        self._hidden_ids = {*self.eos_ids, backend.pad_token_id, backend.bos_token_id}

    def encode(self, text: str) -> list[int]:
        """Return the token ids of `text`, without adding a BOS or any other special token.

        Text that does not decode to itself is refused, since the model would read other text.
        """
        try:
            ids = self._backend.encode(text, add_special_tokens=False, verbose=False)
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise _no_tokens_for("some", text) from error
        decoded = self._decode_all(ids)
        if decoded != text and (given := _canonical(text)) != (kept := _canonical(decoded)):
            same = sum(takewhile(bool, map(eq, given, kept)))
            raise _no_tokens_for(f"the {given[same : same + 1]!r}", text)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of `ids`, skipping EOS, BOS, padding and ids outside the vocabulary."""
        kept = [
            int(id_) for id_ in ids if 0 <= id_ < self.vocab_size and id_ not in self._hidden_ids
        ]
        return self._decode_all(kept)

    def token_text(self, id_: int) -> str:
        """Return the text of one token, even of one that `decode` skips."""
        return self._decode_all([id_])

    def token_bytes(self, id_: int) -> bytes:
        """Return the UTF-8 bytes that a token adds to decoded text, even part of a character."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        # SentencePiece drops a space at the start of its output, so the second copy is taken.
        text = self.decode([id_, id_])[len(self.decode([id_])) :]
        if "\ufffd" not in self.decode([id_]):
            return text.encode()
        token = self._backend.convert_ids_to_tokens(id_)
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        byte_of = {char: value for value, char in bytes_to_unicode().items()}
        return bytes(byte_of[c] for c in token) if byte_of.keys() >= set(token) else text.encode()

    def encode_untemplated(self, text: str) -> list[int]:
        """Encode a prompt that has no chat template, with a BOS if the tokenizer adds one."""
        ids = self.encode(text)
        bos = self._backend.bos_token_id
        if bos is None or not ids or ids[0] == bos:
            return ids
        return [bos, *ids] if self._backend.encode(text, verbose=False)[0] == bos else ids

    def encode_continuation(self, text: str) -> list[int]:
        """Encode `text` as it would be tokenised in the middle of a sequence.

        SentencePiece adds a space at the start of its input. To avoid that, the text is encoded
        after an EOS token, which is then dropped.
        """
        anchor = self._backend.eos_token or ""
        return self.encode(anchor + text)[len(self.encode(anchor)) :]

    def can_encode(self, text: str) -> bool:
        """Return whether the vocabulary has tokens for `text`."""
        try:
            return bool(self.encode(text))
        except UserError:
            return False

    @property
    def loses_spaces(self) -> bool:
        """Whether words come back joined. `encode` checks every character but whitespace."""
        text = "one two three"
        return self.can_encode(text) and self.decode(self.encode(text)).strip() != text

    @cached_property
    def control_tokens(self) -> list[str]:
        """The special tokens, plus any other added tokens that the chat template contains."""
        added = self._backend.added_tokens_decoder.values()
        source = self.template_source
        return [
            t.content for t in added if t.special or (t.content.strip() and t.content in source)
        ]

    @property
    def template_source(self) -> str:
        """The chat template's Jinja source, or an empty string if there is no template."""
        return str(self._backend.chat_template or "")

    @property
    def response_template(self) -> dict[str, Any] | None:
        """The tokenizer's description of its replies, in transformers' format, if it has one."""
        return self._backend.response_template

    @property
    def has_template(self) -> bool:
        return bool(self._backend.chat_template)

    def render(self, messages: list[Message], template_args: Mapping[str, Any]) -> str:
        """Apply the chat template, by default with the generation prompt at the end.

        Without a template, the messages' contents are joined by blank lines.
        """
        if not self.has_template:
            return "\n\n".join(message["content"] for message in messages)
        if any(message.get("tool_calls") for message in messages):
            messages = list(map(self._call_rendering[0].apply, messages))
        return self._apply_template(messages, template_args)

    def generation_prompt(self, template_args: Mapping[str, Any]) -> str:
        """Return the text with which the chat template opens a reply."""
        try:
            opened = self.render(STUB_CHAT[:1], template_args)
            closed = self.render(STUB_CHAT[:1], {**template_args, "add_generation_prompt": False})
        except UserError:  # If the template fails on real rows too, that error names the row.
            return ""
        return opened.removeprefix(closed)

    def closing_id(self, next_role: str) -> int | None:
        """Return the token with which the template ends a reply before a message of `next_role`.

        It is the first EOS between the two, or else the first special or added token. GLM has no
        end-of-turn token, so its replies end with the next role's token.
        """
        message = {"role": next_role, "content": "NEXT", "name": "f", "tool_call_id": _STUB_CALL_ID}
        try:
            after_reply = self.render([*STUB_CHAT, message], {}).partition(STUB_REPLY)[2]
            between, shown, _ = after_reply.partition("NEXT")
            ids = self.encode(between) if shown and self.has_template else []
        except UserError:
            return None
        added = self._backend.added_tokens_decoder
        ids = [id_ for id_ in ids if id_ in added and added[id_].content.strip()]
        return min(ids, key=lambda i: (i not in self.eos_ids, not added[i].special), default=None)

    @property
    def rendered_call(self) -> str | None:
        """What the template writes after a question for `EXAMPLE_CALL`, if it renders calls."""
        return self._call_rendering[1]

    def template_reads(self, name: str) -> bool:
        """Return whether the chat template mentions the variable or message field `name`."""
        template = self.template_source
        return name in _RENDERING_OPTIONS or bool(re.search(rf"\b{re.escape(name)}\b", template))

    def template_drops(self, role: str) -> bool:
        """Return whether the chat template silently leaves out a message with this role."""
        probe = {"role": role, "content": "a message that must show"}
        chats = [probe, STUB_CHAT[0]], [*STUB_CHAT, probe]
        try:
            return not any(probe["content"] in self.render(chat, {}) for chat in chats)
        except UserError:  # A template that raises is not silent, and a row will show the error.
            return False

    def looks_templated(self, text: str) -> bool:
        """Return whether `text` has the template's special tokens or its generation prompt."""
        tokens, generation_prompt = self._template_markers
        return any(token in text for token in tokens) or text.rstrip().endswith(generation_prompt)

    def is_templated(self, text: str) -> bool:
        """Return whether `text` ends with all that the template puts after a user's message.

        Only an ending with a special token counts, since plain words may be a prompt's own.
        """
        ending = self._prompt_ending
        return ending is not None and text.rstrip().endswith(ending)

    @cached_property
    def _prompt_ending(self) -> str | None:
        if not (tokens := self._template_markers[0]):
            return None
        ending = self.render(STUB_CHAT[:1], {}).rpartition(STUB_CHAT[0]["content"])[2].strip()
        return ending if any(token in ending for token in tokens) else None

    @property
    def vocabulary(self) -> dict[str, int]:
        """Each token's id, the added tokens included."""
        return self._backend.get_vocab()

    @cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of the vocabulary and the chat template. It survives saving and loading."""
        content = [self.vocabulary, self._backend.chat_template or None]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    @cached_property
    def _template_markers(self) -> tuple[list[str], tuple[str, ...]]:
        """The special tokens in a rendered prompt, and a tuple of its generation prompt, if any."""
        try:
            opened = self.render(STUB_CHAT[:1], {})
        except UserError:
            return [], ()
        added = self._backend.added_tokens_decoder.values()
        tokens = [token.content for token in added if token.special and token.content in opened]
        generation_prompt = self.generation_prompt({}).strip()
        return tokens, (generation_prompt,) if generation_prompt else ()

    @cached_property
    def _call_rendering(self) -> tuple[CallStyle, str | None]:
        """The first style in which the template renders a call, and the text of that reply."""
        reply = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": _STUB_CALL_ID} | EXAMPLE_CALL],
        }
        function, closed = EXAMPLE_CALL["function"], {"add_generation_prompt": False}
        found: tuple[CallStyle, str | None] = CallStyle(), None
        for style in CALL_STYLES if self.has_template else ():
            with suppress(UserError):
                text = self._apply_template([STUB_CHAT[0], style.apply(reply)], closed)
                if function["name"] in text:
                    found = style, text.rpartition(STUB_CHAT[0]["content"])[2]
                    # A template that expects JSON text prints an object as a Python literal.
                    if repr(function["arguments"]) not in text:
                        break
        return found

    def _apply_template(self, messages: list[Message], template_args: Mapping[str, Any]) -> str:
        defaults = {"add_generation_prompt": True, "strftime_now": TEMPLATE_DATE.strftime}
        try:
            return self._backend.apply_chat_template(
                messages, tokenize=False, **{**defaults, **template_args}
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(
                f"the chat template failed ({error}). "
                "Check the row's roles, data.system_prompt and data.chat_template_args."
            ) from error

    def _decode_all(self, ids: list[int]) -> str:
        return self._backend.decode(ids, clean_up_tokenization_spaces=False)

    def save(self, folder: Path) -> None:
        """Save the tokenizer and its template, and the generation config if `folder` has none."""
        self._backend.save_pretrained(folder)
        target = folder / GENERATION_CONFIG
        if self._generation_config and not target.exists():
            target.write_text(json.dumps(self._generation_config, indent=2) + "\n")


def _canonical(text: str) -> str:
    """Remove what sound tokenizers change: Unicode's normal form, and spaces beside tags."""
    return "".join(unicodedata.normalize("NFKC", text).split())


def _no_tokens_for(part: str, text: str) -> UserError:
    return UserError(
        f"the tokenizer has no tokens for {part} of {text[:80]!r}. "
        "Set model.tokenizer to one that covers the data, such as bytes."
    )
