"""JSON documents, read a row at a time so that a large file never sits in memory."""

import json
import re
from pathlib import Path
from typing import TextIO

from megatron_fp4.data.formats.text import NumberedRows, Row, check_text, open_text, too_large
from megatron_fp4.errors import UserError

_CHUNK_CHARS = 1 << 20
_ARRAY_START = re.compile(r'(\{\s*"(?:data|rows|records|examples)"\s*:\s*)?\[')
_GAP = re.compile(r"[\s,]*")
_FIX = 'A .json file holds a list of objects: [{"prompt": ..., "answer": ...}, ...].'


def read_json(path: Path, max_row_bytes: int) -> NumberedRows:
    """The objects of `[...]` or `{"data": [...]}`, or objects that simply follow each other."""
    with open_text(path) as file:
        cursor = _Cursor(file, path, max_row_bytes)
        cursor.peek()
        closers = cursor.enter_array()
        while cursor.peek() not in ("", "]"):
            yield cursor.line, cursor.take_object()
        for closer in [*closers, ""]:
            cursor.expect(closer)


class _Cursor:
    """A position in a window that slides over the file."""

    def __init__(self, file: TextIO, path: Path, max_row_bytes: int) -> None:
        self.line = 1
        self._file, self._path, self._max_row_bytes = file, path, max_row_bytes
        self._window, self._at = "", 0
        self._decode = json.JSONDecoder().raw_decode

    def peek(self) -> str:
        """Move past spaces and commas to the next character, which is "" at the file's end."""
        while True:
            gap = _GAP.match(self._window, self._at)
            assert gap is not None
            self._advance(gap.end())
            if self._at < len(self._window) or not self._extend():
                return self._window[self._at : self._at + 1]

    def enter_array(self) -> str:
        """Move into the list of rows, if there is one. Returns the brackets that must close it."""
        start = _ARRAY_START.match(self._window, self._at)
        if start is None:
            return ""
        self._advance(start.end())
        return "]}" if start[1] else "]"

    def expect(self, wanted: str) -> None:
        if (found := self.peek()) != wanted:
            cause = f"unexpected {found!r}" if found else f"the file ends before its {wanted!r}"
            raise self._invalid(self.line, cause)
        self._advance(self._at + len(wanted))

    def take_object(self) -> Row:
        row, end = self._decode_value()
        check_text(self._window[self._at : end], self._path, self.line, self._max_row_bytes)
        if not isinstance(row, dict):
            raise self._invalid(self.line, "the row is not an object")
        self._advance(end)
        return row

    def _decode_value(self) -> tuple[object, int]:
        while True:
            try:
                return self._decode(self._window, self._at)
            except json.JSONDecodeError as error:
                # A row that the window cuts off looks like a syntax error until more is read.
                line = self.line + self._window.count("\n", self._at, error.pos)
                if len(self._window) - self._at > self._max_row_bytes:
                    unterminated = error.msg.startswith("Unterminated")
                    if unterminated or error.pos - self._at > self._max_row_bytes:
                        where = f"{self._path}, line {self.line}"
                        raise too_large(where, self._max_row_bytes) from None
                elif self._extend():
                    continue
                raise self._invalid(line, error.msg) from None
            except (RecursionError, ValueError) as error:
                raise self._invalid(self.line, str(error)) from None

    def _advance(self, to: int) -> None:
        self.line += self._window.count("\n", self._at, to)
        self._at = to

    def _extend(self) -> bool:
        chunk = self._file.read(_CHUNK_CHARS)
        self._window, self._at = self._window[self._at :] + chunk, 0
        return bool(chunk)

    def _invalid(self, line: int, cause: str) -> UserError:
        return UserError(f"{self._path}, line {line}: invalid JSON ({cause}). {_FIX}")
