"""Requests to stop after the current step: SIGTERM, SIGINT, SIGHUP or a file in `run.dir`."""

import os
import signal
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from megatron_fp4.parallel import world

STOP_FILE = "stop"
_NOTICE = b"\nStopping after this step, with a save. Ctrl-C aborts at once.\n"


class StopRequest:
    """Watches for a request to stop.

    Inside the `with` block a signal only sets a flag, which the training loop checks between
    steps. After one signal, Ctrl-C ends the process at once.
    """

    def __init__(self, run_dir: Path) -> None:
        self._file = run_dir / STOP_FILE
        self._signalled = False
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                self._previous[number] = signal.signal(number, self._on_signal)
            if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Under nohup it is ignored.
                self._previous[signal.SIGHUP] = signal.signal(signal.SIGHUP, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def is_pending(self) -> bool:
        """Return whether any rank was asked to stop. This is a collective."""
        is_asked = self._signalled or (world.rank() == 0 and self._file.exists())
        return bool(world.maximum(is_asked)[0])

    def acknowledge(self) -> None:
        """Remove the stop file, to tell the Slurm script that the run is saved and unfinished."""
        if world.rank() == 0:
            self._file.unlink(missing_ok=True)

    def _on_signal(self, *_: object) -> None:
        self._signalled = True
        # A second Ctrl-C must work inside a collective, where Python runs no signal handler.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if world.rank() == 0:
            # The interrupted code may hold the console's lock, so write to the descriptor. The
            # write can fail, because Ctrl-C also ends a `| tee`.
            with suppress(OSError):
                os.write(2, _NOTICE)
