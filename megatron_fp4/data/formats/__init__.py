"""One reader for each file format. A reader is a generator of `(line or row number, row)`.

This module holds the types and the size limits that all readers share.
"""

from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

from megatron_fp4.errors import UserError

Row = dict[str, Any]
NumberedRows = Iterator[tuple[int, Row]]
HeaderTest = Callable[[list[str]], bool]
"""Says whether a list of column names includes one for the prompt."""

MAX_COLUMNS = 4_096
SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")


def format_suffix(name: str) -> str:
    """Return the suffix that names a file's format, such as `.jsonl` for `Train.JSONL.gz`."""
    return PurePath(name.lower().removesuffix(".gz")).suffix


def row_too_wide(where: str, columns: int) -> UserError:
    """Return the error for a table or a row with more than `MAX_COLUMNS` columns."""
    return UserError(
        f"{where}: there are {columns:,} columns, and at most {MAX_COLUMNS:,} are read. "
        "Write one prompt per row, and drop the columns that are not needed."
    )


def row_too_large(where: str, max_row_bytes: int) -> UserError:
    """Return the error for a row that exceeds `data.max_row_bytes`."""
    return UserError(
        f"{where}: the row is larger than {max_row_bytes:,} bytes. "
        "Remove it, or raise data.max_row_bytes."
    )
