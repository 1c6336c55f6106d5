"""Count the bytes that expert parallelism sends in the forward."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Traffic:
    """Bytes that this rank has sent to other ranks, in dispatches and in combines.

    A policy owns one counter. The exchanges of the learner and of the sampler all add to it.
    """

    dispatch_bytes: int = 0
    combine_bytes: int = 0

    def add(self, other: "Traffic") -> None:
        self.dispatch_bytes += other.dispatch_bytes
        self.combine_bytes += other.combine_bytes

    def take(self) -> "Traffic":
        """Return the counts so far, and start again from zero."""
        taken = Traffic(self.dispatch_bytes, self.combine_bytes)
        self.dispatch_bytes = self.combine_bytes = 0
        return taken

    @contextmanager
    def set_aside(self) -> Iterator["Traffic"]:
        """Leave the block's traffic out of the counts. The yielded counter holds it afterwards."""
        before, aside = self.take(), Traffic()
        try:
            yield aside
        finally:
            aside.add(self.take())
            self.add(before)
