"""The Hermes format, which Qwen2.5 and Qwen3 use: one JSON object in each pair of tags."""

from megatron_fp4.chat.tool_calls.calls import (
    EXAMPLE_JSON,
    CallFormat,
    Parameters,
    ToolCall,
    json_calls,
)
from megatron_fp4.chat.tool_calls.scanner import Scanner


def _read(scanner: Scanner, tools: Parameters) -> list[ToolCall]:
    scanner.expect("<tool_call>")
    calls = json_calls(scanner.json())
    # Complete JSON needs no closing tag, unless other text follows that may belong to the call.
    scanner.expect(r"</tool_call>|(?=<tool_call>)|\Z", "</tool_call>")
    return calls


HERMES = CallFormat(
    marker="<tool_call>",
    tags="</?tool_call>",
    read=_read,
    example=f"<tool_call>\n{EXAMPLE_JSON}\n</tool_call>",
)
