"""The summary of a data set that is printed before training starts."""

from dataclasses import dataclass
from textwrap import indent
from typing import Any

_SHOWN_CHARS = 1_200


@dataclass(frozen=True)
class DataSummary:
    """A data set's counts and its first row.

    Attributes:
        duplicates: the number of rows that repeat an earlier row's prompt.
        overlong: the number of prompts with more than `max_prompt_tokens` tokens.
        measured_rows: the size of the sample from which `overlong` was estimated.
    """

    name: str
    rows: int
    duplicates: int
    overlong: int
    measured_rows: int
    max_prompt_tokens: int
    first_prompt: str
    first_answer: Any

    @property
    def is_estimate(self) -> bool:
        return self.measured_rows < self.rows

    def describe(self) -> str:
        """Format the summary for the terminal."""
        overlong = f"{self.overlong:,} overlong (over {self.max_prompt_tokens:,} tokens)"
        if self.is_estimate:
            overlong = f"about {overlong}, from a sample of {self.measured_rows:,}"
        answer = "none" if self.first_answer is None else _shorten(str(self.first_answer))
        return (
            f"{self.name}: {self.rows:,} rows, {self.duplicates:,} duplicates, {overlong}\n"
            f"First prompt:\n{indent(_shorten(self.first_prompt), '  ')}\n"
            f"Gold answer: {answer}"
        )


def _shorten(text: str) -> str:
    """Cut the middle out of a long text. The ends stay, since they show the chat template."""
    half = _SHOWN_CHARS // 2
    return text if len(text) <= _SHOWN_CHARS else f"{text[:half]} [...] {text[-half:]}"
