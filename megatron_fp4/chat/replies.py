"""Splits a sampled reply into its thinking, its content and its tool calls."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from megatron_fp4.chat.tokenizer import STUB_CHAT, THINK, THINK_END, Message, Tokenizer
from megatron_fp4.chat.tool_calls import FORMATS
from megatron_fp4.chat.tool_calls.calls import (
    EXAMPLE_CALL,
    CallFormat,
    Parameters,
    ToolCall,
    parameters_of,
    tool_call,
)
from megatron_fp4.chat.tool_calls.hermes import HERMES
from megatron_fp4.chat.tool_calls.response_template import CALLS_FIELD, ResponseTemplate
from megatron_fp4.chat.tool_calls.scanner import MalformedCallError, Scanner
from megatron_fp4.errors import UserError

# A reply's content, its thinking and its calls.
_Parts = tuple[str, str, list[ToolCall]]
_EXAMPLE_SCHEMA = {
    "type": "function",
    "function": {
        "name": "tool_name",
        "description": "An example.",
        "parameters": {
            "type": "object",
            "properties": {"argument_name": {"type": "string", "description": "An example."}},
        },
    },
}
_NO_CALLS = CallFormat(marker="", tags="(?!)", read=lambda *_: [], example="")


@dataclass(frozen=True)
class ParsedReply:
    """The parts of one reply, without their markup.

    If any call is malformed, none may run. `tool_calls` is then one call with an empty name and an
    `error` to show to the model, and `content` keeps the calls as they were written.
    """

    content: str
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def message(self) -> Message:
        """Return the assistant message that transformers and TRL make of such a reply."""
        calls = [call for call in self.tool_calls if "error" not in call]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        present = {key: value for key, value in optional.items() if value}
        return {"role": "assistant", "content": self.content, **present}


class ReplyParser:
    """Parses replies in the format of a tokenizer, whose template takes `template_args`.

    The format is the first of these:

    1. The one that the tokenizer's `response_template` describes. If that is a built-in format,
       the built-in reader is used, since a template's patterns often strip a value's whitespace.
    2. The built-in one that reads back a call which the chat template has rendered.
    3. If the template renders no calls, the one that its prompt explains, or else Hermes.

    explains_format: whether the tokenizer has a format of its own, and Hermes is no mere default.
    """

    def __init__(self, tokenizer: Tokenizer, template_args: Mapping[str, Any] = {}) -> None:
        self._tokenizer = tokenizer
        self._header = tokenizer.generation_prompt(template_args).partition(THINK)[0].strip()
        self._format = _NO_CALLS
        self._template: ResponseTemplate | None = None
        self._refusal: str | None = None
        self.explains_format = True
        if CALLS_FIELD in (tokenizer.response_template or {}).get("fields", ()):
            self._follow_response_template()
        elif (rendered := tokenizer.rendered_call) is not None:
            self._follow_rendered_call(rendered)
        else:
            self._follow_prompt(template_args)

    def check_format(self) -> None:
        """Refuse a tokenizer whose calls cannot be parsed. `parse` finds no call in its replies."""
        if self._refusal:
            raise UserError(
                f"The model's tool calls cannot be parsed: {self._refusal}. Set model.tokenizer to "
                "a folder whose tokenizer_config.json describes them in a response_template."
            )

    def parse(
        self,
        reply_ids: Sequence[int],
        context_ids: Sequence[int] = (),
        schemas: Sequence[Mapping[str, Any]] = (),
    ) -> ParsedReply:
        """Parse the reply that was sampled after `context_ids`. `schemas` describe the tools.

        The context's end matters, because a template or a prefill may open the reply's thinking.
        """
        text = self._reply_start(context_ids) + self._tokenizer.decode(reply_ids)
        tools = parameters_of(schemas)
        try:
            if self._template:
                parts = self._template.read(text, self._stop_text(reply_ids), tools)
            else:
                parts = _read(self._format, text, tools)
        except MalformedCallError as error:
            advice = f" Write a call as: {self._format.example}" if self._format.example else ""
            message = f"A tool call is malformed, so none was run: {error}.{advice}"
            content, thinking, _ = _read(_NO_CALLS, text, tools)
            parts = content, thinking, [tool_call("", {}) | {"error": message}]
        return ParsedReply(parts[0].strip(), parts[1].strip(), parts[2])

    def _reply_start(self, context_ids: Sequence[int]) -> str:
        """Return the part of the assistant's message that the context already holds."""
        start, stops = len(context_ids), self._tokenizer.eos_ids
        while start and context_ids[start - 1] not in stops:
            start -= 1
        context = self._tokenizer.decode(context_ids[start:])
        if self._template:
            return self._template.reply_start(context)
        if self._header and self._header in context:
            return context.rpartition(self._header)[2]
        return THINK if context.rstrip().endswith(THINK) else ""

    def _stop_text(self, reply_ids: Sequence[int]) -> str:
        """Return the text of the reply's stop token, if the response template ends a call at it."""
        assert self._template is not None
        stops = [id_ for id_ in reply_ids[-1:] if id_ in self._tokenizer.eos_ids]
        text = "".join(map(self._tokenizer.token_text, stops))
        return text if self._template.delimits_calls(text) else ""

    def _follow_response_template(self) -> None:
        try:
            template = ResponseTemplate(self._tokenizer.response_template or {})
        except (ValueError, re.error) as error:
            self._refusal = f"the tokenizer's response_template is not usable ({error})"
            return
        stops = map(self._tokenizer.token_text, self._tokenizer.eos_ids)
        read = partial(template.read, ending=next(filter(template.delimits_calls, stops), ""))
        thinking = f"{THINK}?{THINK_END}" if template.has_thinking else ""
        same = (f for f in FORMATS if _text_beside_example(read, thinking + f.example) == "")
        self._format = next(same, _NO_CALLS)
        if self._format is _NO_CALLS:
            self._template = template

    def _follow_rendered_call(self, rendered: str) -> None:
        text = self._tokenizer.decode(self._tokenizer.encode(rendered))
        text = text.split(self._header, 1)[-1] if self._header else text
        # Granite's reader also accepts the Hermes format, so a format's own marker comes first.
        formats = sorted(FORMATS, key=lambda f: f.marker not in text)
        readers = (f for f in formats if _text_beside_example(partial(_read, f), text) is not None)
        self._format = next(readers, _NO_CALLS)
        if self._format is _NO_CALLS:
            self._refusal = f"the chat template writes them in an unknown format, {text.strip()!r}"

    def _follow_prompt(self, template_args: Mapping[str, Any]) -> None:
        prompt = ""
        with suppress(UserError):  # If the template fails on real rows too, that error names one.
            prompt = self._tokenizer.render(
                STUB_CHAT[:1], {**template_args, "tools": [_EXAMPLE_SCHEMA]}
            )
        self._format = next((f for f in FORMATS if f.marker in prompt), HERMES)
        self.explains_format = self._format.marker in prompt


def _read(call_format: CallFormat, text: str, tools: Parameters) -> _Parts:
    """Read a reply from left to right, so that a tag inside thinking or an argument is text."""
    scanner, tags = Scanner(text), re.compile(f"{THINK}|{call_format.tags}")
    content: list[str] = []
    thinking: list[str] = []
    calls: list[ToolCall] = []
    has_content = False
    while True:
        if not has_content and call_format.is_untagged_call(scanner, tools):
            calls += call_format.read(scanner, tools)
            continue
        tag = tags.search(text, scanner.position)
        content.append(text[scanner.position : tag.start() if tag else None])
        has_content |= bool(content[-1].strip())
        if tag is None:
            return "".join(content), "".join(thinking), calls
        if tag[0] == THINK:
            end = text.find(THINK_END, tag.end())
            thinking.append(text[tag.end() : end if end >= 0 else None])
            if calls and re.search(call_format.tags, thinking[-1]):
                # An argument that holds closing tags and then <think> would hide its own rest.
                raise MalformedCallError("thinking that follows a call holds a call's tags")
            scanner.position = end + len(THINK_END) if end >= 0 else len(text)
        else:
            scanner.position = tag.start()
            calls += call_format.read(scanner, tools)


def _text_beside_example(read: Callable[..., _Parts], text: str) -> str | None:
    """Return the content of `text` if `read` finds exactly the example call in it, or else None."""
    try:
        content, _, calls = read(text, tools=parameters_of([_EXAMPLE_SCHEMA]))
    except MalformedCallError:
        return None
    return content.strip() if calls == [EXAMPLE_CALL] else None
