"""Reads a reply by a tokenizer's `response_template`, in which transformers describes a format.

transformers compiles the template and decodes each field. Its own parser is not used, because it
skips whatever it cannot match: a damaged call would lose an argument, or vanish. It also searches
the rest of the reply again for each field and each unclosed tag.
"""

import re
from collections.abc import Iterator
from typing import Any

from megatron_fp4.chat.tool_calls.calls import (
    Parameters,
    ToolCall,
    declared_types,
    json_calls,
    typed_value,
)
from megatron_fp4.chat.tool_calls.scanner import (
    MalformedCallError,
    checked_json,
    parse_json,
    unique_keys,
)

CALLS_FIELD = "tool_calls"
_TAG = re.compile(r"(?<!\?P)</?[^\s<>()\[\]?*+]+>|\[/?[A-Z_]{3,}\]")
_BETWEEN_ARGUMENTS = re.compile(r"[\s,;]+|(</[^<>]*>)")


class ResponseTemplate:
    """A tokenizer's description of its replies. `ValueError` says that `spec` cannot be used."""

    def __init__(self, spec: dict[str, Any]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self._template = load_response_template(spec)
        self._calls = calls = self._template.fields[CALLS_FIELD]
        if calls.open_re is None or calls.content == "kv-lines":
            raise ValueError("its calls need an opening, and arguments in JSON or in tags")
        self._call_tags = _tags_in(calls.open_re) | _tags_in(calls.close_re)
        self._argument = re.compile(calls.content_args.get("tag_pattern", ""), re.DOTALL)
        self.has_thinking = bool(self._template.fields.keys() - {"content", CALLS_FIELD})

    def delimits_calls(self, token: str) -> bool:
        """Return whether the patterns of a call mention `token`, as Llama's do its stop token."""
        return token in self._call_tags

    def reply_start(self, context: str) -> str:
        """Return the part of the assistant's message that `context` already holds."""
        has_anchor = self._template.start_anchor_re.search(context)
        return self._template.truncate_past_last_anchor(context) if has_anchor else ""

    def read(self, text: str, ending: str, tools: Parameters) -> tuple[str, str, list[ToolCall]]:
        """Return the content, the thinking and the calls. `ending` is a stop token's text."""
        content: list[str] = []
        thinking: list[str] = []
        calls: list[ToolCall] = []
        for field, opening, body, closing in self._regions(text + ending):
            if field is self._calls:
                calls += self._read_calls(opening, body, closing, tools)
                continue
            is_content, body = field is None or field.name == "content", body.removesuffix(ending)
            (content if is_content else thinking).append(body)
            if (is_content or calls) and (stray := [t for t in self._call_tags if t in body]):
                raise MalformedCallError(f"{min(stray)} stands outside a complete call")
        return "".join(content), "".join(thinking), calls

    def _regions(self, text: str) -> Iterator[tuple[Any, Any, str, Any]]:
        """Yield `(field, opening match, body, closing match)`. Text between fields has no field."""
        fields = [field for field in self._template.fields.values() if field.open_re]
        openings = {field.name: field.open_re.search(text) for field in fields}
        position = 0
        while found := [(openings[f.name], f) for f in fields if openings[f.name]]:
            opening, field = min(found, key=lambda pair: (pair[0].start(), -pair[0].end()))
            closing = field.close_re and field.close_re.search(text, opening.end())
            start, end = closing.span() if closing else (len(text), len(text))
            yield None, None, text[position : opening.start()], None
            yield field, opening, text[opening.end() : start], closing
            if end == position:  # An empty field would match here for ever.
                openings[field.name] = None
            position = end
            # A field's next opening is searched for only once the reader has passed the last one.
            for other in fields:
                if (last := openings[other.name]) and last.start() < position:
                    openings[other.name] = other.open_re.search(text, position)
        yield None, None, text[position:], None

    def _read_calls(
        self, opening: Any, body: str, closing: Any, tools: Parameters
    ) -> list[ToolCall]:
        from transformers.utils.chat_parsing.content_parsers import process_field

        field, texts = self._calls, {}
        if field.close_re and not closing:
            raise MalformedCallError("it is not closed")
        if field.content == "xml-inline":
            texts = _argument_texts(body, self._argument)
        elif field.content == "json" and not field.content_args:
            parse_json(body)  # The json module alone would keep the last of two equal keys.
        captures = {name: text for name, text in opening.groupdict().items() if text is not None}
        try:
            value = checked_json(process_field(body, field, captures))
        except (ValueError, KeyError, RecursionError):
            raise MalformedCallError("its name or its arguments cannot be read") from None
        items = value if isinstance(value, list) else [value]
        calls = json_calls([i.get("function", i) if isinstance(i, dict) else i for i in items])
        for function in (call["function"] for call in calls):
            arguments, schemas = function["arguments"], tools.get(function["name"], {})
            for key in texts.keys() & arguments.keys():
                if isinstance(arguments[key], str):
                    arguments[key] = typed_value(arguments[key], schemas.get(key))
                elif declared_types(schemas.get(key)) == {"string"}:
                    arguments[key] = texts[key]  # The template has decoded a string such as 1.50.
        return calls


def _tags_in(pattern: Any) -> set[str]:
    """Return the literal tags in a compiled regular expression, which may be None."""
    return set(_TAG.findall(pattern.pattern.replace("\\", ""))) if pattern else set()


def _argument_texts(body: str, pattern: re.Pattern[str]) -> dict[str, str]:
    """Return each argument's text, after checking that the arguments make up all of `body`."""
    position, texts, own_tags = 0, [], _tags_in(pattern)
    while position < len(body):
        if (argument := pattern.match(body, position)) and argument.end() > position:
            if pattern.search(body, argument.start("value"), argument.end()):
                raise MalformedCallError(f"the argument {argument['key'][:40]!r} is not closed")
            texts.append((argument["key"], argument["value"]))
            position = argument.end()
        elif (between := _BETWEEN_ARGUMENTS.match(body, position)) and between[1] not in own_tags:
            position = between.end()
        else:
            raise MalformedCallError(f"no argument can be read at {body[position:][:20]!r}")
    return unique_keys(texts)
