"""Checks one cell of a row, and gives it the same form whichever format it came from."""

import ast
import math
import re
from decimal import Decimal
from typing import Any

from pydantic_core import from_json

Message = dict[str, Any]

# slime's field and OpenAI's. A reply with 0 in either is context, and is not taught.
MASK_FIELDS = ("step_loss_mask", "weight")
MEDIA_KEYS = ("images", "image", "videos", "video", "audios", "audio")
_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
_NESTED = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
# Sets for coding agents name a container under `image`, which is no picture.
_MEDIA_FILE = re.compile(r"(?i)^(data|https?):|\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|wav|flac)$")
_EMPTY: tuple[Any, ...] = (None, "", "[]", "{}", [], {})


class RowError(Exception):
    """What is wrong with a row. The caller knows the file and line, and adds them."""


def is_empty(value: Any) -> bool:
    """Whether a cell holds nothing, in any format's way of saying so."""
    return value in _EMPTY or (isinstance(value, float) and math.isnan(value))


def unpack(cell: Any) -> Any:
    """Messages and objects may reach a cell as JSON text or, from pandas, as Python literals."""
    if isinstance(cell, str) and _NESTED.match(cell):
        for parse in (from_json, ast.literal_eval):
            try:
                value = parse(cell)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
            if isinstance(value, list | dict):
                return value
    return cell


def without_nulls(value: Any) -> Any:
    """`value` without the null fields of its objects, at any depth."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def refuse_media(key: str, value: Any) -> None:
    """A prompt would be trained on without the picture or sound that it asks about."""
    if not is_empty(value) and (
        key != "image" or type(value) is not str or _MEDIA_FILE.search(value)
    ):
        raise RowError(f"the row has {key!r}. Only text is supported, so remove such rows.")


def as_text(value: Any) -> str | None:
    """A scalar as text, or None for an empty cell."""
    if type(value) is str and value.isascii():
        return value if value and not value.isspace() else None
    if isinstance(value, float):
        if math.isnan(value):
            return None
        # Data frames turn a column of integers into floats, and 1e-07 is not how maths is written.
        value = format(Decimal(repr(value)), "f").removesuffix(".0")
    if value is None:
        return None
    try:
        text = value.decode() if isinstance(value, bytes) else str(value)
        if not text.isascii():
            text.encode()
    except UnicodeError:
        raise RowError("the text is not valid Unicode. Fix the row or remove it.") from None
    return text if text and not text.isspace() else None


def as_token_ids(value: Any, vocab_size: int) -> tuple[int, ...]:
    """A `prompt_ids` cell, checked against the vocabulary."""
    if not (isinstance(value, list) and value and all(type(id_) is int for id_ in value)):
        raise RowError("prompt_ids must be a list of one or more integers.")
    if min(value) < 0 or max(value) >= vocab_size:
        stray = next(id_ for id_ in value if not 0 <= id_ < vocab_size)
        raise RowError(
            f"prompt_ids holds {stray}, but the vocabulary has {vocab_size} tokens. "
            "Tokenise the prompts with this model's tokenizer."
        )
    return tuple(value)


def holds_messages(value: Any) -> bool:
    """Whether a list or an object is a conversation, in our layout or in ShareGPT's."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(first.keys() >= keys for keys in _MESSAGE_KEYS)


def as_conversation(value: Any, is_padded: bool, *, is_open: bool = False) -> list[Message] | None:
    """The messages in a cell, or None if it holds text. If it `is_open`, the last may be empty."""
    # Other JSON in a text cell is meant as text.
    if isinstance(value, str) and holds_messages(unpacked := unpack(value)):
        value = unpacked
    if not isinstance(value, list | dict):
        return None
    items = value if isinstance(value, list) else [value]
    messages = [_as_message(item, is_padded) for item in items]
    if any(m["role"] == "user" and not m["content"] for m in messages[: -1 if is_open else None]):
        raise RowError('a user message has no "content". Fill it in, or remove the row.')
    return messages


def _as_message(message: Any, is_padded: bool) -> Message:
    """One message, with its content as text and without its empty fields."""
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        raise RowError('write each message as {"role": "user", "content": "..."}.')
    content = message.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise RowError("a message has a part that is not text. Only text is supported.")
        content = "".join(as_text(part.get("text")) or "" for part in content)
    elif isinstance(content, dict):
        raise RowError("a message's content is an object. Write it as text.")
    text = as_text(content)
    if len(message) == 2 and text is not None and text is message["content"]:
        return message
    # Parquet gives every message the fields of all, and templates test whether a field exists.
    fields = {key: value for key, value in message.items() if value is not None}
    for key in fields.keys() & MEDIA_KEYS:
        refuse_media(key, fields[key])
    if not is_empty(calls := unpack(fields.pop("tool_calls", None))):
        fields["tool_calls"] = without_nulls(calls) if is_padded else calls
    return fields | {"content": text or ""}
