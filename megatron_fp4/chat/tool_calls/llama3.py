"""Llama 3's format: the whole reply is a JSON call, after an optional `<|python_tag|>`."""

from megatron_fp4.chat.tool_calls.calls import (
    EXAMPLE_JSON,
    CallFormat,
    Parameters,
    ToolCall,
    json_calls,
    starts_json_call,
)
from megatron_fp4.chat.tool_calls.scanner import Scanner

_TAG = r"<\|python_tag\|>"


def _read(scanner: Scanner, tools: Parameters) -> list[ToolCall]:
    scanner.take(_TAG)
    calls = json_calls(scanner.json())
    while scanner.take(r";?\s*(?=\{)"):  # The model parts several calls by semicolons or lines.
        calls += json_calls(scanner.json())
    scanner.expect(r"\Z", "the end of the reply")
    return calls


LLAMA3 = CallFormat(
    marker="<|python_tag|>",
    tags=_TAG,
    read=_read,
    example=EXAMPLE_JSON.replace("arguments", "parameters"),
    is_untagged_call=starts_json_call,
)
