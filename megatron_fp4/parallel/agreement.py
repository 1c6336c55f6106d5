"""Ways for the ranks to learn of each other's failures, since only all of them can save a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

from megatron_fp4.errors import UserError
from megatron_fp4.parallel import world

PATIENCE_SECONDS = 60


@contextmanager
def failing_together() -> Iterator[None]:
    """If the block raises on any rank, raise on all. All enter it, and it has no collective."""
    try:
        yield
    except BaseException as error:
        is_mistake = isinstance(error, UserError)
        cause = str(error) if is_mistake else f"Rank {world.rank()} failed: {error!r}"
        world.gather((UserError if is_mistake else RuntimeError)(cause))
        raise
    for failure in world.gather(None):
        if failure is not None:
            raise failure


class RollCall:
    """A barrier for ranks that have failed, which gives up on those that have not.

    It has a process group of its own, because the others may be waiting in any of the usual ones.
    Every rank must create it at about the same time.
    """

    def __init__(self) -> None:
        timeout = timedelta(seconds=PATIENCE_SECONDS)
        self._group = dist.new_group(backend="gloo", timeout=timeout) if world.size() > 1 else None

    def all_answer(self) -> bool:
        try:
            if self._group is not None:
                dist.barrier(self._group)
        except RuntimeError:  # Gloo's error for a timeout or a lost peer.
            return False
        return True
