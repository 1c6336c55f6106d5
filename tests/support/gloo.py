"""Gloo's worker threads, which can abort a process if they are alive when Python exits."""

from contextlib import suppress
from pathlib import Path

from tests.support.waiting import wait_until


def count_workers():
    names = []
    for thread in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # The thread has just exited.
            names.append((thread / "comm").read_text())
    return names.count("pt_gloo_runloop\n")


def assert_no_worker_is_left():
    # Linux still lists a thread for a moment after it is joined.
    wait_until(lambda: count_workers() == 0, lambda: f"{count_workers()} gloo workers run", 10)
