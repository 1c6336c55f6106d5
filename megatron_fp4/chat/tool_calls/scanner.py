"""A cursor that moves through a reply once, from left to right."""

import json
import re
from typing import Any

from pydantic_core import from_json

_SPACE = re.compile(r"\s*")


class MalformedCallError(ValueError):
    """A tool call cannot be read. The message is shown to the model."""


class Scanner:
    """Reads `text` from `position` on. All methods but `until` skip leading whitespace."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0

    def peek(self, pattern: str) -> re.Match[str] | None:
        """Match the regular expression `pattern` without moving past it."""
        return re.compile(pattern).match(self.text, self._after_space())

    def take(self, pattern: str) -> re.Match[str] | None:
        """Move past the regular expression `pattern` if it comes next."""
        if match := self.peek(pattern):
            self.position = match.end()
        return match

    def expect(self, pattern: str, name: str | None = None) -> re.Match[str]:
        """Move past `pattern`, which must come next. `name` describes it in the error."""
        if match := self.take(pattern):
            return match
        found = self.text[self._after_space() :][:20]
        instead = f"found {found!r}" if found else "the reply ended"
        raise MalformedCallError(f"expected {name or pattern}, but {instead}")

    def until(self, closing: str, *openings: str) -> str:
        """Return the text up to the tag `closing`, and move past that tag.

        If the text holds one of the tags `openings`, then `closing` belongs to a later element.
        """
        end = self.text.find(closing, self.position)
        value = self.text[self.position : end]
        if end < 0 or any(opening in value for opening in openings):
            tags = " or ".join(openings)
            raise MalformedCallError(f"a {closing} is missing, or a value holds {tags}")
        self.position = end + len(closing)
        return value

    def json(self) -> Any:
        """Read one JSON value. Its strings may hold any tag."""
        try:
            value, self.position = _DECODER.raw_decode(self.text, self._after_space())
            return checked_json(value)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise MalformedCallError(f"it is not valid JSON ({cause})") from None

    def _after_space(self) -> int:
        space = _SPACE.match(self.text, self.position)
        assert space is not None
        return space.end()


def parse_json(text: str) -> Any:
    """Return the one JSON value that `text` consists of."""
    scanner = Scanner(text)
    value = scanner.json()
    scanner.expect(r"\Z", "the end of the JSON value")
    return value


def checked_json(value: Any) -> Any:
    """Refuse NaN, lone surrogates and nesting too deep to pickle, which the json module accepts."""
    return from_json(json.dumps(value), allow_inf_nan=False)


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return `pairs` as a dict. A key with two values is refused, since either may be meant."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        # Unlike ==, repr tells True from 1.
        if key in result and repr(result[key]) != repr(value):
            raise MalformedCallError(f"{key[:40]!r} is given twice")
        result[key] = value
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)
