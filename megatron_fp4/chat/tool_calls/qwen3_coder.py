"""The format of Qwen3-Coder and Qwen3.5: a function tag around a tag for each argument."""

from megatron_fp4.chat.tool_calls.calls import CallFormat, Parameters, ToolCall, text_call
from megatron_fp4.chat.tool_calls.scanner import MalformedCallError, Scanner


def _read(scanner: Scanner, tools: Parameters) -> list[ToolCall]:
    scanner.take("<tool_call>")  # The function's own tags delimit the call without these.
    name = scanner.expect(r"<function=([^\s<>]+)>", "<function=NAME>")[1]
    texts = []
    while key := scanner.take(r"<parameter=([^\n<>]+)>"):
        texts.append((key[1], _without_frame(scanner.until("</parameter>", "<parameter="))))
    scanner.expect("</function>", "<parameter=NAME> or </function>")
    scanner.take("</tool_call>")
    return [text_call(name, texts, tools)]


def _without_frame(text: str) -> str:
    """Remove the newline on each side of a value. All other whitespace belongs to the value."""
    if text.startswith("\n") != text.endswith("\n"):
        raise MalformedCallError("a value needs a newline both before it and after it")
    return text.removeprefix("\n").removesuffix("\n")


QWEN3_CODER = CallFormat(
    marker="<function=",
    tags="</?tool_call>|<(?:function|parameter)=|</(?:function|parameter)>",
    read=_read,
    example="<tool_call>\n<function=tool_name>\n<parameter=argument_name>\nvalue\n"
    "</parameter>\n</function>\n</tool_call>",
)
