"""Reads data sets from files and the Hugging Face Hub, and turns their rows into prompts."""

from megatron_fp4.data.columns import EMPTY_PROMPT, EpisodeDataConfig
from megatron_fp4.data.formats.jsonl import read_jsonl
from megatron_fp4.data.prompts import Prompt, PromptSet
from megatron_fp4.data.stream import PromptStream
from megatron_fp4.data.summary import DataSummary

__all__ = [
    "EMPTY_PROMPT",
    "DataSummary",
    "EpisodeDataConfig",
    "Prompt",
    "PromptSet",
    "PromptStream",
    "read_jsonl",
]
