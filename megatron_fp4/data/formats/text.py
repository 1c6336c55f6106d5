"""What the text formats share: encodings, line ends and the size limit."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from megatron_fp4.errors import UserError

Row = dict[str, Any]
NumberedRows = Iterator[tuple[int, Row]]

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKED_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open `path`, gzipped or not, with every kind of line end read as a newline.

    Bytes that do not decode arrive as surrogates, so that `check_text` can name their line.
    """
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            head = raw.peek(4)
            marked = (name for name, marks in _MARKED_ENCODINGS.items() if head.startswith(marks))
            with io.TextIOWrapper(raw, next(marked, "utf-8-sig"), "surrogateescape") as text:
                yield text
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (EOFError, UnicodeError, zlib.error) as error:
        raise UserError(f"{path} is damaged ({error}). Copy or save it again.") from error


def read_lines(path: Path, max_row_bytes: int) -> Iterator[tuple[int, str]]:
    """Numbered lines. One that is too long is refused before the rest of it is read."""
    with open_text(path) as file:
        for number, line in enumerate(iter(partial(file.readline, max_row_bytes + 2), ""), 1):
            check_text(line, path, number, max_row_bytes)
            # Files that were joined with `cat` carry a byte-order mark at each seam.
            yield number, line.removeprefix("\ufeff")


def check_text(text: str, path: Path, line: int, max_row_bytes: int) -> None:
    """Refuse a row that is too large, or that was not saved as Unicode."""
    try:
        size = len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError:
        raise UserError(
            f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8."
        ) from None
    if "\0" in text:
        raise UserError(f"{path}, line {line}: the text holds a NUL. Save the file as plain UTF-8.")
    if size - text.endswith("\n") > max_row_bytes:
        raise too_large(f"{path}, line {line}", max_row_bytes)


def too_large(where: str, max_row_bytes: int) -> UserError:
    return UserError(
        f"{where}: the row is larger than {max_row_bytes:,} bytes. "
        "Remove it, or raise data.max_row_bytes."
    )
