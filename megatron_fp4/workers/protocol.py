"""The messages between a pool and its workers, and the interface of the code that a worker runs.

    pool                          worker
    (PoolLimits, Program)  ->
                           <-     Loaded, or a Failure
    Call                   ->
                           <-     Started
                           <-     Question       (any number, also at once, each with its Answer)
    Answer                 ->
                           <-     Result
    Shutdown               ->                    (only if the program has a cleanup)

Async calls overlap, so every message about a call carries its id. A worker also sends `Heartbeat`s
for as long as it has async calls in flight.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

# An async call's time is counted in heartbeats of its event loop and not by the clock, so that a
# call is not charged for the time in which another call blocks that loop.
HEARTBEATS_PER_TIMEOUT = 50


@dataclass(frozen=True)
class PoolLimits:
    """The size of a pool, and the time limit of its calls.

    concurrency: the most async calls that one worker runs at once.
    timeout_key: the config key that sets `timeout_s`, for error messages.
    """

    workers: int
    concurrency: int
    timeout_s: float
    timeout_key: str


@dataclass(frozen=True)
class Loaded:
    """The worker has imported the program and is ready for calls. See `LoadedProgram`."""

    is_async: bool
    has_cleanup: bool
    info: Any


@dataclass(frozen=True)
class Call:
    """Asks the worker to run the program's handler on `payload`."""

    id: int
    payload: Any


@dataclass(frozen=True)
class Started:
    """The worker is about to run a call, so a crash from now on may be that call's fault."""

    id: int


@dataclass(frozen=True)
class Question:
    """A running call waits for the trainer. Its timeout pauses, and restarts at the `Answer`.

    number: tells the worker's questions apart. The `Answer` repeats it.
    """

    id: int
    number: int
    content: Any


@dataclass(frozen=True)
class Answer:
    """The trainer's answer to a call's `Question`."""

    id: int
    number: int
    content: Any


@dataclass(frozen=True)
class Result:
    """A call has ended. `value` is what the handler returned, or a `Failure`."""

    id: int
    value: Any


@dataclass(frozen=True)
class Failure:
    """Says why a program did not load, or that a call raised, timed out or crashed its worker."""

    error: str


@dataclass(frozen=True)
class Heartbeat:
    """Shows that the worker's event loop is still running. `paused` calls are not charged."""

    paused: frozenset[int]


@dataclass(frozen=True)
class Restart:
    """Asks the pool to replace this worker as soon as it has no calls."""


@dataclass(frozen=True)
class Shutdown:
    """Asks the worker to cancel its calls, run the program's cleanup and exit."""


class CallContext(Protocol):
    """What a running call can ask of its worker."""

    def ask(self, question: Any) -> Awaitable[Any]:
        """Send a question to the trainer at once. The event loop of any thread may call this."""

    def pause_timeout(self) -> AbstractContextManager[None]:
        """Stop the call's clock during a block that has a time limit of its own."""

    def restart_worker(self) -> None:
        """Have the worker replaced once it is idle, to end whatever this call has left running."""


# Runs one call on its payload. It returns the call's result, or an awaitable of that result.
Handler = Callable[[Any, CallContext], Any]


@dataclass(frozen=True)
class LoadedProgram:
    """A program that a worker has imported.

    is_async: whether the worker can run several calls at once.
    info: whatever the program wants the trainer to know about the code that it imported.
    cleanup: releases what the program keeps between calls, before the worker exits.
    """

    handler: Handler
    is_async: bool
    info: Any
    cleanup: Callable[[], Awaitable[None]] | None = None


class Program(Protocol):
    """The user's code that a pool runs. It is pickled and sent to every worker."""

    @property
    def spec(self) -> str:
        """The code's name in the config, such as `file.py:name`."""

    @property
    def subject(self) -> str:
        """What error messages call the code, such as "the episode"."""

    def load(self) -> LoadedProgram:
        """Import the code, inside the worker. Raise `UserError` if it cannot work."""
