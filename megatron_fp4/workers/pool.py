"""A pool of worker processes, in which one call's crash or timeout never fails another call."""

import itertools
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import wait
from typing import Any

from megatron_fp4.errors import UserError
from megatron_fp4.workers.process import WorkerProcess
from megatron_fp4.workers.protocol import (
    HEARTBEATS_PER_TIMEOUT,
    Answer,
    Call,
    Failure,
    Heartbeat,
    Loaded,
    PoolLimits,
    Program,
    Question,
    Restart,
    Result,
    Shutdown,
    Started,
)

_LOAD_TIMEOUT_S = 300.0
_CLEANUP_TIMEOUT_S = 30.0
_MAX_WAIT_S = 3600.0
# When a worker is lost with several calls in it, any of them may be the cause. They are retried in
# sets this many times smaller, again and again, until the faulty call runs alone.
_RETRY_SPLIT = 8
# A call that was only waiting for the trainer when its worker was lost is retried without that
# splitting, until it has been tried this many times.
_MAX_BYSTANDER_ATTEMPTS = 8

# Receives a call's question, and the function through which to answer it.
QuestionListener = Callable[[Any, Callable[[Any], None]], None]


@dataclass(eq=False)
class _PendingCall:
    """A call that has no result yet.

    size: the number of items in the call. Each adds the pool's `timeout_s` to its time limit.
    max_concurrency: the most calls, itself included, that its worker may run at once.
    heartbeats: how long it has run since it started or last got an answer.
    """

    call: Call
    size: int
    max_concurrency: int
    on_question: QuestionListener
    future: Future[Any] = field(default_factory=Future)
    heartbeats: int = 0
    has_started: bool = False
    open_questions: int = 0
    attempts: int = 0

    @property
    def awaits_answer(self) -> bool:
        return self.open_questions > 0


@dataclass(eq=False)
class _Worker:
    """The pool's record of one worker process.

    timed_out: the async calls that ran out of time in it. A worker with such calls takes no new
        ones, and is terminated once its other calls have finished, because only terminating it
        also ends the subprocesses that the timed-out calls started.
    wants_restart: whether it has asked to be replaced once it has no calls.
    cleanup_deadline: set once it has been sent `Shutdown`, to the time at which it is killed.
    """

    process: WorkerProcess = field(default_factory=WorkerProcess)
    last_message_at: float = field(default_factory=time.monotonic)
    loaded: Loaded | None = None
    running: dict[int, _PendingCall] = field(default_factory=dict)
    timed_out: list[_PendingCall] = field(default_factory=list)
    wants_restart: bool = False
    cleanup_deadline: float | None = None

    @property
    def has_cleanup(self) -> bool:
        return self.loaded is not None and self.loaded.has_cleanup

    @property
    def is_restarting(self) -> bool:
        return self.loaded is None or self.cleanup_deadline is not None

    def start_cleanup(self) -> None:
        if self.cleanup_deadline is None:
            self.cleanup_deadline = time.monotonic() + _CLEANUP_TIMEOUT_S
            self.process.send(Shutdown())

    def has_room_for(self, pending: _PendingCall) -> bool:
        if self.loaded is None or self.timed_out:
            return False
        limit = min(other.max_concurrency for other in (pending, *self.running.values()))
        return len(self.running) < (limit if self.loaded.is_async else 1)


class Pool:
    """Runs `program` in worker processes, served by a background thread.

    The constructor waits until every worker has imported the program, and raises `UserError` if
    that fails. `info` is what the program reported when it loaded.
    """

    def __init__(self, limits: PoolLimits, program: Program) -> None:
        self._limits = limits
        self._program = program
        self._ids = itertools.count()
        self._queue: deque[_PendingCall] = deque()
        self._answers: deque[tuple[_Worker, Answer]] = deque()
        self._workers: list[_Worker] = []
        self._wakeup = os.eventfd(0)
        self._lock = threading.Lock()
        self._closed_by: BaseException | None = None
        self._ready: Future[Loaded] = Future()
        self._thread = threading.Thread(target=self._run, name="worker pool", daemon=True)
        self._thread.start()
        try:
            self.info = self._ready.result().info
        except BaseException:
            self.close()
            raise

    def submit(
        self, payload: Any, size: int = 1, on_question: QuestionListener = lambda *_: None
    ) -> Future[Any]:
        """Queue one call, which may take `size` times the pool's `timeout_s`.

        The future gives the handler's result or a `Failure`. It raises only if the pool itself has
        failed or is closed. `on_question` is called on the pool's thread.
        """
        call = Call(next(self._ids), payload)
        pending = _PendingCall(call, size, self._limits.concurrency, on_question)
        with self._lock:
            if self._closed_by is None:
                self._queue.append(pending)
                os.eventfd_write(self._wakeup, 1)
            else:
                pending.future.set_exception(self._closed_by)
        return pending.future

    def close(self) -> None:
        """End the workers, after the program's cleanup if it has one."""
        with self._lock:
            if self._closed_by is None:
                self._closed_by = RuntimeError("The worker pool is closed.")
                os.eventfd_write(self._wakeup, 1)
        self._thread.join()

    def _run(self) -> None:
        try:
            while self._closed_by is None:
                self._start_workers()
                self._dispatch_calls()
                self._send_answers()
                self._poll_workers()
        except BaseException as error:
            with self._lock:
                self._closed_by = error
        self._clean_up_workers()
        unfinished = list(self._queue)
        for worker in self._workers:
            worker.process.terminate()
            unfinished += [*worker.running.values(), *worker.timed_out]
        with self._lock:
            os.close(self._wakeup)
        for future in (self._ready, *(pending.future for pending in unfinished)):
            if not future.done():
                future.set_exception(self._closed_by)

    def _clean_up_workers(self) -> None:
        """Let the workers run the program's cleanup, and wait for them until its time limit."""
        waiting = [worker for worker in self._workers if worker.has_cleanup]
        for worker in waiting:
            worker.start_cleanup()
        deadline = time.monotonic() + _CLEANUP_TIMEOUT_S
        processes: list[Any] = [worker.process for worker in waiting]
        while processes and (left := deadline - time.monotonic()) > 0:
            ready = wait(processes, left)
            processes = [p for p in processes if p not in ready or p.receive() is not None]

    def _start_workers(self) -> None:
        while sum(not worker.timed_out for worker in self._workers) < self._limits.workers:
            self._workers.append(worker := _Worker())
            worker.process.send((self._limits, self._program))

    def _dispatch_calls(self) -> None:
        """Send queued calls, in order, each to the least busy worker that has room for it."""
        # A program with a cleanup keeps something for each concurrent call, such as a session with
        # a server. If one worker took another's share of the calls, it would keep that many more.
        has_cleanup = self._ready.done() and self._ready.result().has_cleanup
        if has_cleanup and any(worker.is_restarting for worker in self._workers):
            return
        while self._queue:
            free = [worker for worker in self._workers if worker.has_room_for(self._queue[0])]
            if not free:
                return
            worker = min(free, key=lambda worker: len(worker.running))
            if not worker.running:
                worker.last_message_at = time.monotonic()
            pending = self._queue.popleft()
            pending.heartbeats = pending.open_questions = 0
            pending.has_started = False
            pending.attempts += 1
            worker.running[pending.call.id] = pending
            worker.process.send(pending.call)

    def _queue_answer(self, worker: _Worker, call_id: int, number: int, content: Any) -> None:
        """Queue the answer to a call's question. Any thread may call this."""
        with self._lock:
            if self._closed_by is None:
                self._answers.append((worker, Answer(call_id, number, content)))
                os.eventfd_write(self._wakeup, 1)

    def _send_answers(self) -> None:
        while self._answers:
            worker, answer = self._answers.popleft()
            if worker in self._workers and (pending := worker.running.get(answer.id)):
                pending.open_questions -= 1
                pending.heartbeats = 0
                worker.process.send(answer)

    def _poll_workers(self) -> None:
        """Wait for new work, or for a worker to send a message, die or stay silent too long."""
        now = time.monotonic()
        deadlines = {
            worker: worker.cleanup_deadline
            or worker.last_message_at + self._silence_timeout(worker)
            for worker in self._workers
        }
        sources: list[Any] = [self._wakeup, *(worker.process for worker in self._workers)]
        ready = wait(sources, min(max(min(deadlines.values()) - now, 0.0), _MAX_WAIT_S))
        if self._wakeup in ready:
            os.eventfd_read(self._wakeup)
        for worker, deadline in deadlines.items():
            if worker.process in ready and now < (worker.cleanup_deadline or math.inf):
                self._receive(worker)
            elif deadline <= now:
                self._remove_worker(worker, has_crashed=False)

    def _silence_timeout(self, worker: _Worker) -> float:
        """Return the seconds without a message after which `worker` counts as hung."""
        if worker.loaded is None:
            return _LOAD_TIMEOUT_S
        sizes = (pending.size for pending in worker.running.values())
        return self._limits.timeout_s * max(sizes, default=math.inf)

    def _receive(self, worker: _Worker) -> None:
        message = worker.process.receive()
        worker.last_message_at = time.monotonic()
        running = worker.running
        match message:
            case None:
                self._remove_worker(worker, has_crashed=True)
                return
            case Failure(error):
                raise UserError(error)
            case Loaded():
                worker.loaded = message
                if not self._ready.done() and all(other.loaded for other in self._workers):
                    self._ready.set_result(message)
            case Started(id_) if id_ in running:
                running[id_].has_started = True
            case Question(id_, number, content) if id_ in running:
                running[id_].open_questions += 1
                running[id_].on_question(content, partial(self._queue_answer, worker, id_, number))
            case Result(id_, value) if id_ in running:
                running.pop(id_).future.set_result(value)
            case Restart():
                worker.wants_restart = True
            case Heartbeat(paused):
                for id_, pending in list(running.items()):
                    pending.heartbeats += not (pending.awaits_answer or id_ in paused)
                    if pending.heartbeats > HEARTBEATS_PER_TIMEOUT * pending.size:
                        worker.timed_out.append(running.pop(id_))
        if (worker.timed_out or worker.wants_restart) and not running:
            if worker.has_cleanup:
                worker.start_cleanup()
            else:
                self._remove_worker(worker, has_crashed=False)

    def _remove_worker(self, worker: _Worker, *, has_crashed: bool) -> None:
        """Terminate a worker, and fail or retry each of its calls.

        A call is blamed only if it was alone in the worker. Otherwise the calls are retried.
        """
        crash = f"crashed its process ({worker.process.terminate()})"
        if worker.loaded is None:
            what = crash if has_crashed else f"took more than {_LOAD_TIMEOUT_S:g} s"
            raise UserError(f"Loading {self._program.spec} {what}. Check what it does on import.")
        self._workers.remove(worker)
        for pending in worker.timed_out:
            self._fail(pending)
        lost = list(worker.running.values())
        # The worker may have died while idle, before a call reached it. That excuses a call only
        # on its first attempt, so that no call is retried for ever.
        may_be_guilty = any(pending.has_started or pending.attempts > 1 for pending in lost)
        if len(lost) == 1 and may_be_guilty and not worker.timed_out:
            self._fail(lost.pop(), crash if has_crashed else None)
        bystanders = [p for p in lost if p.awaits_answer and p.attempts < _MAX_BYSTANDER_ATTEMPTS]
        self._queue.extendleft(reversed(bystanders))
        suspects = [pending for pending in lost if pending not in bystanders]
        for pending in reversed(suspects):
            pending.max_concurrency = max(len(suspects) // _RETRY_SPLIT, 1)
            self._queue.appendleft(pending)

    def _fail(self, pending: _PendingCall, crash: str | None = None) -> None:
        """End a call with a `Failure`: that of `crash` if it is given, and else of a timeout."""
        seconds = self._limits.timeout_s * pending.size
        timeout = f"took more than {seconds:g} s ({self._limits.timeout_key})"
        pending.future.set_result(Failure(f"{self._program.subject} {crash or timeout}"))
