"""Granite 3's format: a JSON list of calls after `<|tool_call|>`.

The model also writes the tag as `<tool_call>`, or leaves it out, so all three are accepted.
"""

from functools import partial

from megatron_fp4.chat.tool_calls.calls import (
    EXAMPLE_JSON,
    JSON_CALL_START,
    CallFormat,
    Parameters,
    ToolCall,
    json_calls,
    starts_json_call,
)
from megatron_fp4.chat.tool_calls.scanner import Scanner

_OPENING = r"<\|?tool_call\|?>"


def _read(scanner: Scanner, tools: Parameters) -> list[ToolCall]:
    scanner.expect(rf"{_OPENING}|(?=\[)", "<|tool_call|>")
    calls = json_calls(scanner.json())
    scanner.expect(rf"</tool_call>|(?={_OPENING})|\Z", "the end of the reply")
    return calls


GRANITE = CallFormat(
    marker="<|tool_call|>",
    tags=f"{_OPENING}|</tool_call>|{JSON_CALL_START}",
    read=_read,
    example=f"<|tool_call|>[{EXAMPLE_JSON}]",
    is_untagged_call=partial(starts_json_call, opening=r"\["),
)
