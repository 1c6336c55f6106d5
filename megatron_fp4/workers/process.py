"""The trainer's handle on one reward process."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from megatron_fp4.rewards.keeper import END_SIGNAL, SIGNALLED
from megatron_fp4.terminal import printable

_LONGEST_LINE = 1 << 16

# A fresh interpreter: `fork` would copy the CUDA context, and `spawn` would import `__main__`.
_BOOTSTRAP = (
    "import sys; sys.path[:] = {path!r}; from megatron_fp4.rewards.server import main; "
    "main({descriptor}, {trainer_pid})"
)


class WorkerProcess:
    """A worker under its keeper, and the connection to it.

    It ends with the thread that made it, since that is what Linux counts as its parent.
    """

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            code = _BOOTSTRAP.format(
                path=[str(entry) for entry in sys.path],
                descriptor=theirs.fileno(),
                trainer_pid=os.getpid(),
            )
            self._keeper = subprocess.Popen(
                [sys.executable, "-u", "-c", code],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="backslashreplace",
                pass_fds=[theirs.fileno()],
                env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
                start_new_session=True,  # Out of reach of Ctrl-C.
            )
        self._sender = ThreadPoolExecutor(1)
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()

    def fileno(self) -> int:
        """The descriptor that is readable when the process has sent a message or died."""
        return self._connection.fileno()

    def send(self, message: object) -> None:
        """Queue a message. This never waits, as a stuck worker reads nothing."""
        self._sender.submit(self._connection.send, message)

    def receive(self) -> Any | None:
        """The message that is waiting, or None if the process has died."""
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            return None

    def end(self) -> str:
        """End the worker and all that it started. Returns the cause, if it had died already."""
        self._keeper.send_signal(END_SIGNAL)
        code = self._keeper.wait()
        self._sender.shutdown(cancel_futures=True)
        self._connection.close()
        number = -code if code < 0 else code - SIGNALLED
        if code >= 0:  # The keeper has ended every process that could still write.
            self._relay.join()
        return str(signal.strsignal(number)) if 0 < number < signal.NSIG else f"exit code {code}"

    def _relay_output(self) -> None:
        """Rewards often print responses, which must not drive the terminal."""
        assert self._keeper.stdout is not None
        with self._keeper.stdout as output:
            while line := output.readline(_LONGEST_LINE):
                with suppress(OSError, ValueError):  # A closed terminal must not block the worker.
                    print(printable(line), end="", file=sys.stderr, flush=True)
