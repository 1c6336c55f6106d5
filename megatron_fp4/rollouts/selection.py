"""The interface through which dynamic sampling tells the sampler which requests it needs."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Window(NamedTuple):
    """What is known so far of the requests that a rollout needs. Each tuple has an entry per lane.

    starts: the lane's requests below this index should be started.
    cutoffs: its requests from this index on will not be used, and are aborted. It never rises.
    is_final: whether no cutoff can fall any more. They are then the same on every replica.
    """

    starts: tuple[int, ...]
    cutoffs: tuple[int, ...]
    is_final: bool


class Selection(Protocol):
    """Decides, while a rollout runs, which of its groups of requests are used.

    lanes: lists of groups, one list for each task. A group is a range of request indices. The
        rollout needs the first groups of each lane, and it turns out later how many.
    """

    lanes: Sequence[Sequence[range]]

    def window(self) -> Window:
        """Return the current window. A replica's leader calls this between two steps."""
