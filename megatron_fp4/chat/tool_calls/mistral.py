"""Mistral's format, which Mixtral uses: a JSON list of calls after `[TOOL_CALLS]`."""

from megatron_fp4.chat.tool_calls.calls import (
    EXAMPLE_JSON,
    JSON_CALL_START,
    CallFormat,
    Parameters,
    ToolCall,
    json_calls,
)
from megatron_fp4.chat.tool_calls.scanner import Scanner

_TAG = r"\[TOOL_CALLS\]"


def _read(scanner: Scanner, tools: Parameters) -> list[ToolCall]:
    scanner.expect(_TAG, "[TOOL_CALLS]")
    calls = json_calls(scanner.json())
    scanner.expect(rf"(?={_TAG})|\Z", "the end of the reply")
    return calls


MISTRAL = CallFormat(
    marker="[TOOL_CALLS]",
    tags=f"{_TAG}|{JSON_CALL_START}",
    read=_read,
    example=f"[TOOL_CALLS] [{EXAMPLE_JSON}]",
)
