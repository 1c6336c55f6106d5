"""How long a run is, what its learning rate is, and how much time it still needs."""

import math
from collections import deque
from fractions import Fraction
from time import monotonic

from megatron_fp4.config.learner import OptimConfig
from megatron_fp4.config.schema import Config

_TIMED_STEPS = 100


def last_step(config: Config, rows: int, steps_done: int, rows_visited: int) -> int:
    """Return the step at which the run ends. It has ended if that is at most `steps_done`.

    With `run.epochs` this is a forecast, from the rows that the steps so far have used on average.
    Dynamic sampling and dropped rows make that more than `rollout.prompts_per_step`.
    """
    run = config.run
    if run.epochs is None:
        return run.steps
    rows_left = max(Fraction(str(run.epochs)) * rows - rows_visited, Fraction(0))
    pace = max(Fraction(rows_visited, steps_done or 1), Fraction(config.rollout.prompts_per_step))
    forecast = steps_done + math.ceil(rows_left / pace)
    return min(forecast, run.steps) if run.has_step_limit else forecast


def learning_rate(optim: OptimConfig, step: int, last: int) -> float:
    """Return the rate at `step`, counted from 1, in a run whose last step is `last`.

    A decay would reach `optim.min_lr` one step after that, so the last step still learns.
    """
    peak = max(optim.warmup_steps, 1)
    if step <= peak or optim.schedule == "constant":
        return optim.lr * min(step / peak, 1.0)
    done = (step - peak) / (max(last, step) + 1 - peak)
    left = 1 - done if optim.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return optim.min_lr + (optim.lr - optim.min_lr) * left


class Pace:
    """The wall-clock time of a job's recent steps, with their evaluations and saves."""

    def __init__(self) -> None:
        self._ends = deque([monotonic()], maxlen=_TIMED_STEPS + 1)
        self._steps = 0

    def end_step(self) -> None:
        self._ends.append(monotonic())
        self._steps += 1
        if self._steps == 2:
            self._ends.popleft()  # A job's first step compiles kernels and captures graphs.

    def seconds_for(self, steps: int) -> float:
        """Return how long `steps` more would take, or 0 before any step has ended."""
        return max(steps, 0) * (self._ends[-1] - self._ends[0]) / max(len(self._ends) - 1, 1)
