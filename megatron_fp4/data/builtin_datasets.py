"""The `task:NAME` data sets. They are generated in code, so a first run needs no download."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from megatron_fp4.data.formats import Row
from megatron_fp4.data.nouns import NOUNS

_HELD_OUT_SUMS = 1_000
_TRAINING_SUMS = 50_000
# The training lists and the held-out lists have no word in common.
_HELD_OUT_NOUNS = NOUNS[::4]
_TRAINING_NOUNS = [noun for noun in NOUNS if noun not in _HELD_OUT_NOUNS]
_LIST_LENGTH = 5


def _next_digit() -> Iterator[Row]:
    """Yield ten rows such as `7=`, whose answer is `8`."""
    for digit in range(10):
        yield {"prompt": f"{digit}=", "answer": str((digit + 1) % 10)}


def _sums(start: int, count: int) -> Iterator[Row]:
    """Yield a slice of one fixed shuffle of all three-digit sums, such as `407+086=`."""
    # NumPy keeps RandomState's output the same in every release, unlike Generator's.
    pairs = np.random.RandomState(0).permutation(1000 * 1000)
    for pair in pairs[start : start + count].tolist():
        left, right = divmod(pair, 1000)
        yield {"prompt": f"{left:03}+{right:03}=", "answer": f"{left + right:04}"}


def _next_words(nouns: list[str], count: int) -> Iterator[Row]:
    """Yield prompts that list some nouns and ask which noun follows one of them."""
    generator = np.random.RandomState(0)
    for _ in range(count):
        words = generator.choice(nouns, _LIST_LENGTH, replace=False).tolist()
        cue = generator.randint(_LIST_LENGTH - 1)
        yield {
            "prompt": f"List: {' '.join(words)}. After {words[cue]} comes",
            "answer": words[cue + 1],
            "extra_info": {"choices": [word for word in words if word != words[cue]]},
        }


BUILTIN_DATASETS: dict[str, Callable[[], Iterator[Row]]] = {
    "next-digit": _next_digit,
    "add": partial(_sums, _HELD_OUT_SUMS, _TRAINING_SUMS),
    "add-test": partial(_sums, 0, _HELD_OUT_SUMS),
    "next-word": partial(_next_words, _TRAINING_NOUNS, 10_000),
    "next-word-test": partial(_next_words, _HELD_OUT_NOUNS, 600),
}
