"""Turn a group's rewards into advantages."""

import reprlib
import statistics
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from megatron_fp4.config.training import AlgorithmConfig
from megatron_fp4.learner.plugin import Plugin
from megatron_fp4.rewards import Response
from megatron_fp4.tasks.groups import Group

_STD_EPSILON = 1e-6
_FP32_MAX = 3.4e38
# The arguments that an advantage function may name, each from the group's graded responses.
_ARGUMENTS: dict[str, Callable[[list[Response]], Any]] = {
    "parts": lambda responses: [dict(r.grade.parts) for r in responses],
    "num_tokens": lambda responses: [len(r.rollout.response_ids) for r in responses],
    "finish_reasons": lambda responses: [r.rollout.finish_reason for r in responses],
    "completion_ids": lambda responses: [r.rollout.response_ids.tolist() for r in responses],
    "texts": lambda responses: [r.text for r in responses],
    "logprobs": lambda responses: [
        r.rollout.logprobs[r.rollout.response_mask].tolist() for r in responses
    ],
    "row": lambda responses: deepcopy(responses[0].prompt.row),
    "data_source": lambda responses: responses[0].prompt.data_source,
}


def has_signal(rewards: Sequence[float]) -> bool:
    """Tell whether the rewards differ, so that their advantages are not all zero."""
    return len(set(rewards)) > 1


def grpo(rewards: list[float], config: AlgorithmConfig) -> list[float]:
    """Subtract the group's mean reward and, if asked, divide by its sample standard deviation."""
    if not has_signal(rewards):
        return [0.0] * len(rewards)  # Exact zeros, because the mean of equal rewards may round.
    mean = statistics.fmean(rewards)
    scale = statistics.stdev(rewards) + _STD_EPSILON if config.scale_by_std else 1.0
    return [(reward - mean) / scale for reward in rewards]


class AdvantageFunction:
    """`algorithm.advantage`. The constructor raises `UserError` if it cannot be called."""

    def __init__(self, config: AlgorithmConfig) -> None:
        self.plugin = Plugin(config, "advantage", {"grpo": grpo}, "rewards", _ARGUMENTS)

    def __call__(self, group: Group, rewards: Sequence[float | None]) -> list[float | None]:
        """Return each response's advantage, or None to leave the response out of the loss.

        The function does not see the responses whose reward is None.
        """
        known = [reward for reward in rewards if reward is not None]
        graded = [r for r, x in zip(group.responses, rewards, strict=True) if x is not None]
        arguments = {name: partial(read, graded) for name, read in _ARGUMENTS.items()}
        values = iter(self._checked(self.plugin(known.copy(), arguments), known) if known else ())
        return [None if reward is None else next(values) for reward in rewards]

    def _checked(self, result: Any, rewards: list[float]) -> list[float | None]:
        values = result.tolist() if hasattr(result, "tolist") else result
        if isinstance(values, list | tuple) and len(values) == len(rewards):
            values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
            if all(value is None or _is_finite_number(value) for value in values):
                return [None if value is None else float(value) for value in values]
        raise self.plugin.error(
            f"returned {reprlib.repr(values)} for the rewards {reprlib.repr(rewards)}. "
            f"Return {len(rewards)} finite numbers, one for each reward"
        )


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < _FP32_MAX


def overlong_penalty(length: int, limit: int, ramp: int, penalty: float) -> float:
    """Return DAPO's length penalty: 0 up to `limit - ramp` tokens, then linear to `-penalty`."""
    return -penalty * min(max(length - (limit - ramp), 0) / ramp, 1.0) if ramp else 0.0
