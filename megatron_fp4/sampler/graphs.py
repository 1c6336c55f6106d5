"""CUDA graphs of decode steps. Each is captured the first time that its key is seen."""

import functools
import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from megatron_fp4.parallel import world
from megatron_fp4.parallel.traffic import Traffic


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    traffic: Traffic


class StepGraphs:
    """Runs decode steps from CUDA graphs. A replay adds to `traffic` what an eager step would."""

    def __init__(self, traffic: Traffic) -> None:
        self.traffic = traffic
        self.replays = 0
        self._graphs: dict[Hashable, _Graph] = {}

    def run(self, key: Hashable, step: Callable[[], None]) -> None:
        """Run `step` once. Steps with one `key` must launch the same work on the same memory."""
        if key not in self._graphs:
            # The eager step compiles the kernels. Capturing executes nothing, so it runs only once.
            step()
            self._graphs[key] = self._capture(step)
            return
        captured = self._graphs[key]
        captured.graph.replay()
        self.traffic.add(captured.traffic)
        self.replays += 1

    def clear(self) -> None:
        self._graphs.clear()

    def _capture(self, step: Callable[[], None]) -> _Graph:
        graph = world.new_graph()
        pool = next((other.graph.pool() for other in self._graphs.values()), None)
        # `torch.cuda.graph` is not used, because it empties the allocator's cache at each capture.
        with (
            torch.cuda.stream(_capture_stream(world.device())),
            _gc_paused(),
            self.traffic.set_aside() as traffic,
        ):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        return _Graph(graph, traffic)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pause the garbage collector, since freeing an old graph during a capture would abort it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
