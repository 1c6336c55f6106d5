"""The trainer's handle on one worker process."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from megatron_fp4.terminal import printable
from megatron_fp4.workers.supervisor import SIGNAL_EXIT_BASE, TERMINATE_SIGNAL

_MAX_LINE_CHARS = 1 << 16

# The worker starts in a fresh interpreter. With multiprocessing, `fork` would copy the trainer's
# CUDA context, and `spawn` would import the trainer's `__main__`.
_BOOTSTRAP = (
    "import sys; sys.path[:] = {path!r}; from megatron_fp4.workers.server import main; "
    "main({descriptor}, {trainer_pid})"
)


class WorkerProcess:
    """Starts a supervisor with its worker, and holds the connection to that worker.

    Both processes end when the thread that created this object ends, because Linux sends its
    parent-death signal for the parent thread and not for the parent process.
    """

    def __init__(self) -> None:
        self._connection, worker_end = Pipe()
        with worker_end:
            code = _BOOTSTRAP.format(
                path=[str(entry) for entry in sys.path],
                descriptor=worker_end.fileno(),
                trainer_pid=os.getpid(),
            )
            self._supervisor = subprocess.Popen(
                [sys.executable, "-u", "-c", code],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="backslashreplace",
                pass_fds=[worker_end.fileno()],
                env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
                start_new_session=True,  # Ctrl-C in the terminal must not reach it.
            )
        self._sender = ThreadPoolExecutor(1)
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()

    def fileno(self) -> int:
        """Return a descriptor that is readable when the worker has sent a message or died."""
        return self._connection.fileno()

    def send(self, message: object) -> None:
        """Queue a message. This never blocks, because a hung worker would never read it."""
        self._sender.submit(self._connection.send, message)

    def receive(self) -> Any | None:
        """Return the worker's next message, or None if the worker has died."""
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            return None

    def terminate(self) -> str:
        """Kill the worker and its descendants. If it was dead already, return what killed it."""
        self._supervisor.send_signal(TERMINATE_SIGNAL)
        code = self._supervisor.wait()
        self._sender.shutdown(cancel_futures=True)
        self._connection.close()
        number = -code if code < 0 else code - SIGNAL_EXIT_BASE
        if code >= 0:  # The supervisor has killed every process that could still write.
            self._relay.join()
        return str(signal.strsignal(number)) if 0 < number < signal.NSIG else f"exit code {code}"

    def _relay_output(self) -> None:
        """Copy the worker's output to stderr, escaping control codes in printed responses."""
        assert self._supervisor.stdout is not None
        with self._supervisor.stdout as output:
            while line := output.readline(_MAX_LINE_CHARS):
                with suppress(OSError, ValueError):  # A closed terminal must not block the worker.
                    print(printable(line), end="", file=sys.stderr, flush=True)
