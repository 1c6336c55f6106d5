"""Reads CSV and TSV, as spreadsheets and data-frame libraries save them.

The csv module splits the cells. This module adds what that lacks: it finds a header below title
lines, reads decimal commas, limits a row's size and names the line of an error.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path

from megatron_fp4.data.cells import parse_nested
from megatron_fp4.data.formats import (
    MAX_COLUMNS,
    HeaderTest,
    NumberedRows,
    row_too_large,
    row_too_wide,
)
from megatron_fp4.data.formats.text import read_lines
from megatron_fp4.errors import UserError

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 20
# Examples, in order: 1.234,5 and 0,5; 12 500; 2,125 and 2.125.
_DECIMAL_COMMA = re.compile(r"-?(\d+|\d{1,3}([^\S\n]\d{3})+|\d{1,3}(\.\d{3})+),\d+")
_SPACED_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}([^\S\n]\d{3})+")
_AMBIGUOUS = re.compile(r"-?[1-9]\d{0,2}(,\d{3}|(\.\d{3})+)")
_FIX = 'Put a cell that holds the separator or a quote in quotes, and write each " in it as "".'

NumberedLines = Iterable[tuple[int, str]]


def read_delimited(path: Path, max_row_bytes: int, has_prompt_column: HeaderTest) -> NumberedRows:
    """Yield `(first line, row)` for each record below the header.

    The header is the first line whose cells `has_prompt_column` accepts, under any of the usual
    delimiters. Blank records are skipped, as are the repeated headers of concatenated files.
    """
    lines = read_lines(path, max_row_bytes)
    head = list(islice(lines, _HEADER_SEARCH_LINES))
    if not any(line.strip() for _, line in head):
        return
    start, delimiter = _find_header(head, has_prompt_column)
    records = _read_records(chain(head[start:], lines), delimiter, path, max_row_bytes)
    header_line, header = next(records)
    if len(header) > MAX_COLUMNS:
        raise row_too_wide(f"{path}, line {header_line}", len(header))
    names = [name.strip() for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(
            f"{path}, line {header_line}: two columns are named {repeated[0]!r}. Rename one."
        )
    # Spreadsheets use semicolons as the delimiter in locales whose decimal mark is a comma.
    decimals = _DecimalCommas(path) if delimiter == ";" else None
    for number, cells in records:
        if cells == header or not any(map(str.strip, cells)):
            continue
        if any(map(str.strip, cells[len(names) :])):
            raise UserError(
                f"{path}, line {number}: {len(cells)} cells under {len(names)} columns. {_FIX}"
            )
        if decimals:
            cells = [decimals.normalize(cell, number) for cell in cells]
        columns = zip_longest(names, cells, fillvalue="")
        yield number, {name: parse_nested(cell) for name, cell in columns if name}


def _find_header(head: list[tuple[int, str]], has_prompt_column: HeaderTest) -> tuple[int, str]:
    """Return the header's index in `head`, and its delimiter. Titles or `sep=;` may precede it."""
    candidates = [
        (index, delimiter, [name.strip(' "\n') for name in line.split(delimiter)])
        for index, (_, line) in enumerate(head)
        if line.strip()
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True)
    ]
    # If no line names a prompt column, take the first. The error for a missing prompt will
    # then list that line's cells as the columns.
    index, delimiter, _ = next((c for c in candidates if has_prompt_column(c[2])), candidates[0])
    return index, delimiter


def _read_records(
    lines: NumberedLines, delimiter: str, path: Path, max_row_bytes: int
) -> Iterator[tuple[int, list[str]]]:
    """Yield `(first line, cells)` for each record. A quoted cell may span several lines."""
    first_line = size = 0

    def limited_lines() -> Iterator[str]:
        nonlocal first_line, size
        for number, line in chain([header], lines):
            first_line = first_line or number
            size += len(line.encode())
            if size - 1 > max_row_bytes:
                raise row_too_large(f"{path}, line {first_line}", max_row_bytes)
            yield line

    lines = iter(lines)
    header = next(lines)
    is_spaced = f"{delimiter} " in header[1]
    csv.field_size_limit(max(csv.field_size_limit(), max_row_bytes))
    try:
        for cells in csv.reader(
            limited_lines(), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
        ):
            yield first_line, cells
            first_line = size = 0
    except csv.Error as error:
        raise UserError(f"{path}, line {first_line}: bad quoting ({error}). {_FIX}") from None


class _DecimalCommas:
    """Rewrites the numbers of one file that has decimal commas: `0,5` becomes `0.5`.

    In such a file, `2,125` and `2.125` could each be a fraction or thousands, and are refused.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._has_decimals = False
        self._ambiguous: tuple[int, str] | None = None

    def normalize(self, cell: str, line: int) -> str:
        """Return `cell` with a decimal point and no digit grouping, if it is a number."""
        if _AMBIGUOUS.fullmatch(cell):
            self._ambiguous = self._ambiguous or (line, cell)
        elif _DECIMAL_COMMA.fullmatch(cell) or _SPACED_THOUSANDS.fullmatch(cell):
            self._has_decimals |= "," in cell
            cell = re.sub(r"[.\s]", "", cell).replace(",", ".")
        if self._has_decimals and self._ambiguous:
            line, number = self._ambiguous
            raise UserError(
                f"{self._path}, line {line}: the file has decimal commas, so {number} may hold "
                "decimals or thousands. Write every number with a decimal point and no grouping."
            )
        return cell
