"""The grade of one response, and how to read it from what a user's function returned."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

# Gradients grow with the reward, and their squares must stay within FP32.
_MAX_REWARD = 1e15
# Parts are only logged, and TensorBoard stores FP32.
_MAX_PART = 3e38
# The part of `math` that is 1 if the response gave an answer in a form that `math` reads.
MARKED_PART = "marked_answer"


@dataclass(frozen=True)
class Grade:
    """A reward with its named parts, or an `error` that says why there is none.

    reward: None leaves the response out of its group's baseline, the loss and the mean reward. A
        failure has None until `tasks.groups.reward_failures` applies `reward.on_error`.
    is_left_out: the function asked to leave the response out, so `reward.on_error` does not apply.
    """

    reward: float | None
    parts: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    is_left_out: bool = False

    @property
    def has_failed(self) -> bool:
        return self.error is not None and not self.is_left_out

    @property
    def columns(self) -> dict[str, Any]:
        """The grade's columns in a rollout file."""
        return {"reward": self.reward, "parts": self.parts, "error": self.error}

    @classmethod
    def failed(cls, error: str) -> Self:
        return cls(None, error=error)

    @staticmethod
    def total(grades: Sequence["Grade"], weights: Sequence[float]) -> "Grade":
        """Return the weighted sum with all the parts, or the first failure if there is one.

        As in TRL, a grade that is left out adds nothing, and the sum is left out only if all are.
        """
        if failure := next((grade for grade in grades if grade.has_failed), None):
            return failure
        terms = [w * g.reward for g, w in zip(grades, weights, strict=True) if g.reward is not None]
        parts = {name: value for grade in grades for name, value in grade.parts.items()}
        return replace(Grade.from_result(sum(terms)), parts=parts) if terms else grades[0]

    @classmethod
    def from_result(cls, result: Any, subject: str = "the reward function") -> Self:
        """Read a number, a bool, or a dict of `score` and parts. Only numeric parts are kept."""
        fields = dict(result) if isinstance(result, Mapping) else {"score": result}
        reward = _number(fields.pop("score", None), _MAX_REWARD)
        if reward is None:
            return cls.failed(
                f"{subject} returned {reprlib.repr(result)}, not a number within "
                f'±{_MAX_REWARD:g} or a dict with one under "score"'
            )
        parts = {str(name): _number(value, _MAX_PART) for name, value in fields.items()}
        return cls(reward, {name: value for name, value in parts.items() if value is not None})

    @classmethod
    def from_results(cls, results: Any, count: int, *, allow_none: bool) -> list["Grade"]:
        """Read what a batched function returned for `count` responses: a list or an array.

        With `allow_none`, an item that is None leaves its response out, and is no failure.
        """
        try:
            items = [] if isinstance(results, Mapping | str | bytes) else list(results)
        except TypeError:
            items = []
        if len(items) == count:
            return [LEFT_OUT if x is None and allow_none else cls.from_result(x) for x in items]
        problem = f"returned {reprlib.repr(results)}, not a list of {count} results"
        return [cls.failed(f"the reward function {problem}")] * count


# The grade of a response that nothing has graded yet.
UNGRADED = Grade.failed("the response has not been graded")
LEFT_OUT = Grade(None, error="the reward function returned None", is_left_out=True)


def _number(value: Any, limit: float) -> float | None:
    """Return `value` as a float, or None if it is not a number within ±`limit`."""
    if isinstance(value, str | bytes):
        return None
    try:
        number = float(value)
    except Exception:  # A user's type may raise anything, as a tensor raises RuntimeError.
        return None
    return number if abs(number) <= limit else None
