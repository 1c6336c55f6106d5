"""A data set of prompts. Every row is validated when it opens, and tokenised only when used."""

import hashlib
import marshal
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from megatron_fp4.chat import Message, Tokenizer
from megatron_fp4.config.data import DataConfig
from megatron_fp4.data.cells import RowError
from megatron_fp4.data.columns import ColumnMap, ParsedRow, RawPrompt
from megatron_fp4.data.compressed_list import CompressedList
from megatron_fp4.data.formats import MAX_COLUMNS, Row, row_too_wide
from megatron_fp4.data.formats.shapes import has_json, with_json_decoded
from megatron_fp4.data.linter import DatasetLinter
from megatron_fp4.data.rendering import PromptRenderer
from megatron_fp4.data.sources import Table, distinct_names, find_tables, short_name
from megatron_fp4.data.summary import DataSummary
from megatron_fp4.errors import UserError
from megatron_fp4.terminal import warn

SKIP_HINT = "To train without such rows, set data.skip_bad_rows=true."
_SUMMARY_ROWS = 2_000


@dataclass(frozen=True)
class Prompt:
    """One row of a data set, with its prompt rendered and tokenised.

    Attributes:
        index: the row's position in the data set.
        ids, text: the prompt after the chat template, as token ids and as text.
        answer: the gold answer for a built-in reward.
        response: the text of the row's last assistant message or its response column, if any.
        data_source, extra_info: the fields of these names that a verl-style reward receives.
        ground_truth: the gold answer for a user's reward function.
        raw_prompt: the row's own text or messages, or None if it gave token ids.
        messages: the messages that the chat template rendered, or None if it was bypassed.
        template_args: the arguments that the chat template was given.
        row: the whole row, unchanged.
        columns: the row without its prompt column.
        where: the row's file and line, for error messages.
    """

    index: int
    ids: list[int]
    text: str
    answer: Any
    response: str | None
    data_source: str
    extra_info: dict[str, Any]
    ground_truth: Any = field(default=None, compare=False)
    raw_prompt: str | list[Message] | None = field(default=None, compare=False)
    messages: list[Message] | None = field(default=None, compare=False)
    template_args: dict[str, Any] = field(default_factory=dict, compare=False)
    row: Row = field(default_factory=dict, compare=False)
    columns: Row = field(default_factory=dict, compare=False)
    where: str = field(default="", compare=False)


@dataclass(frozen=True)
class RowRecord:
    """A row with its origin and its parsed fields. Unlike a `Prompt`, it is not tokenised."""

    table: Table
    where: str
    row: Row
    column_map: ColumnMap
    parsed: ParsedRow


class PromptSet:
    """The rows of all `sources` in order, as a sequence of `Prompt`.

    Args:
        need_answers: refuse a row that has no gold answer.
        vocab_size: the bound on a row's `prompt_ids`. It defaults to the tokenizer's.

    Attributes:
        name: the data set's name in metrics.
        fingerprint: a SHA-256 of the rows in order, which does not depend on the files' names.
            Checkpoints store it, so that a resumed run notices changed data.
        revisions: the commit of each hub data set, by repository.
    """

    def __init__(
        self,
        sources: Sequence[str],
        config: DataConfig,
        tokenizer: Tokenizer,
        *,
        need_answers: bool = True,
        vocab_size: int | None = None,
    ) -> None:
        if not sources:
            raise UserError("No data is set. Set data.train to a file or to hf:owner/name.")
        self.name = "-".join(dict.fromkeys(map(short_name, sources)))
        self.renderer = PromptRenderer(tokenizer, config)
        self._config = config
        self.vocab_size = vocab_size or tokenizer.vocab_size
        names = distinct_names([*config.train, *config.eval, *sources])
        self._tables = [t for source in sources for t in find_tables(source, names[source], config)]
        self._column_map = lru_cache(maxsize=64)(self._make_column_map)
        self._prompt_hashes = array("q")
        self._digest = hashlib.sha256()
        self._warned_topics: set[object] = set()
        linter = DatasetLinter(config, tokenizer)
        self._rows = CompressedList(self._read(need_answers, linter))
        linter.report(self.name)
        self.fingerprint = self._digest.hexdigest()
        self.revisions = {
            repo: commit for table in self._tables for repo, commit in table.revisions.items()
        }

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Prompt]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Prompt:
        index = range(len(self))[index]
        record = self.record(index)
        parsed, column_map, row = record.parsed, record.column_map, record.row
        with locating_errors(record.where):
            text, ids = self.renderer.prompt(parsed)
            response = column_map.response(row, parsed)
            data_source = column_map.data_source(row)
        return Prompt(
            index=index,
            ids=ids,
            text=text,
            answer=parsed.answer,
            response=(response[-1]["content"] or None) if response else None,
            data_source=data_source or record.table.name,
            extra_info=column_map.extra_info(row),
            ground_truth=parsed.ground_truth,
            raw_prompt=None if isinstance(parsed.prompt, tuple) else parsed.prompt,
            messages=self.renderer.conversation(parsed),
            template_args=self.renderer.template_args(parsed),
            row=row,
            columns=column_map.without_prompt(row),
            where=record.where,
        )

    def record(self, index: int) -> RowRecord:
        """Return row `index` without tokenising it."""
        return self._record(*self._rows[index])

    def records(self) -> Iterator[RowRecord]:
        """Yield every record in order. Unlike `record`, this decompresses each block once."""
        return (self._record(*stored) for stored in self._rows)

    def warn_once(self, topic: object, message: str) -> None:
        """Print a warning the first time `topic` comes up, and not again in later epochs."""
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            warn(message)

    def check(self, max_tokens: int, limit_text: str, count: int | None = None) -> None:
        """Refuse a row that fails to render or whose prompt has more than `max_tokens` tokens.

        `limit_text` ends the error message by explaining the limit. If `count` is given, only
        the first `count` rows are checked.
        """
        for index in range(len(self))[:count]:
            prompt = self[index]
            if len(prompt.ids) > max_tokens:
                raise UserError(
                    f"{prompt.where}: the prompt has {len(prompt.ids)} tokens, but {limit_text}"
                )

    def summary(self) -> DataSummary:
        """Count duplicates over all rows, and overlong prompts over a seeded sample of them."""
        sample = np.random.RandomState(0).permutation(len(self))[:_SUMMARY_ROWS].tolist()
        limit = self._config.max_prompt_tokens
        first = next(self._renderable([0, *sorted(sample)]), None) or self[0]
        overlong = sum(len(prompt.ids) > limit for prompt in self._renderable(sorted(sample)))
        return DataSummary(
            name=self.name,
            rows=len(self),
            duplicates=int(np.count_nonzero(np.diff(np.sort(self._prompt_hashes)) == 0)),
            overlong=round(overlong * len(self) / len(sample)),
            measured_rows=len(sample),
            max_prompt_tokens=limit,
            first_prompt=first.text,
            first_answer=first.answer,
        )

    def _renderable(self, indices: list[int]) -> Iterator[Prompt]:
        """Yield these rows' prompts, leaving out bad rows if `data.skip_bad_rows` is set."""
        for index in indices:
            try:
                yield self[index]
            except UserError as error:
                if not self._config.skip_bad_rows:
                    raise UserError(f"{error} {SKIP_HINT}") from error

    def _read(self, need_answers: bool, linter: DatasetLinter) -> Iterator[tuple[int, int, Row]]:
        """Validate, lint and hash each row, and yield `(table index, row number, row)`."""
        for table_index, table in enumerate(self._tables):
            json_shapes = {name: shape for name, shape in table.shapes.items() if has_json(shape)}
            number = 0
            for number, stored in table.rows():
                if len(stored) > MAX_COLUMNS:
                    raise row_too_wide(table.where(number), len(stored))
                column_map = self._column_map(table_index, tuple(stored))
                try:
                    row = with_json_decoded(stored, json_shapes) if json_shapes else stored
                    parsed = column_map.parse(row, self.vocab_size, need_answers)
                except RowError as error:
                    raise UserError(f"{table.where(number)}: {error}") from None
                linter.observe(row, column_map, parsed, table, number)
                self._prompt_hashes.append(_hash_prompt(parsed.prompt))
                self._digest.update(_as_bytes(stored))
                yield table_index, number, row
            if not number:
                raise UserError(f"{table.label} has no rows. Add some, or leave the file out.")
            if column_map.is_totals_row(row):
                raise UserError(
                    f"{table.where(number)}: this last row holds the table's totals. Delete it or, "
                    "if it is a prompt, move it up."
                )

    def _make_column_map(self, table_index: int, columns: tuple[str, ...]) -> ColumnMap:
        table = self._tables[table_index]
        return ColumnMap(columns, table.config, table.shapes)

    def _record(self, table_index: int, number: int, row: Row) -> RowRecord:
        table = self._tables[table_index]
        column_map = self._column_map(table_index, tuple(row))
        parsed = column_map.parse(row, self.vocab_size, need_answer=False)
        return RowRecord(table, table.where(number), row, column_map, parsed)


@contextmanager
def locating_errors(where: str) -> Iterator[None]:
    """Prefix any error about a row with `where`, the row's file and line."""
    try:
        yield
    except (UserError, RowError) as error:
        raise UserError(f"{where}: {error}") from error


def _as_bytes(row: Row) -> bytes:
    """Serialise a row for the fingerprint, so that equal rows give equal bytes in any process.

    Pickle and marshal versions above 2 would not do: their output depends on which objects are
    shared in memory.
    """
    try:
        return marshal.dumps(row, 2)  # Several times as fast as `ascii`.
    except ValueError:  # Parquet may hold dates and decimals.
        return ascii(row).encode()


def _hash_prompt(prompt: RawPrompt) -> int:
    """Hash a prompt for counting duplicates. The value holds only within one process."""
    if isinstance(prompt, list):
        return hash("\0".join([message["content"] for message in prompt]))
    return hash(prompt)
