"""Report on a long rollout while it runs."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from megatron_fp4.parallel import world
from megatron_fp4.sampler import Sampler
from megatron_fp4.tasks.selection import FirstInformative
from megatron_fp4.terminal import progress, say

LINE_SECONDS = 60.0
# A replica adds its counts to the job's totals this many times between two lines.
_REPORTS_PER_LINE = 30


@contextmanager
def rollout_progress(
    sampler: Sampler, responses: int, selection: FirstInformative | None
) -> Iterator[Callable[[float], None]]:
    """Show a bar on a terminal, and print a line on all replicas every `LINE_SECONDS`.

    Every rank must enter. It yields the sampler's `on_progress`. A thread prints the lines, since
    rank 0 may have finished its own share, and be waiting for the others.
    """
    totals = _Totals(sampler, responses, selection)
    has_ended = threading.Event()

    def print_lines() -> None:
        while not has_ended.wait(LINE_SECONDS):
            say(totals.line())

    printer = threading.Thread(target=print_lines, name="rollout progress", daemon=True)
    if world.rank() == 0:
        printer.start()
    try:
        with progress("sampling", responses) as show:

            def on_progress(share: float) -> None:
                show(share)
                if world.is_replica_leader():
                    totals.report(is_urgent=share == 1)

            yield on_progress
    finally:
        has_ended.set()
        if world.rank() == 0:
            printer.join()


class _Totals:
    """The counts of all replicas, summed in a store that the ranks share."""

    def __init__(
        self, sampler: Sampler, responses: int, selection: FirstInformative | None
    ) -> None:
        self._sampler = sampler
        self._responses = responses
        self._selection = selection
        self._store = world.new_store()
        self._started_at = self._reported_at = self._line_at = time.monotonic()
        self._reported = {"responses": 0, "tokens": 0}
        self._line_tokens = 0

    def report(self, is_urgent: bool) -> None:
        """Add what this replica has done since its last report, unless that one is recent."""
        now, counts = time.monotonic(), self._sampler.counts
        own = {"responses": counts.finished_requests, "tokens": counts.sampled_tokens}
        is_due = now - self._reported_at >= LINE_SECONDS / _REPORTS_PER_LINE
        if is_due or (is_urgent and own != self._reported):
            for name, count in own.items():
                self._store.add(name, count - self._reported[name])
            if self._selection is not None:
                self._store.set("informative", str(self._selection.informative_groups()))
            self._reported, self._reported_at = own, now

    def line(self) -> str:
        """Describe the rollout so far. The speed is that since the last line."""
        now, store = time.monotonic(), self._store
        finished, tokens = store.add("responses", 0), store.add("tokens", 0)
        speed = (tokens - self._line_tokens) / (now - self._line_at)
        self._line_tokens, self._line_at = tokens, now
        done = f"{finished:,} of {self._responses:,} responses finished"
        if self._selection is not None:
            found = f"{store.add('informative', 0):,} of {self._selection.wanted:,}"
            done = f"{finished:,} responses finished, {found} informative groups"
        return f"Sampling for {now - self._started_at:.0f} s: {done}, {speed:,.0f} tokens a second"
