"""The lock that keeps two jobs from training in the same `run.dir`.

A job holds two of filelock's locks. An `flock` refuses a second job at once, but on some mounts
(Lustre's `localflock`, NFS's `nolock`) it only holds within a node. So the job also holds a lease:
a marker file that a heartbeat thread keeps touching.

filelock's own takeover of an expired lease is not enough, so `_clear_dead_lease` does that part.
filelock needs `RENAME_EXCHANGE`, which NFS and Lustre lack. It never removes an empty marker. And
it trusts host names, which containers on two nodes may share.

filelock also gives a lease up for good if its marker is deleted, or cannot be touched for a minute.
Neither shows that another job has the folder, so `_Lease` takes the lease again unless one has.
"""

import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from filelock import FileLock, LeaseCompromise, SoftFileLease, Timeout

from megatron_fp4.durable import writing_to
from megatron_fp4.errors import UserError
from megatron_fp4.terminal import say

HEARTBEAT_SECONDS = 1.0
# A job on another node counts as dead once it has missed this many heartbeats.
EXPIRY_HEARTBEATS = 60


def in_use_error(run_dir: Path) -> UserError:
    return UserError(
        f"Another job is training in run.dir={run_dir}. Stop it, or choose another run.dir."
    )


@contextmanager
def lock_folder(run_dir: Path) -> Iterator[None]:
    """Create `run_dir` and hold it for this job. Raises `UserError` if a live job holds it."""
    flock = FileLock(run_dir / ".lock", blocking=False, fallback_to_soft=False)
    with ExitStack() as held:
        with writing_to(run_dir):
            run_dir.mkdir(parents=True, exist_ok=True)
            # Some file systems have no flock at all. There the lease alone holds the folder.
            with suppress(OSError), _refusing_if_held(run_dir):
                held.enter_context(flock)
            lease = _Lease(run_dir)
            held.callback(lease.release)
            with _refusing_if_held(run_dir):
                lease.acquire(has_flock=flock.is_locked)
        yield


class _Lease:
    """filelock's lease on a run's folder, which this job keeps until another job takes it.

    Each job that takes the folder touches `.lock-taken`. That file stays, so a job that was stalled
    also learns of another that has come and gone in the meantime.
    """

    def __init__(self, run_dir: Path) -> None:
        self._marker, self._stamp = run_dir / ".lock-holder", run_dir / ".lock-taken"
        self._lease = SoftFileLease(
            self._marker,
            blocking=False,
            thread_local=False,
            lease_duration=EXPIRY_HEARTBEATS * HEARTBEAT_SECONDS,
            heartbeat_interval=HEARTBEAT_SECONDS,
            on_compromise=self._recover,
        )
        self._own_marker: bytes | None = None
        self._own_stamp: int | None = None
        self._is_released = threading.Event()
        self._mutex = threading.Lock()

    def acquire(self, has_flock: bool) -> None:
        _clear_dead_lease(self._lease, has_flock)
        with self._mutex:
            self._take()

    def release(self) -> None:
        self._is_released.set()
        with self._mutex:
            self._lease.release()

    def _take(self) -> None:
        self._lease.acquire()
        self._own_marker = self._marker.read_bytes()
        self._own_stamp = None  # If a step below fails, no stamp can be taken for another job's.
        self._stamp.touch()
        self._own_stamp = _modified(self._stamp)

    def _recover(self, _: LeaseCompromise) -> None:
        """On the heartbeat's thread, try to take a lost lease again until that works."""
        while True:
            with self._mutex, suppress(OSError):
                if self._is_released.is_set():
                    return
                if self._is_taken():
                    _exit_without_saving(self._marker.parent)
                self._lease.release(force=True)
                self._take()
                return
            self._is_released.wait(HEARTBEAT_SECONDS)

    def _is_taken(self) -> bool:
        if self._own_stamp and _modified(self._stamp) not in (None, self._own_stamp):
            return True
        with suppress(FileNotFoundError):
            # An empty marker is one that a full disk did not let its job write.
            if self._marker.read_bytes() not in (b"", self._own_marker):
                return True
            self._marker.unlink()  # After a remount, filelock no longer knows its own marker.
        return False


@contextmanager
def _refusing_if_held(run_dir: Path) -> Iterator[None]:
    try:
        yield
    except Timeout as error:
        raise in_use_error(run_dir) from error


def _clear_dead_lease(lease: SoftFileLease, has_flock: bool) -> None:
    """Remove the marker that a killed job left, or refuse the folder if the heartbeat goes on.

    Only changes of the marker's time count, so the nodes' clocks need not agree.
    """
    marker = Path(lease.lock_file)
    if (first_seen := _modified(marker)) is None:
        return
    # filelock appends `?` and the PID namespace to a container's host name.
    host = owner.hostname.partition("?")[0] if (owner := lease.owner) else None
    # A job that never finished writing its marker is dead, and so is one on this node that no
    # longer holds the flock. Two heartbeats tell that apart from a namesake on another node.
    heartbeats = 2
    if host and not (has_flock and host == socket.gethostname()):
        heartbeats = EXPIRY_HEARTBEATS
        say(
            f"A job on {host} has not released {marker.parent}. "
            f"Waiting up to {lease.lease_duration:.0f} s to see whether it is still running."
        )
    for _ in range(heartbeats):
        time.sleep(HEARTBEAT_SECONDS)
        if (latest := _modified(marker)) is None:
            return
        if latest != first_seen:
            raise in_use_error(marker.parent)
    marker.unlink(missing_ok=True)


def _modified(path: Path) -> int | None:
    """Return a file's modification time, or None if there is no such file."""
    try:
        with path.open("rb") as file:  # Opening the file makes NFS drop its cached attributes.
            return os.fstat(file.fileno()).st_mtime_ns
    except FileNotFoundError:
        return None


def _exit_without_saving(run_dir: Path) -> NoReturn:
    """End a job whose folder was taken, as after a long stall. A save could harm the other run."""
    with suppress(OSError):
        message = f"error: Another job has taken over run.dir={run_dir}, so this one stops unsaved."
        print(message, file=sys.stderr, flush=True)
    os._exit(2)
