"""Warn about, or stop on, a reward that is broken or that gives the model nothing to learn."""

from collections.abc import Sequence

from megatron_fp4.errors import UserError
from megatron_fp4.rewards.grade import MARKED_PART
from megatron_fp4.rewards.response import Response

_FAILED_STEPS_TO_STOP = 3
_ZERO_STEPS_TO_WARN = 3
_ZERO_STEPS_BETWEEN_WARNINGS = 20
_SHOWN_CHARS = 400


class RewardMonitor:
    """Watches a run's grades. Call `check` once a step, with all of that step's responses.

    has_worked: whether the reward is known to have graded a response before, as in a resumed run.
    """

    def __init__(self, *, has_worked: bool = False) -> None:
        self._has_worked = has_worked
        self._failed_steps = 0
        self._zero_steps = 0

    def check(self, responses: Sequence[Response]) -> list[str]:
        """Return this step's warnings. Raise `UserError` if grading gives nothing but errors."""
        checks = (self._check_errors, self._check_zeros, _check_marks, _check_tool_calls)
        return [warning for check in checks if responses and (warning := check(responses))]

    def _check_errors(self, responses: Sequence[Response]) -> str | None:
        errors = [r.grade.error for r in responses if r.grade.error is not None]
        if len(errors) < len(responses):
            self._has_worked = True
            self._failed_steps = 0
        else:
            self._failed_steps += 1
            # A reward that has worked may only be waiting for a service, so it gets more steps.
            if not self._has_worked or self._failed_steps >= _FAILED_STEPS_TO_STOP:
                when = f"the last {self._failed_steps} steps" if self._has_worked else "the step"
                raise UserError(
                    f"Grading failed for every response of {when}: {errors[0]}. "
                    "Fix reward.function or the episode, or the data that it is given."
                )
        if not errors:
            return None
        return (
            f"Grading failed for {len(errors)} of {len(responses)} responses. "
            f"The first error: {errors[0]}"
        )

    def _check_zeros(self, responses: Sequence[Response]) -> str | None:
        graded = (response.reward for response in responses if response.grade.error is None)
        self._zero_steps = 0 if any(graded) else self._zero_steps + 1
        overdue = self._zero_steps - _ZERO_STEPS_TO_WARN
        if overdue < 0 or overdue % _ZERO_STEPS_BETWEEN_WARNINGS:
            return None
        shown = next((r for r in responses if r.grade.error is None), responses[0])
        text = shown.text if len(shown.text) <= _SHOWN_CHARS else f"...{shown.text[-_SHOWN_CHARS:]}"
        return (
            f"Every reward has been zero for {self._zero_steps} steps, so nothing is learned. "
            "Check reward.function, data.answer_key and rollout.max_new_tokens.\n"
            f"  Response: {text!r}\n"
            f"  Gold answer: {shown.prompt.answer!r:.{_SHOWN_CHARS}}"
        )


def _check_marks(responses: Sequence[Response]) -> str | None:
    """Notice a prompt that asks for no answer that `math` reads. A cut response shows nothing."""
    ended = (response for response in responses if not response.rollout.truncated)
    unmarked = sum(response.grade.parts.get(MARKED_PART) == 0 for response in ended)
    if 2 * unmarked <= len(responses):
        return None
    return (
        f"{unmarked} of {len(responses)} responses ended without marking a final answer, so "
        "`math` gives them 0. Ask for one in the prompt, for example with "
        r"data.system_prompt='Put your final answer in \boxed{}.'"
    )


def _check_tool_calls(responses: Sequence[Response]) -> str | None:
    """Notice a broken tool. It fails no episode, because its errors are messages to the model."""
    episodes = [response.episode for response in responses if response.episode]
    calls = sum(episode.counts["tool_calls"] for episode in episodes)
    if not 0 < calls <= sum(episode.counts["tool_errors"] for episode in episodes):
        return None
    messages = (m for e in episodes if e.counts["tool_errors"] for m in e.transcript)
    outputs = (message["content"] for message in messages if message["role"] == "tool")
    return f"All {calls} tool calls failed. The first output: {next(outputs, ''):.300}"
