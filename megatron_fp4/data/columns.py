"""Finds the prompt, the gold answer and the other fields among a row's columns.

The default column names cover GSM8K, Alpaca, verl, DAPO and slime. In each tuple of names below,
the first one that a row has wins.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from megatron_fp4.chat import Message
from megatron_fp4.config.data import DataConfig
from megatron_fp4.data.cells import (
    MEDIA_KEYS,
    RowError,
    as_conversation,
    as_text,
    as_token_ids,
    holds_messages,
    is_empty,
    parse_nested,
    refuse_media,
)
from megatron_fp4.data.formats import Row
from megatron_fp4.data.formats.shapes import Shape, without_padding

_VERL_ANSWER_KEY = "reward_model.ground_truth"
_PLAIN_ANSWER_KEYS = (_VERL_ANSWER_KEY, "ground_truth", "answer", "label")
_FINAL_ANSWER_KEYS = ("final_answer", "expected_answer")
_SOLUTION_KEYS = ("solution", "target")
PROMPT_KEYS = ("prompt", "messages", "question", "problem", "query", "input", "instruction")
ANSWER_KEYS = (*_PLAIN_ANSWER_KEYS, *_FINAL_ANSWER_KEYS, *_SOLUTION_KEYS)
RESPONSE_KEYS = (
    "completion",
    *_PLAIN_ANSWER_KEYS,
    *_SOLUTION_KEYS,
    "response",
    "output",
    *_FINAL_ANSWER_KEYS,
)
_EXTRA_KEYS = ("extra_info", "metadata")
_GSM8K_RESULT = re.compile(r"(?:^|\s)####(?!#)([^\n]*)$")
_NUMBER = re.compile(r"[-+]?\$?[\d.,/]*\d")
_FIGURE = re.compile(r"[-+(]?[$€£¥]?[\d.,\s]+[%)$€£¥]?|[-–—]")
_TOTALS_LABEL = re.compile(
    r"(?i)((grand |sub-?)?total(s|e|es)?|sum|summe|gesamt(ergebnis)?|total général|totaal"
    r"|итого?|合[计計]|总计)\s*:?"
)

KeyPath = tuple[str, ...]
"""A column, followed by the keys or list indices that lead into its cell."""
RawPrompt = str | list[Message] | tuple[int, ...]
"""A prompt as the row gives it: text, a list of messages, or a tuple of token ids."""

EMPTY_PROMPT: Message = {"role": "user", "content": ""}
"""The message that stands in for a prompt which an environment will write."""


class EpisodeDataConfig(DataConfig):
    """The data settings of a run with episodes, whose environment may write a row's prompt."""

    needs_prompts: bool


@dataclass(slots=True)
class ParsedRow:
    """The fields of one row, before the chat template is applied.

    Attributes:
        reply: the assistant message that was removed from the end of the prompt, if any.
        template_args: the row's own arguments for the chat template, including its tools.
        answer: the gold answer for a built-in reward.
        ground_truth: the gold answer for a user's reward function.
    """

    prompt: RawPrompt
    reply: Message | None
    template_args: dict[str, Any]
    answer: Any
    ground_truth: Any


def has_prompt_column(names: list[str], config: DataConfig) -> bool:
    """Return whether one of these column names would be read as the prompt."""
    return _find_key(names, config.prompt_key, (*PROMPT_KEYS, "prompt_ids")) is not None


class ColumnMap:
    """Maps each field to its column, for all rows whose top-level keys are `columns`.

    Attributes:
        prompt_key, answer_key, response_key: where each field is, or None if no column has it.
        unused: the columns that go into neither the prompt nor the gold answer.
    """

    def __init__(
        self, columns: tuple[str, ...], config: DataConfig, shapes: dict[str, Shape]
    ) -> None:
        self._columns = columns
        self._config = config
        self._shapes = shapes
        self._prompt_optional = isinstance(config, EpisodeDataConfig) and not config.needs_prompts
        self.prompt_key = _find_key(columns, config.prompt_key, PROMPT_KEYS)
        self.answer_key = _find_key(columns, config.answer_key, ANSWER_KEYS)
        self.response_key = _find_key(columns, config.response_key, RESPONSE_KEYS)
        # In Alpaca's format, the prompt is `instruction` followed by `input`.
        is_alpaca = not config.prompt_key and self.prompt_key == _find_key(columns, "input", ())
        self._instruction_key = _find_key(columns, "instruction", ()) if is_alpaca else None
        self._tools_key = _find_key(columns, "tools", ())
        self._kwargs_key = _find_key(columns, "chat_template_kwargs", ())
        self._source_key = _find_key(columns, "data_source", ())
        self._extra_key = _find_key(columns, None, _EXTRA_KEYS)
        self._media_columns = [column for column in columns if normalize_name(column) in MEDIA_KEYS]
        self._is_verl = normalize_name(".".join(self.answer_key or ())) == _VERL_ANSWER_KEY

        fields = (self.prompt_key, self.answer_key, self._source_key, self._extra_key)
        known = (*fields, ("prompt_ids",))
        self._other_columns = [column for column in columns if (column,) not in known]
        used = (*known, self._instruction_key, self._kwargs_key)
        used_columns = {key[0] for key in used if key}
        self.unused = [column for column in columns if column not in used_columns]

    def parse(self, row: Row, vocab_size: int, need_answer: bool) -> ParsedRow:
        """Validate `row` and return its fields. Raise `RowError` if it cannot be used."""
        for column in self._media_columns:
            refuse_media(normalize_name(column), row[column])
        prompt: RawPrompt
        if row.get("prompt_ids") is None or (self._config.prompt_key and self.prompt_key):
            prompt, reply = self._read_prompt(row)
        else:
            prompt, reply = as_token_ids(row["prompt_ids"], vocab_size), None

        if self.answer_key or self._config.answer_key:
            stored = _get(row, self.answer_key)
        else:
            stored = reply and reply["content"]
        answer, ground_truth = _gold_answers(stored)
        if answer is None and need_answer:
            raise self._missing_error("gold answer", "answer_key", self.answer_key)
        template_args = self._read_template_args(row) if self._tools_key or self._kwargs_key else {}
        return ParsedRow(
            prompt, reply, template_args, answer, stored if self._is_verl else ground_truth
        )

    def response(self, row: Row, parsed: ParsedRow) -> list[Message]:
        """Return the messages that follow the prompt, which `sft` trains on."""
        if parsed.reply and not self._config.response_key:
            return [parsed.reply]
        value = self._unpadded(row, self.response_key)
        if isinstance(value, list | dict) and not holds_messages(value):
            return []  # These are gold answers or test cases, not the text of a response.
        if messages := as_conversation(value):
            return messages
        text = as_text(value)
        return [{"role": "assistant", "content": text}] if text else []

    def is_totals_row(self, row: Row) -> bool:
        """Return whether the row has only a label such as `Total`, followed by numbers."""
        if len(row) < 2 or any(isinstance(cell, list | dict) for cell in row.values()):
            return False
        cells = [str(cell).strip() for cell in row.values() if not is_empty(cell)]
        is_labelled = bool(cells and _TOTALS_LABEL.fullmatch(cells[0]))
        return is_labelled and all(map(_FIGURE.fullmatch, cells[1:]))

    def data_source(self, row: Row) -> str | None:
        return as_text(_get(row, self._source_key))

    def extra_info(self, row: Row) -> dict[str, Any]:
        """Return the row's `extra_info` object or, if it has none, its other columns."""
        extra_info = _get(row, self._extra_key)
        if isinstance(extra_info, dict):
            return extra_info
        # An `extra_info` cell that is not an object is passed on as one more column.
        own = self._extra_key if self._extra_key and extra_info else ()
        return {column: row[column] for column in (*self._other_columns, *own)}

    def has_text_prompt(self, row: Row) -> bool:
        return not is_empty(_get(row, self.prompt_key))

    def without_prompt(self, row: Row) -> Row:
        """Return the row without its prompt column. A prompt nested in a column stays."""
        prompt_keys = (self.prompt_key, ("prompt_ids",))
        return {column: value for column, value in row.items() if (column,) not in prompt_keys}

    def _read_prompt(self, row: Row) -> tuple[str | list[Message], Message | None]:
        """Return the prompt, and the assistant message removed from its end, if there was one."""
        value = self._unpadded(row, self.prompt_key)
        messages = as_conversation(value, last_may_be_empty=self._prompt_optional)
        if messages is None:
            instruction = as_text(_get(row, self._instruction_key))
            if text := "\n\n".join(filter(None, (instruction, as_text(value)))):
                return text, None
        elif messages:
            is_reply = messages[-1]["role"] == "assistant"
            reply = messages.pop() if is_reply and not self._config.continue_final_message else None
            if messages:
                return messages, reply
        if self._prompt_optional and (self.prompt_key or not self._config.prompt_key):
            return [dict(EMPTY_PROMPT)], None
        raise self._missing_error("prompt", "prompt_key", self.prompt_key)

    def _read_template_args(self, row: Row) -> dict[str, Any]:
        arguments = {}
        if not is_empty(given := parse_nested(self._unpadded(row, self._kwargs_key))):
            if not isinstance(given, dict) or "chat_template" in given:
                raise RowError("write chat_template_kwargs as an object of template variables.")
            arguments = {name: value for name, value in given.items() if value is not None}
        if not is_empty(tools := parse_nested(self._unpadded(row, self._tools_key))):
            tools = list(map(parse_nested, tools)) if isinstance(tools, list) else [tools]
            # A template needs tool schemas. A column of tool names is reported as unused.
            if all(isinstance(tool, dict) for tool in tools):
                arguments["tools"] = tools
        return arguments

    def _unpadded(self, row: Row, key: KeyPath | None) -> Any:
        """Return the value at `key` for the chat template, which must not see Parquet's padding."""
        if key and (shape := self._shapes.get(key[0])):
            row = {key[0]: without_padding(row[key[0]], shape)}
        return _get(row, key)

    def _missing_error(self, what: str, setting: str, key: KeyPath | None) -> RowError:
        if key:
            return RowError(
                f"no {what} in {'.'.join(key)!r}. Fill it in, remove the row, "
                f"or set data.{setting} to another key."
            )
        configured = getattr(self._config, setting)
        return RowError(
            f"no {what}{f' under {configured!r}' if configured else ''} among the keys "
            f"{list(self._columns)}. Set data.{setting} to the key that holds it."
        )


def _find_key(
    columns: Iterable[str], configured: str | None, defaults: Iterable[str]
) -> KeyPath | None:
    """Find the configured dotted key or, if none is set, the first default that is present."""
    spellings = {normalize_name(column): column for column in columns} | {c: c for c in columns}
    for key in [configured] if configured else defaults:
        # Try the whole key first: a CSV may have a column named `reward_model.ground_truth`.
        for head, *rest in ([key], key.split(".")):
            if column := spellings.get(head) or spellings.get(normalize_name(head)):
                return (column, *rest)
    return None


def normalize_name(name: str) -> str:
    """Spell a column's name like the default keys: `Final Answer` becomes `final_answer`."""
    return name.strip().lower().replace(" ", "_")


def _get(row: Row, key: KeyPath | None) -> Any:
    """Return the value at `key`, or None. Cells of JSON text are parsed on the way."""
    if key is None:
        return None
    if len(key) == 1:
        return row[key[0]]
    value: Any = row
    for part in key:
        if isinstance(value, dict) or isinstance(value := parse_nested(value), dict):
            value = value.get(part)
        elif isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            return None
    return value


def _gold_answers(stored: Any) -> tuple[Any, Any]:
    """Return the gold answer for a built-in reward, and the one for a user's reward function.

    A GSM8K solution ends in `#### RESULT`, and both get that result. A user's gold answer may be
    code, in which `####` starts a comment, so it is cut down only if the result is a number.
    """
    if isinstance(stored, list | dict):
        return stored, stored
    if (text := as_text(stored)) is None:
        return None, None
    result_line = "####" in text and _GSM8K_RESULT.search(text.strip())
    if not result_line:
        return text.strip(), text
    result = result_line[1].strip()
    return result or None, result if _NUMBER.fullmatch(result) else text
