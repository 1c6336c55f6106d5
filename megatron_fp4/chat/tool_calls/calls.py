"""What all formats share: their description, and the making of a call from its parts."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_fp4.chat.tool_calls.scanner import (
    MalformedCallError,
    Scanner,
    parse_json,
    unique_keys,
)

ToolCall = dict[str, Any]
"""A call in OpenAI's shape: `{"type": "function", "function": {"name": ..., "arguments": {}}}`."""
Parameters = Mapping[str, Mapping[str, Any]]
"""The JSON schema of each parameter, by the tool's name and then by the parameter's."""

_ARGUMENT_KEYS = ("arguments", "parameters")
# Templates that print a value with Jinja's `string` filter write Python's constants.
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_SCHEMA_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


@dataclass(frozen=True)
class CallFormat:
    """One way of writing tool calls.

    marker: text by which a prompt that explains this format is recognised.
    tags: a regular expression for all its tags. Wherever one stands, a call must start.
    read: reads the next call, or the next list of calls.
    example: `EXAMPLE_CALL` in this format.
    is_untagged_call: says whether a reply opens with a call that has no tag.
    """

    marker: str
    tags: str
    read: Callable[[Scanner, Parameters], list[ToolCall]]
    example: str
    is_untagged_call: Callable[[Scanner, Parameters], bool] = lambda *_: False


def tool_call(name: str, arguments: dict[str, Any]) -> ToolCall:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


EXAMPLE_CALL = tool_call("tool_name", {"argument_name": "value"})
EXAMPLE_JSON = '{"name": "tool_name", "arguments": {"argument_name": "value"}}'
# Formats that have only an opening tag list this among their tags, to notice a call that lost it.
JSON_CALL_START = r'\{\s*"name"\s*:\s*"[^"]*"\s*,\s*"arguments"\s*:'


def parameters_of(schemas: Sequence[Mapping[str, Any]]) -> Parameters:
    """Index the tools' JSON schemas. A row's schemas may be incomplete, or of another shape."""

    def field(value: Any, key: str) -> dict[str, Any]:
        return value[key] if isinstance(value, dict) and isinstance(value.get(key), dict) else {}

    functions = (field(schema, "function") or schema for schema in schemas)
    return {str(f.get("name")): field(field(f, "parameters"), "properties") for f in functions}


def json_calls(value: Any) -> list[ToolCall]:
    """Return the calls in `{"name": ..., "arguments": {...}}`, or in a list of such objects."""
    return [_json_call(item) for item in (value if isinstance(value, list) and value else [value])]


def starts_json_call(scanner: Scanner, tools: Parameters, opening: str = "") -> bool:
    """Return whether the JSON object that follows `opening` is a call, and not a final answer.

    Only its first keys are read, so that a call which breaks off later is still recognised.
    """
    start = opening + r"\s*\{\s*"
    named = scanner.peek(start + r'"name"\s*:\s*"([^"]*)"')
    arguments = f'"(?:{"|".join(_ARGUMENT_KEYS)})"'
    keys = rf'"type"\s*:\s*"function"|"name"\s*:\s*"[^"]*"\s*,\s*{arguments}|{arguments}\s*:\s*\{{'
    return bool((named and named[1] in tools) or scanner.peek(f"{start}(?:{keys})"))


def text_call(name: str, texts: list[tuple[str, str]], tools: Parameters) -> ToolCall:
    """Return a call of a format that writes each value as text, and strings without quotes."""
    schemas = tools.get(name, {})
    arguments = unique_keys([(key, typed_value(text, schemas.get(key))) for key, text in texts])
    return tool_call(name, arguments)


def typed_value(text: str, schema: Any) -> Any:
    """Return the value that `text` spells if `schema` allows its type, and else the text itself."""
    try:
        word = text.strip()
        value = _PYTHON_CONSTANTS[word] if word in _PYTHON_CONSTANTS else parse_json(text)
    except MalformedCallError:
        return text
    declared, actual = declared_types(schema), _SCHEMA_TYPES.get(type(value), set())
    return value if actual and (not declared or actual & declared) else text


def declared_types(schema: Any) -> set[str]:
    """Return the JSON types that `schema` allows. The set is empty if it allows any."""
    if not isinstance(schema, dict):
        return set()
    listed = schema.get("type")
    types = set(map(str, listed if isinstance(listed, list) else [listed] if listed else []))
    options = schema["anyOf"] if isinstance(schema.get("anyOf"), list) else []
    types = types.union(*map(declared_types, options)) - {"any"}
    return types | {"null"} if types and schema.get("nullable") else types


def _json_call(call: Any) -> ToolCall:
    fields = dict(call) if isinstance(call, dict) else {}
    name = fields.pop("name", None)
    arguments = fields.pop(next(filter(fields.__contains__, _ARGUMENT_KEYS), ""), None)
    if isinstance(arguments, str) and re.match(r"\s*\{", arguments):
        arguments = parse_json(arguments)  # OpenAI's API writes the arguments as JSON text.
    if not (isinstance(name, str) and isinstance(arguments, dict | None)):
        raise MalformedCallError("it needs a name, and an object of arguments")
    if misplaced := fields.keys() - {"id", "type"}:
        raise MalformedCallError(f"{min(misplaced)[:40]!r} stands outside its arguments")
    return tool_call(name, arguments or {})
