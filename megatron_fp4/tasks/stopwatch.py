"""Wall-clock time of each phase of a step, for the `time/` metrics."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """`with stopwatch("rollout"):` adds the block's duration to that phase."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._start = time.perf_counter()

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - start

    def move(self, seconds: float, source: str, target: str) -> None:
        """Count `seconds` that were measured inside the phase `source` as `target` instead."""
        self.seconds[source] -= seconds
        self.seconds[target] += seconds

    def metrics(self) -> dict[str, float]:
        """Return each phase's seconds, and as `time/step` the time since construction."""
        phases = {**self.seconds, "step": time.perf_counter() - self._start}
        return {f"time/{phase}": seconds for phase, seconds in phases.items()}
