"""How ranks learn that another rank has failed. A checkpoint can only be saved by all of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

from megatron_fp4.errors import UserError
from megatron_fp4.parallel import world

BARRIER_TIMEOUT_SECONDS = 60


@contextmanager
def failing_together() -> Iterator[None]:
    """Raise on every rank if the block raises on any.

    Every rank must enter the block, and the block must not call a collective.
    """
    try:
        yield
    except BaseException as error:
        is_user_error = isinstance(error, UserError)
        cause = str(error) if is_user_error else f"Rank {world.rank()} failed: {error!r}"
        world.gather((UserError if is_user_error else RuntimeError)(cause))
        raise
    for failure in world.gather(None):
        if failure is not None:
            raise failure


class FailureBarrier:
    """A barrier that ranks enter after a failure. It times out if some rank has not failed.

    It has its own process group, since the other ranks may be blocked in any of the usual ones.
    Every rank must create it at about the same time.
    """

    def __init__(self) -> None:
        timeout = timedelta(seconds=BARRIER_TIMEOUT_SECONDS)
        self._group = dist.new_group(backend="gloo", timeout=timeout) if world.size() > 1 else None

    def wait(self) -> bool:
        """Wait for the other ranks, and return whether all of them arrived in time."""
        try:
            if self._group is not None:
                dist.barrier(self._group)
        except RuntimeError:  # Gloo's error for a timeout or a lost peer.
            return False
        return True
