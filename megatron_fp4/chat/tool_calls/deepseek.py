"""DeepSeek's format, which R1's distillations into Qwen and Llama use: a name, and then JSON.

V3 and R1 write `function` before the name, and put the JSON in a code fence. V3.1 does neither.
"""

from megatron_fp4.chat.tool_calls.calls import CallFormat, Parameters, ToolCall, json_calls
from megatron_fp4.chat.tool_calls.scanner import Scanner

_BEGIN_ALL, _END_ALL = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_BEGIN, _SEPARATOR, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_NAME = r"[^\s<`{]+"


def _read(scanner: Scanner, tools: Parameters) -> list[ToolCall]:
    scanner.take(_BEGIN_ALL)
    scanner.expect(_BEGIN)
    fenced = scanner.take(rf"function{_SEPARATOR}({_NAME})\s*```(?:json)?")
    name = (fenced or scanner.expect(f"({_NAME}){_SEPARATOR}", "the tool's name"))[1]
    calls = json_calls({"name": name, "arguments": scanner.json()})
    if fenced:
        scanner.expect("```")
    scanner.expect(_END)
    scanner.take(_END_ALL)
    return calls


DEEPSEEK = CallFormat(
    marker=_BEGIN,
    tags="|".join([_BEGIN_ALL, _END_ALL, _BEGIN, _SEPARATOR, _END]),
    read=_read,
    example=f"{_BEGIN_ALL}{_BEGIN}function{_SEPARATOR}tool_name\n"
    f'```json\n{{"argument_name": "value"}}\n```{_END}{_END_ALL}',
)
