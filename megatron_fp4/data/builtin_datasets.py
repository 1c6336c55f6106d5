"""Tasks that are made in code, so a first run needs no download."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from megatron_fp4.data.formats.text import Row
from megatron_fp4.data.nouns import NOUNS

ALPHABET = "0123456789+="

_HELD_OUT_SUMS = 1_000
_TRAINING_SUMS = 50_000
# No word of a held-out list is ever trained on.
_HELD_OUT_NOUNS = NOUNS[::4]
_TRAINING_NOUNS = [noun for noun in NOUNS if noun not in _HELD_OUT_NOUNS]
_LIST_LENGTH = 5


def _next_digit() -> Iterator[Row]:
    for digit in range(10):
        yield {"prompt": f"{digit}=", "answer": str((digit + 1) % 10)}


def _sums(start: int, count: int) -> Iterator[Row]:
    # NumPy keeps RandomState's output the same in every release, unlike Generator's.
    pairs = np.random.RandomState(0).permutation(1000 * 1000)
    for pair in pairs[start : start + count].tolist():
        left, right = divmod(pair, 1000)
        yield {"prompt": f"{left:03}+{right:03}=", "answer": f"{left + right:04}"}


def _next_words(nouns: list[str], count: int) -> Iterator[Row]:
    generator = np.random.RandomState(0)
    for _ in range(count):
        words = generator.choice(nouns, _LIST_LENGTH, replace=False).tolist()
        cue = generator.randint(_LIST_LENGTH - 1)
        yield {
            "prompt": f"List: {' '.join(words)}. After {words[cue]} comes",
            "answer": words[cue + 1],
            "extra_info": {"choices": [word for word in words if word != words[cue]]},
        }


TASKS: dict[str, Callable[[], Iterator[Row]]] = {
    "next-digit": _next_digit,
    "add": partial(_sums, _HELD_OUT_SUMS, _TRAINING_SUMS),
    "add-test": partial(_sums, 0, _HELD_OUT_SUMS),
    "next-word": partial(_next_words, _TRAINING_NOUNS, 10_000),
    "next-word-test": partial(_next_words, _HELD_OUT_NOUNS, 600),
}
