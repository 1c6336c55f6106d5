"""The parent process of a worker, which kills every process that the worker leaves behind.

The supervisor runs none of the user's code. So it can still clean up when the worker has crashed or
is stuck inside a C call, and when the trainer has been killed.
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

# Asks a supervisor to kill its worker. No terminal or scheduler sends this signal.
TERMINATE_SIGNAL = signal.SIGRTMIN
# As in a shell, a supervisor's exit code is this plus the signal that killed its worker.
SIGNAL_EXIT_BASE = 128

# Slurm sends these to every process of a job. Workers must survive them, because the trainer needs
# its workers to finish the current step before it saves and stops.
_JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def supervise(work: Callable[[], None], trainer_pid: int) -> NoReturn:
    """Run `work` in a child process. When it or the trainer ends, kill all its descendants."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {*_JOB_SIGNALS, signal.SIGCHLD, TERMINATE_SIGNAL})
    _set_parent_death_signal(trainer_pid, TERMINATE_SIGNAL)
    # As a subreaper, this process adopts the worker's orphans, even those in another session.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    supervisor_pid = os.getpid()
    if not (worker_pid := os.fork()):
        _become_worker(work, supervisor_pid)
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
    os._exit(code if code >= 0 else SIGNAL_EXIT_BASE - code)


def exit_forked_process(error: BaseException | None) -> NoReturn:
    """Exit with Python's usual code for `error`, without unwinding into the parent's frames."""
    if error is None:
        os._exit(0)
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        os._exit(error.code or 0)
    traceback.print_exception(error)
    os._exit(1)


def _set_parent_death_signal(parent_pid: int, number: int) -> None:
    """Have Linux send signal `number` when the parent dies. Exit if it has died already."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent_pid:
        sys.exit()


def _wait_for(worker_pid: int) -> int:
    """Reap children until the worker exits, and return its exit code, or 0 if asked to kill it."""
    while signal.sigwait({signal.SIGCHLD, TERMINATE_SIGNAL}) == signal.SIGCHLD:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == worker_pid:
                return os.waitstatus_to_exitcode(ended[1])
    return 0


def _become_worker(work: Callable[[], None], supervisor_pid: int) -> NoReturn:
    try:
        os.setsid()  # If the user's code signals its process group, that spares the supervisor.
        _set_parent_death_signal(supervisor_pid, signal.SIGKILL)
        _ignore_job_signals()
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        work()
    except BaseException as error:
        exit_forked_process(error)
    exit_forked_process(None)


def _ignore_job_signals() -> None:
    """Ignore the scheduler's signals in this process, but not in those that it starts."""

    # This is a handler that does nothing, because SIG_IGN would be inherited across exec.
    def ignore(*_: object) -> None:
        pass

    original_handlers = {number: signal.signal(number, ignore) for number in _JOB_SIGNALS}
    forking = threading.local()

    # A child may be sent SIGTERM right after the fork, while it still has the handler above. So the
    # signals are blocked across the fork, until the child has restored the original handlers.
    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        for number, handler in original_handlers.items():
            if signal.getsignal(number) is ignore:
                signal.signal(number, handler)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)
