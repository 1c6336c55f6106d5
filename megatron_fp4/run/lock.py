"""Keep two jobs out of one folder, also where `flock` holds only within a node.

Lustre's `localflock` and NFS's `nolock` are such mounts. So the holder also keeps rewriting a
file that names it, and a job on another node watches that file. No two clocks are compared.
"""

import fcntl
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from megatron_fp4.durable import writing_to
from megatron_fp4.errors import UserError
from megatron_fp4.terminal import say

_LOCK, _HOLDER = ".lock", ".lock-holder"
BEAT_SECONDS = 5.0
# A holder that has missed so many beats is dead.
_MISSED_BEATS = 12


def taken(run_dir: Path) -> UserError:
    return UserError(
        f"Another job is training in run.dir={run_dir}. Stop it, or choose another run.dir."
    )


def node_name() -> str:
    """Containers on two nodes may share a host name, but not a kernel."""
    return f"{socket.gethostname()}/{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"


@contextmanager
def lease(run_dir: Path) -> Iterator[None]:
    """Hold `run_dir`. A killed job frees it at once for its own node, and soon for the others."""
    holder, name = run_dir / _HOLDER, f"{node_name()} {uuid.uuid4().hex} "
    with writing_to(run_dir):
        run_dir.mkdir(parents=True, exist_ok=True)
        lock = (run_dir / _LOCK).open("a")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            alone_on_node = True
        except BlockingIOError as error:
            raise taken(run_dir) from error
        except OSError:  # The file system has no locks at all.
            alone_on_node = False
        with writing_to(run_dir):
            _claim(holder, name, alone_on_node)
        done = threading.Event()
        heart = threading.Thread(target=_beat, args=(holder, name, done), daemon=True)
        heart.start()
        try:
            yield
        finally:
            done.set()
            heart.join()
            with suppress(OSError):
                if holder.read_text().startswith(name):
                    holder.unlink()


def _claim(holder: Path, name: str, alone_on_node: bool) -> None:
    if (last := _read(holder)) is not None:
        if not (alone_on_node and last.startswith(f"{node_name()} ")):
            _await_silence(holder, last)
        holder.unlink(missing_ok=True)
    try:
        with holder.open("x") as file:
            file.write(name)
    except FileExistsError as error:
        raise taken(holder.parent) from error


def _await_silence(holder: Path, last: str) -> None:
    say(
        f"A job on {last.partition('/')[0] or 'another node'} has not released {holder.parent}. "
        f"Watching for {_MISSED_BEATS * BEAT_SECONDS:.0f} s whether it still runs."
    )
    for _ in range(_MISSED_BEATS):
        time.sleep(BEAT_SECONDS)
        if (now := _read(holder)) is None:
            return
        if now != last:
            raise taken(holder.parent)


def _read(holder: Path) -> str | None:
    """Opening the file anew is what makes a network file system drop its cached copy."""
    try:
        return holder.read_text(errors="replace")
    except FileNotFoundError:
        return None


def _beat(holder: Path, name: str, done: threading.Event) -> None:
    for beat in count():
        if done.wait(BEAT_SECONDS):
            return
        # A disk that fails is reported by the run's own writes.
        with suppress(OSError), holder.open("r+", errors="replace") as file:
            if file.read().startswith(name):
                file.seek(0)
                file.write(f"{name}{beat}")
            else:
                # This job stalled for so long that it was taken for dead. Even a save would harm.
                print(f"error: {taken(holder.parent)}", file=sys.stderr, flush=True)
                os._exit(2)
