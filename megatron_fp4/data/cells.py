"""Validates and normalises single cells, so that every file format gives the same values."""

import ast
import math
import re
from decimal import Decimal
from typing import Any

from pydantic_core import from_json

from megatron_fp4.chat import Message

# The loss-mask fields of slime and of OpenAI. `sft` does not train on a reply with 0 in either.
MASK_FIELDS = ("step_loss_mask", "weight")
MEDIA_KEYS = ("images", "image", "videos", "video", "audios", "audio")
_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
_NESTED_START = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
# In data sets for coding agents, `image` names a container. Only a value like this is media.
_MEDIA_FILE = re.compile(r"(?i)^(data|https?):|\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|wav|flac)$")
_EMPTY_CELLS: tuple[Any, ...] = (None, "", "[]", "{}", [], {})


class RowError(Exception):
    """A fault in one row. The caller adds the file and line, and raises a `UserError`."""


def is_empty(value: Any) -> bool:
    """Return whether a cell is null, NaN, or an empty string, list or object."""
    return value in _EMPTY_CELLS or (isinstance(value, float) and math.isnan(value))


def parse_nested(cell: Any) -> Any:
    """Parse a text cell that holds an object or a list of objects, and return others unchanged.

    The text may be JSON, or a Python literal, which is what pandas writes to CSV.
    """
    if isinstance(cell, str) and _NESTED_START.match(cell):
        for parse in (from_json, ast.literal_eval):
            try:
                value = parse(cell)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
            if isinstance(value, list | dict):
                return value
    return cell


def refuse_media(key: str, value: Any) -> None:
    """Refuse an image, video or audio cell, since the model would get the prompt without it."""
    if not is_empty(value) and (
        key != "image" or type(value) is not str or _MEDIA_FILE.search(value)
    ):
        raise RowError(f"the row has {key!r}. Only text is supported, so remove such rows.")


def as_text(value: Any) -> str | None:
    """Return a scalar cell as text, or None if it is empty or blank."""
    if type(value) is str and value.isascii():
        return value if value and not value.isspace() else None
    if isinstance(value, float):
        if math.isnan(value):
            return None
        # Write 5.0 as 5, since data frames turn integers into floats, and 1e-07 as 0.0000001.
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


def as_token_ids(value: Any, vocab_size: int, column: str = "prompt_ids") -> tuple[int, ...]:
    """Return the token ids in a cell, after checking that they are in the vocabulary."""
    if not (isinstance(value, list) and value and all(type(id_) is int for id_ in value)):
        raise RowError(f"{column} must be a list of one or more integers.")
    if min(value) < 0 or max(value) >= vocab_size:
        outside = next(id_ for id_ in value if not 0 <= id_ < vocab_size)
        raise RowError(
            f"{column} holds {outside}, but the vocabulary has {vocab_size} tokens. "
            "Tokenise the rows with this model's tokenizer."
        )
    return tuple(value)


def holds_messages(value: Any) -> bool:
    """Return whether `value` is a message or a list of them, in OpenAI's or ShareGPT's form."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(first.keys() >= keys for keys in _MESSAGE_KEYS)


def as_conversation(value: Any, *, last_may_be_empty: bool = False) -> list[Message] | None:
    """Return the messages in a cell, or None if the cell holds plain text.

    `last_may_be_empty` allows an empty last user message, which an environment will fill in.
    """
    # JSON in a text cell stays text, unless it holds messages.
    if isinstance(value, str) and holds_messages(nested := parse_nested(value)):
        value = nested
    if not isinstance(value, list | dict):
        return None
    items = value if isinstance(value, list) else [value]
    messages = list(map(_as_message, items))
    checked = messages[:-1] if last_may_be_empty else messages
    if any(m["role"] == "user" and not m["content"] for m in checked):
        raise RowError('a user message has no "content". Fill it in, or remove the row.')
    return messages


def _as_message(message: Any) -> Message:
    """Return one message with its content as a string and its null fields removed."""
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
    # Templates test whether a field exists, so a null one is removed.
    fields = {key: value for key, value in message.items() if value is not None}
    for key in fields.keys() & MEDIA_KEYS:
        refuse_media(key, fields[key])
    if not is_empty(calls := parse_nested(fields.pop("tool_calls", None))):
        fields["tool_calls"] = list(map(parse_nested, calls)) if isinstance(calls, list) else calls
    return fields | {"content": text or ""}
