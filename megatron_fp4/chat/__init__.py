"""The tokenizer, its chat template, and the parsing of replies."""

from megatron_fp4.chat.loading import load_tokenizer
from megatron_fp4.chat.replies import ParsedReply, ReplyParser
from megatron_fp4.chat.tokenizer import Message, Tokenizer
from megatron_fp4.chat.tool_calls.calls import ToolCall
from megatron_fp4.chat.turns import TurnTemplate

__all__ = [
    "Message",
    "ParsedReply",
    "ReplyParser",
    "Tokenizer",
    "ToolCall",
    "TurnTemplate",
    "load_tokenizer",
]
