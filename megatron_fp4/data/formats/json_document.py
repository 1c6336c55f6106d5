"""Reads a `.json` file, which is held in memory whole and so has a size limit.

The json module parses every value. `json.loads` cannot say on which line a row starts, and it
refuses concatenated objects and a comma after the last row. So this module steps from row to row
itself, and hands each one to `JSONDecoder.raw_decode`.
"""

import re
from collections.abc import Iterator
from json import JSONDecodeError, JSONDecoder
from pathlib import Path
from typing import Any

from megatron_fp4.data.formats import HeaderTest, NumberedRows, Row, row_too_large
from megatron_fp4.data.formats.text import check_text, open_text
from megatron_fp4.errors import UserError

MAX_DOCUMENT_BYTES = 1 << 30
# Pickling and hashing a row recurse into it, so its depth must be bounded.
_MAX_DEPTH = 200
_TOO_DEEP = f"nested more than {_MAX_DEPTH} deep"
_ROW_LIST_KEYS = ("data", "rows", "records", "examples")
_SEPARATORS = re.compile(r"[\s,:]*")
_DECODER = JSONDecoder()
_FIX = 'A .json file holds a list of objects: [{"prompt": ..., "answer": ...}, ...].'


Span = tuple[Any, int, int]
"""A parsed JSON value, with its start and end offsets in the text."""


def read_json(path: Path, max_row_bytes: int, has_prompt_column: HeaderTest) -> NumberedRows:
    """Yield `(first line, row)` from `[...]`, `{"data": [...]}` or concatenated objects."""
    text = _read_text(path)
    line, previous_start = 1, 0
    try:
        for row, start, end in _find_rows(text, has_prompt_column):
            line += text.count("\n", previous_start, start)
            previous_start = start
            if not isinstance(row, dict):
                raise JSONDecodeError("the row is not an object", text, start)
            if len(text[start:end].encode()) > max_row_bytes:
                raise row_too_large(f"{path}, line {line}", max_row_bytes)
            if _is_too_deep(row):
                raise JSONDecodeError(_TOO_DEEP, text, start)
            yield line, row
    except JSONDecodeError as error:
        cause = error.msg if error.pos < len(text) else "the file ends before its last bracket"
        raise UserError(f"{path}, line {error.lineno}: invalid JSON ({cause}). {_FIX}") from None


def _read_text(path: Path) -> str:
    with open_text(path) as file:
        # Unlike `stat`, seeking also measures a gzipped file, and it keeps nothing in memory.
        file.buffer.seek(MAX_DOCUMENT_BYTES)
        if file.buffer.read(1):
            raise UserError(
                f"{path} is larger than {MAX_DOCUMENT_BYTES:,} bytes, the limit for a .json file. "
                "A .jsonl file has no limit: rename the file if it has one object per line, "
                "or convert it, as with `jq -c '.[]' rows.json > rows.jsonl`."
            )
        file.buffer.seek(0)
        text = file.read()
    check_text(text, path)
    return text.rstrip()


def _find_rows(text: str, has_prompt_column: HeaderTest) -> Iterator[Span]:
    """Tell the three shapes of document apart, and yield the values that should be rows."""
    start = _skip_separators(text, 0)
    end = start + 1
    if text.startswith("[", start):
        for span in _values(text, start + 1, "]"):
            end = span[2]
            yield span
    elif text.startswith("{", start) and (found := _wrapped_list(text, end, has_prompt_column)):
        start, end = found
        yield from _values(text, start + 1, "]")
    else:
        yield from _values(text, start, "")
        return
    after_bracket = _skip_separators(text, _skip_separators(text, end) + 1)
    if after_bracket < len(text):
        raise JSONDecodeError("unexpected text after the list of rows", text, after_bracket)


def _wrapped_list(text: str, offset: int, has_prompt_column: HeaderTest) -> tuple[int, int] | None:
    """Find the list of rows in an object such as `{"version": 1, "data": [...]}`.

    `offset` is just inside the opening brace. Return where the list starts and where the object's
    last member ends, or None if the object is itself a row. A row may have a `data` or `examples`
    column too, but then a prompt comes before that column, or more rows follow.
    """
    spans = list(_values(text, offset, "}"))
    keys = [str(key) for key, _, _ in spans[::2]]
    lists = [
        (index, start)
        for index, (value, start, _) in enumerate(spans[1::2])
        if keys[index] in _ROW_LIST_KEYS and isinstance(value, list)
    ]
    if not lists:
        return None
    (index, start), end = lists[0], spans[-1][2]
    if has_prompt_column(keys[:index]) or (len(keys) > 1 and text.find("{", end) >= 0):
        return None
    if len(lists) > 1:
        raise JSONDecodeError("there is a second list of rows", text, lists[1][1])
    return start, end


def _values(text: str, position: int, closer: str) -> Iterator[Span]:
    """Parse values from `position` up to the bracket `closer`, or to the end if that is empty."""
    while text[(start := _skip_separators(text, position)) : start + 1] != closer:
        try:
            parsed, position = _DECODER.raw_decode(text, start)
        except RecursionError:
            raise JSONDecodeError(_TOO_DEEP, text, start) from None
        except JSONDecodeError:
            raise
        except ValueError:
            raise JSONDecodeError("an integer has too many digits", text, start) from None
        yield parsed, start, position


def _skip_separators(text: str, position: int) -> int:
    separators = _SEPARATORS.match(text, position)
    return separators.end() if separators else position


def _is_too_deep(row: Row) -> bool:
    level: list[Any] = [row]
    for _ in range(_MAX_DEPTH):
        children = (c for item in level for c in (item.values() if type(item) is dict else item))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return False
    return True
