"""The `exact` reward."""

from typing import Any


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]
) -> bool:
    """Return whether the stripped response is the gold answer, or one of a list of them."""
    return solution_str.strip() in gold_answers(ground_truth)


def gold_answers(ground_truth: Any) -> list[str]:
    """Return the accepted answers as text. A row without one is an error, not a wrong response."""
    golds = ground_truth if isinstance(ground_truth, list) else [ground_truth]
    if not golds or not all(isinstance(gold, str | int | float) for gold in golds):
        raise ValueError(
            f"the gold answer is {ground_truth!r:.80}, but the built-in rewards need text; "
            "set data.answer_key, or write a reward function"
        )
    return [str(gold).strip() for gold in golds]
