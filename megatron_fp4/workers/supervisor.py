"""The parent of a reward worker, which sees to it that nothing a reward started outlives it.

The keeper runs none of the user's code. So it can clean up after a worker that has crashed or is
stuck inside a C call, and after a trainer that was killed.
"""

import ctypes
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import psutil

# Asks a keeper to end its worker. No terminal or scheduler sends this signal.
END_SIGNAL = signal.SIGRTMIN
# As in a shell, a keeper's exit code is this plus the signal that ended its worker.
SIGNALLED = 128

# A scheduler sends these to every process of a job, and the trainer needs grades to end its step.
_JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def keep(work: Callable[[], None], trainer_pid: int) -> NoReturn:
    """Run `work` in a child process. When it or the trainer ends, end all of its descendants."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {*_JOB_SIGNALS, signal.SIGCHLD, END_SIGNAL})
    _die_with(trainer_pid, END_SIGNAL)
    # Orphans come back to us, even those that have left their session.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    keeper_pid = os.getpid()
    if not (worker_pid := os.fork()):
        _become_worker(work, keeper_pid)
    code = _wait_for(worker_pid)
    with suppress(ProcessLookupError):
        os.killpg(worker_pid, signal.SIGKILL)
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for process in descendants:
            with suppress(ChildProcessError):
                os.waitpid(process.pid, 0)
    os._exit(code if code >= 0 else SIGNALLED - code)


def exit_as_python_would(error: BaseException | None) -> NoReturn:
    """End a forked process without unwinding into the code that it shares with its parent."""
    if error is None:
        os._exit(0)
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        os._exit(error.code or 0)
    traceback.print_exception(error)
    os._exit(1)


def _die_with(parent_pid: int, number: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent_pid:
        sys.exit()


def _wait_for(worker_pid: int) -> int:
    """The worker's exit code, or 0 if it is to be ended. Orphans are reaped meanwhile."""
    while signal.sigwait({signal.SIGCHLD, END_SIGNAL}) == signal.SIGCHLD:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == worker_pid:
                return os.waitstatus_to_exitcode(ended[1])
    return 0


def _become_worker(work: Callable[[], None], keeper_pid: int) -> NoReturn:
    try:
        os.setsid()  # A reward that signals its own group does not reach the keeper.
        _die_with(keeper_pid, signal.SIGKILL)
        _outlast_job_signals()
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        work()
    except BaseException as error:
        exit_as_python_would(error)
    exit_as_python_would(None)


def _outlast_job_signals() -> None:
    """Ignore the scheduler's signals in this process, but in none that the reward starts."""

    # A handler, since SIG_IGN would pass to the programs that the reward runs.
    def ignore(*_: object) -> None:
        pass

    usual = {number: signal.signal(number, ignore) for number in _JOB_SIGNALS}
    forking = threading.local()

    # A child may be terminated before it has run at all, so the signals wait until it is ready.
    def hold() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        for number, handler in usual.items():
            if signal.getsignal(number) is ignore:
                signal.signal(number, handler)
        release()

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=restore)
