"""Finds the token with which a turn first completes one of its stop strings."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from itertools import accumulate

# Returns the UTF-8 bytes that a token adds to the text.
TokenBytes = Callable[[int], bytes]


class StopStrings:
    """Watches the tokens of one turn, which may arrive in chunks of any size.

    It matches bytes, and not decoded text. A token may hold part of a character, whose decoding
    would depend on where a chunk ends.
    """

    def __init__(self, strings: Iterable[str], token_bytes: TokenBytes) -> None:
        self._strings = [string.encode() for string in strings]
        self._token_bytes = token_bytes
        self._longest = max(map(len, self._strings))
        self._tail = b""

    def find(self, tokens: list[int]) -> int | None:
        """Return how many of the next `tokens` complete a stop string, or None if none do."""
        pieces = list(map(self._token_bytes, tokens))
        text = self._tail + b"".join(pieces)
        ends = [text.index(string) + len(string) for string in self._strings if string in text]
        if not ends:
            self._tail = text[-self._longest :]
            return None
        token_ends = list(accumulate(map(len, pieces), initial=len(self._tail)))
        return bisect_left(token_ends, min(ends))
