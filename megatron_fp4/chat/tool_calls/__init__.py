"""Reads the tool calls in a reply. Each model family's format has a module of its own.

Every reader is strict, and reads its text once. It returns the calls exactly as they were written,
or raises `MalformedCallError`. It never repairs a call by guessing at its arguments.
"""

from megatron_fp4.chat.tool_calls.deepseek import DEEPSEEK
from megatron_fp4.chat.tool_calls.glm4 import GLM4
from megatron_fp4.chat.tool_calls.granite import GRANITE
from megatron_fp4.chat.tool_calls.hermes import HERMES
from megatron_fp4.chat.tool_calls.llama3 import LLAMA3
from megatron_fp4.chat.tool_calls.mistral import MISTRAL
from megatron_fp4.chat.tool_calls.qwen3_coder import QWEN3_CODER

# Hermes comes after the other formats that use its `<tool_call>` tag.
FORMATS = (GLM4, QWEN3_CODER, GRANITE, MISTRAL, DEEPSEEK, HERMES, LLAMA3)
