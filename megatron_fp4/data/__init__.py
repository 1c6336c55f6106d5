"""Prompt files, chat templates, tokenizers and the built-in tasks."""

from megatron_fp4.data.formats.jsonl import read_jsonl
from megatron_fp4.data.prompts import Prompt, PromptSet
from megatron_fp4.data.stream import PromptStream
from megatron_fp4.data.summary import DataSummary
from megatron_fp4.data.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "DataSummary",
    "Prompt",
    "PromptSet",
    "PromptStream",
    "Tokenizer",
    "load_tokenizer",
    "read_jsonl",
]
