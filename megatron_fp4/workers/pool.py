"""A pool of reward workers, in which every job ends with its own grades or its own error."""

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

from megatron_fp4.config.training import RewardConfig
from megatron_fp4.errors import UserError
from megatron_fp4.rewards.grade import Grade
from megatron_fp4.rewards.protocol import (
    TICKS_PER_TIMEOUT,
    Answer,
    Ask,
    Begun,
    Job,
    Loaded,
    Note,
    Program,
    Refused,
    Tick,
    Told,
)
from megatron_fp4.rewards.worker import WorkerProcess

_LOAD_TIMEOUT_S = 300.0
_LONGEST_WAIT_S = 3600.0
# Jobs that shared a lost worker run again in groups this many times smaller, until one is alone.
_NARROWING = 8
# One that was waiting for the trainer is not suspected, unless it has lost this many workers.
_TRIES_TO_SUSPECT = 8

# Takes what a job says and, if that is a question, the function that responds to it.
Listener = Callable[[Any, Callable[[Any], None] | None], None]


@dataclass(eq=False)
class _Order:
    """A job that has no outcome yet. It may share a worker among at most `crowd` jobs."""

    job: Job
    crowd: int
    listener: Listener
    future: Future[list[Grade]] = field(default_factory=Future)
    ticks: int = 0
    has_begun: bool = False
    is_asking: bool = False
    tries: int = 0

    @property
    def size(self) -> int:
        return len(self.job.responses)

    def fail(self, error: str) -> None:
        self.future.set_result([Grade.failed(error)] * self.size)


@dataclass(eq=False)
class _Worker:
    """What the pool knows of one process.

    `overdue` are the orders that ran out of time in it. It then takes no more, and is ended once
    the others have finished, since only that ends the programs that the overdue ones started.
    """

    process: WorkerProcess = field(default_factory=WorkerProcess)
    last_heard: float = field(default_factory=time.monotonic)
    loaded: Loaded | None = None
    orders: dict[int, _Order] = field(default_factory=dict)
    overdue: list[_Order] = field(default_factory=list)

    def has_room_for(self, order: _Order) -> bool:
        if self.loaded is None or self.overdue:
            return False
        crowd = min(other.crowd for other in (order, *self.orders.values()))
        return len(self.orders) < (crowd if self.loaded.is_async else 1)


class Pool:
    """`reward.workers` processes, and a thread that serves them while the trainer samples.

    A program that cannot be loaded is refused on construction.
    """

    def __init__(self, config: RewardConfig, program: Program) -> None:
        self._config = config
        self._program = program
        self._ids = itertools.count()
        self._waiting: deque[_Order] = deque()
        self._told: deque[tuple[_Worker, Told]] = deque()
        self._workers: list[_Worker] = []
        self._wake = os.eventfd(0)
        self._lock = threading.Lock()
        self._ended_by: BaseException | None = None
        self._started: Future[Loaded] = Future()
        self._thread = threading.Thread(target=self._run, name="reward pool", daemon=True)
        self._thread.start()
        try:
            self.function = self._started.result()
        except BaseException:
            self.close()
            raise

    def submit(
        self, responses: list[dict[str, Any]], listener: Listener = lambda *_: None
    ) -> Future[list[Grade]]:
        """Queue one call of the function. If the pool has ended, the result raises the cause."""
        order = _Order(Job(next(self._ids), responses), self._config.concurrency, listener)
        with self._lock:
            if self._ended_by is None:
                self._waiting.append(order)
                os.eventfd_write(self._wake, 1)
            else:
                order.future.set_exception(self._ended_by)
        return order.future

    def close(self) -> None:
        with self._lock:
            if self._ended_by is None:
                self._ended_by = RuntimeError("The reward workers are closed.")
                os.eventfd_write(self._wake, 1)
        self._thread.join()

    def _run(self) -> None:
        try:
            while self._ended_by is None:
                self._start_workers()
                self._hand_out()
                self._pass_on()
                self._listen()
        except BaseException as error:
            with self._lock:
                self._ended_by = error
        futures: list[Future[Any]] = [self._started, *(order.future for order in self._waiting)]
        for worker in self._workers:
            worker.process.end()
            futures += [order.future for order in (*worker.orders.values(), *worker.overdue)]
        with self._lock:
            os.close(self._wake)
        for future in futures:
            if not future.done():
                future.set_exception(self._ended_by)

    def _start_workers(self) -> None:
        while sum(not worker.overdue for worker in self._workers) < self._config.workers:
            self._workers.append(worker := _Worker())
            worker.process.send((self._config, self._program))

    def _hand_out(self) -> None:
        while self._waiting:
            free = [worker for worker in self._workers if worker.has_room_for(self._waiting[0])]
            if not free:
                return
            worker = min(free, key=lambda worker: len(worker.orders))
            if not worker.orders:
                worker.last_heard = time.monotonic()
            order = self._waiting.popleft()
            order.ticks = 0
            order.has_begun = order.is_asking = False
            order.tries += 1
            worker.orders[order.job.id] = order
            worker.process.send(order.job)

    def _respond(self, worker: _Worker, id_: int, content: Any) -> None:
        """Queue the response to a job's question, from any thread."""
        with self._lock:
            if self._ended_by is None:
                self._told.append((worker, Told(id_, content)))
                os.eventfd_write(self._wake, 1)

    def _pass_on(self) -> None:
        while self._told:
            worker, told = self._told.popleft()
            if worker in self._workers and (order := worker.orders.get(told.id)):
                order.is_asking = False
                order.ticks = 0
                worker.process.send(told)

    def _listen(self) -> None:
        """Wait until a job is submitted, or a worker speaks, dies or has been silent too long."""
        now = time.monotonic()
        deadlines = {worker: worker.last_heard + self._patience(worker) for worker in self._workers}
        sources: list[Any] = [self._wake, *(worker.process for worker in self._workers)]
        ready = wait(sources, min(max(min(deadlines.values()) - now, 0.0), _LONGEST_WAIT_S))
        if self._wake in ready:
            os.eventfd_read(self._wake)
        for worker, deadline in deadlines.items():
            if worker.process in ready:
                self._receive(worker)
            elif deadline <= now:
                self._end(worker, has_crashed=False)

    def _patience(self, worker: _Worker) -> float:
        """The seconds for which `worker` may be silent."""
        if worker.loaded is None:
            return _LOAD_TIMEOUT_S
        sizes = (order.size for order in worker.orders.values())
        return self._config.timeout_s * max(sizes, default=math.inf)

    def _receive(self, worker: _Worker) -> None:
        message = worker.process.receive()
        worker.last_heard = time.monotonic()
        match message:
            case None:
                self._end(worker, has_crashed=True)
                return
            case Refused(reason):
                raise UserError(reason)
            case Loaded():
                worker.loaded = message
                if not self._started.done() and all(other.loaded for other in self._workers):
                    self._started.set_result(message)
            case Begun(id_) if id_ in worker.orders:
                worker.orders[id_].has_begun = True
            case Note(id_, content) if id_ in worker.orders:
                worker.orders[id_].listener(content, None)
            case Ask(id_, content) if id_ in worker.orders:
                worker.orders[id_].is_asking = True
                worker.orders[id_].listener(content, partial(self._respond, worker, id_))
            case Answer(id_, grades) if id_ in worker.orders:
                worker.orders.pop(id_).future.set_result(grades)
            case Tick():
                for order in list(worker.orders.values()):
                    order.ticks += not order.is_asking
                    if order.ticks > TICKS_PER_TIMEOUT * order.size:
                        worker.overdue.append(worker.orders.pop(order.job.id))
        if worker.overdue and not worker.orders:
            self._end(worker, has_crashed=False)

    def _end(self, worker: _Worker, *, has_crashed: bool) -> None:
        """End a worker, and settle its orders. Only one that ran alone can be blamed."""
        crash = f"crashed its process ({worker.process.end()})"
        subject = self._program.subject
        if worker.loaded is None:
            what = crash if has_crashed else f"took more than {_LOAD_TIMEOUT_S:g} s"
            raise UserError(f"Loading {self._program.spec} {what}. Check what it does on import.")
        self._workers.remove(worker)
        for order in worker.overdue:
            order.fail(f"{subject} {self._too_slow(order)}")
        suspects = list(worker.orders.values())
        # A worker may have died while idle. That excuse holds once, so that every order ends.
        is_suspect = any(order.has_begun or order.tries > 1 for order in suspects)
        if len(suspects) == 1 and is_suspect and not worker.overdue:
            culprit = suspects.pop()
            culprit.fail(f"{subject} {crash if has_crashed else self._too_slow(culprit)}")
        bystanders = [o for o in suspects if o.is_asking and o.tries < _TRIES_TO_SUSPECT]
        self._waiting.extendleft(reversed(bystanders))
        suspects = [order for order in suspects if order not in bystanders]
        for order in reversed(suspects):
            order.crowd = max(len(suspects) // _NARROWING, 1)
            self._waiting.appendleft(order)

    def _too_slow(self, order: _Order) -> str:
        return f"took more than {self._config.timeout_s * order.size:g} s (reward.timeout_s)"
