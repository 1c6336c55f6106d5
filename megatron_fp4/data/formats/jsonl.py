"""Reads JSON Lines, which has one object per line."""

from pathlib import Path

from pydantic_core import from_json

from megatron_fp4.data.formats import NumberedRows
from megatron_fp4.data.formats.text import read_lines
from megatron_fp4.errors import UserError

_FIX = "Write one JSON object per line, or name the file .json if it is one JSON document."


def read_jsonl(path: Path, max_row_bytes: int) -> NumberedRows:
    """Yield `(line number, object)`, counting lines from 1 and skipping blank ones."""
    for number, line in read_lines(path, max_row_bytes):
        if not line or line.isspace():
            continue
        try:
            row = from_json(line, cache_strings="keys")  # Twice as fast as the json module.
        except ValueError as error:
            cause = str(error).replace("at line 1 ", "at ").partition(" at line ")[0]
            raise UserError(f"{path}, line {number}: invalid JSON ({cause}). {_FIX}") from None
        if not isinstance(row, dict):
            raise UserError(f"{path}, line {number}: the row is not a JSON object. {_FIX}")
        yield number, row
