"""GLM-4.5's format: the tool's name, then a key tag and a value tag for each argument."""

from megatron_fp4.chat.tool_calls.calls import CallFormat, Parameters, ToolCall, text_call
from megatron_fp4.chat.tool_calls.scanner import Scanner


def _read(scanner: Scanner, tools: Parameters) -> list[ToolCall]:
    scanner.expect("<tool_call>")
    name = scanner.expect(r"[^\s<{]+", "the tool's name")[0]
    texts = []
    while key := scanner.take("<arg_key>([^<]+)</arg_key>"):
        scanner.expect("<arg_value>")
        texts.append((key[1].strip(), scanner.until("</arg_value>", "<arg_key>", "<arg_value>")))
    scanner.expect("</tool_call>", "<arg_key> or </tool_call>")
    return [text_call(name, texts, tools)]


GLM4 = CallFormat(
    marker="<arg_key>",
    tags="</?(?:tool_call|arg_key|arg_value)>",
    read=_read,
    example="<tool_call>tool_name\n<arg_key>argument_name</arg_key>\n"
    "<arg_value>value</arg_value>\n</tool_call>",
)
