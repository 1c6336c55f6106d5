"""Finds the prompt, the gold answer and the rest in a row, whichever trainer it was made for."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from megatron_fp4.config.data import DataConfig
from megatron_fp4.data.formats.text import Row
from megatron_fp4.data.values import (
    MEDIA_KEYS,
    Message,
    RowError,
    as_conversation,
    as_text,
    as_token_ids,
    holds_messages,
    is_empty,
    refuse_media,
    unpack,
    without_nulls,
)

_VERL_GOLD = "reward_model.ground_truth"
_WRITTEN_ANSWERS = (_VERL_GOLD, "ground_truth", "answer", "label")
_FINAL_ANSWERS = ("final_answer", "expected_answer")
_SOLUTIONS = ("solution", "target")
PROMPT_KEYS = ("prompt", "messages", "question", "problem", "query", "input", "instruction")
ANSWER_KEYS = (*_WRITTEN_ANSWERS, *_FINAL_ANSWERS, *_SOLUTIONS)
RESPONSE_KEYS = (
    "completion",
    *_WRITTEN_ANSWERS,
    *_SOLUTIONS,
    "response",
    "output",
    *_FINAL_ANSWERS,
)
_EXTRA_KEYS = ("extra_info", "metadata")
_GSM8K_RESULT = re.compile(r"(?:^|\s)####(?!#)([^\n]*)$")
_NUMBER = re.compile(r"[-+]?\$?[\d.,/]*\d")

Key = tuple[str, ...]
RawPrompt = str | list[Message] | tuple[int, ...]
"""Text, a conversation, or token ids."""

EMPTY_PROMPT: Message = {"role": "user", "content": ""}


class AgentData(DataConfig):
    """The settings for an agent's rows. They need no prompt if an environment may write it."""

    needs_prompts: bool


@dataclass(slots=True)
class Example:
    """What one row says, before any template.

    `reply` is the assistant message that was taken off the end of a conversation. `answer` is
    the gold answer for a built-in reward, and `ground_truth` the one for a user's.
    """

    prompt: RawPrompt
    reply: Message | None
    template_args: dict[str, Any]
    answer: Any
    ground_truth: Any


def is_header(names: list[str], config: DataConfig) -> bool:
    """Whether these column names include one for the prompt."""
    return _find(names, config.prompt_key, (*PROMPT_KEYS, "prompt_ids")) is not None


class Layout:
    """Where rows with the top-level keys `columns` keep each field."""

    def __init__(self, columns: tuple[str, ...], config: DataConfig, is_padded: bool) -> None:
        self._columns = columns
        self._config = config
        self._is_padded = is_padded
        self._is_open = isinstance(config, AgentData) and not config.needs_prompts
        self.prompt_key = _find(columns, config.prompt_key, PROMPT_KEYS)
        self.answer_key = _find(columns, config.answer_key, ANSWER_KEYS)
        self.response_key = _find(columns, config.response_key, RESPONSE_KEYS)
        # In Alpaca's layout, `input` is only what the instruction is applied to.
        is_alpaca = not config.prompt_key and self.prompt_key == _find(columns, "input", ())
        self._instruction = _find(columns, "instruction", ()) if is_alpaca else None
        self._tools = _find(columns, "tools", ())
        self._template_args = _find(columns, "chat_template_kwargs", ())
        self._source = _find(columns, "data_source", ())
        self._extra = _find(columns, None, _EXTRA_KEYS)
        self._media = [column for column in columns if fold(column) in MEDIA_KEYS]
        self._is_verl = fold(".".join(self.answer_key or ())) == _VERL_GOLD

        known = (self.prompt_key, self.answer_key, self._source, self._extra, ("prompt_ids",))
        self._spare = [column for column in columns if (column,) not in known]
        used = (*known, self._instruction, self._template_args)
        heads = {key[0] for key in used if key}
        self.unused = [column for column in columns if column not in heads]

    def read(self, row: Row, vocab_size: int, need_answer: bool) -> Example:
        """Check `row`, and find its prompt and its gold answer."""
        for column in self._media:
            refuse_media(fold(column), row[column])
        prompt: RawPrompt
        if row.get("prompt_ids") is None or (self._config.prompt_key and self.prompt_key):
            prompt, reply = self._read_prompt(row)
        else:
            prompt, reply = as_token_ids(row["prompt_ids"], vocab_size), None

        if self.answer_key or self._config.answer_key:
            written = _get(row, self.answer_key)
        else:
            written = reply and reply["content"]
        answer, ground_truth = _golds(written)
        if answer is None and need_answer:
            raise self._missing("gold answer", "answer_key", self.answer_key)
        template_args = self._read_template_args(row) if self._tools or self._template_args else {}
        return Example(
            prompt, reply, template_args, answer, written if self._is_verl else ground_truth
        )

    def response(self, row: Row, example: Example) -> list[Message]:
        """The messages that follow the prompt, for `sft` to teach."""
        if example.reply and not self._config.response_key:
            return [example.reply]
        value = _get(row, self.response_key)
        if isinstance(value, list | dict) and not holds_messages(value):
            return []  # Gold answers or test cases, which are no text to teach.
        if messages := as_conversation(value, self._is_padded):
            return messages
        text = as_text(value)
        return [{"role": "assistant", "content": text}] if text else []

    def data_source(self, row: Row) -> str | None:
        return as_text(_get(row, self._source))

    def extra_info(self, row: Row) -> dict[str, Any]:
        """The row's own `extra_info`, or else its other columns."""
        extra_info = _get(row, self._extra)
        if isinstance(extra_info, dict):
            return extra_info
        spare = [*self._spare, *self._extra] if self._extra and extra_info else self._spare
        return {column: row[column] for column in spare}

    def has_text_prompt(self, row: Row) -> bool:
        return not is_empty(_get(row, self.prompt_key))

    def without_prompt(self, row: Row) -> Row:
        """The row without the column that holds nothing but its prompt."""
        prompt_keys = (self.prompt_key, ("prompt_ids",))
        return {column: value for column, value in row.items() if (column,) not in prompt_keys}

    def _read_prompt(self, row: Row) -> tuple[str | list[Message], Message | None]:
        """The prompt and, if it is a finished conversation, the last reply taken off it."""
        value = _get(row, self.prompt_key)
        if (messages := as_conversation(value, self._is_padded, is_open=self._is_open)) is not None:
            has_reply = messages and messages[-1]["role"] == "assistant"
            reply = (
                messages.pop() if has_reply and not self._config.continue_final_message else None
            )
            if messages:
                return messages, reply
        elif parts := list(filter(None, (as_text(_get(row, self._instruction)), as_text(value)))):
            return "\n\n".join(parts), None
        if self._is_open and (self.prompt_key or not self._config.prompt_key):
            return [dict(EMPTY_PROMPT)], None
        raise self._missing("prompt", "prompt_key", self.prompt_key)

    def _read_template_args(self, row: Row) -> dict[str, Any]:
        arguments = {}
        if self._template_args and not is_empty(given := unpack(_get(row, self._template_args))):
            if not isinstance(given, dict) or "chat_template" in given:
                raise RowError("write chat_template_kwargs as an object of template variables.")
            arguments = {name: value for name, value in given.items() if value is not None}
        if self._tools and not is_empty(tools := unpack(_get(row, self._tools))):
            tools = list(map(unpack, tools)) if isinstance(tools, list) else [tools]
            # A column of mere names is no input for a template, and is reported as unused.
            if all(isinstance(tool, dict) for tool in tools):
                arguments["tools"] = tools
        return without_nulls(arguments) if self._is_padded and arguments else arguments

    def _missing(self, what: str, setting: str, key: Key | None) -> RowError:
        if key:
            return RowError(
                f"no {what} in {'.'.join(key)!r}. Fill it in, remove the row, "
                f"or set data.{setting} to another key."
            )
        wanted = getattr(self._config, setting)
        return RowError(
            f"no {what}{f' under {wanted!r}' if wanted else ''} among the keys "
            f"{list(self._columns)}. Set data.{setting} to the key that holds it."
        )


def _find(columns: Iterable[str], chosen: str | None, usual: Iterable[str]) -> Key | None:
    """The path of the chosen key, or else of the first usual one that `columns` has."""
    spellings = {fold(column): column for column in columns} | {c: c for c in columns}
    for key in [chosen] if chosen else usual:
        # A flat file may have a column whose name holds the dots.
        for head, *rest in ([key], key.split(".")):
            if column := spellings.get(head) or spellings.get(fold(head)):
                return (column, *rest)
    return None


def fold(name: str) -> str:
    """A column's name as the usual keys are spelled."""
    return name.strip().lower().replace(" ", "_")


def _get(row: Row, key: Key | None) -> Any:
    if key is None:
        return None
    if len(key) == 1:
        return row[key[0]]
    value: Any = row
    for part in key:
        if isinstance(value, dict) or isinstance(value := unpack(value), dict):
            value = value.get(part)
        elif isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            return None
    return value


def _golds(written: Any) -> tuple[Any, Any]:
    """The gold answer for a built-in reward and for a user's.

    Both get the result that closes a GSM8K solution. A user's gold may be code, in which `####`
    is a comment, so it is cut only before a number.
    """
    if isinstance(written, list | dict):
        return written, written
    if (text := as_text(written)) is None:
        return None, None
    closing = "####" in text and _GSM8K_RESULT.search(text.strip())
    if not closing:
        return text.strip(), text
    result = closing[1].strip()
    return result or None, result if _NUMBER.fullmatch(result) else text
