"""Opens the text formats: JSON, JSON Lines, CSV and TSV."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

from megatron_fp4.data.formats import row_too_large
from megatron_fp4.errors import UserError


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a text file, gzipped or not, in the encoding that `json.loads` would read it in.

    That is UTF-8, UTF-16 or UTF-32. A `UnicodeDecodeError` does not tell the line, so invalid
    bytes are passed on as surrogates, and the caller refuses them with `check_text`.
    """
    try:
        with (
            gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw,
            io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "surrogateescape") as text,
        ):
            yield text
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (EOFError, UnicodeError, zlib.error) as error:
        raise UserError(f"{path} is damaged ({error}). Copy or save it again.") from error


def read_lines(path: Path, max_row_bytes: int) -> Iterator[tuple[int, str]]:
    """Yield `(line number, line)`. An oversized line is refused without being read to its end."""
    with open_text(path) as file:
        for number, line in enumerate(iter(partial(file.readline, max_row_bytes + 2), ""), 1):
            if check_text(line, path, number) - line.endswith("\n") > max_row_bytes:
                raise row_too_large(f"{path}, line {number}", max_row_bytes)
            # Files that were joined with `cat` have a byte-order mark where each one began.
            yield number, line.removeprefix("\ufeff")


def check_text(text: str, path: Path, first_line: int = 1) -> int:
    """Refuse text that has invalid bytes or a NUL, by line. Return the text's size in UTF-8."""
    position, cause = text.find("\0"), "holds a NUL"
    try:
        if position < 0:
            return len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError as error:
        position, cause = error.start, "is not UTF-8"
    line = first_line + text.count("\n", 0, position)
    raise UserError(f"{path}, line {line}: the text {cause}. Save the file as plain UTF-8.")
