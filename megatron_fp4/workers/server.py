"""What runs inside a reward worker: load the user's code, and answer jobs."""

import asyncio
import inspect
import os
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from megatron_fp4.errors import UserError
from megatron_fp4.rewards.functions import describe_exception
from megatron_fp4.rewards.grade import Grade
from megatron_fp4.rewards.keeper import exit_as_python_would, keep
from megatron_fp4.rewards.protocol import (
    TICKS_PER_TIMEOUT,
    Answer,
    Ask,
    Begun,
    Job,
    Note,
    Refused,
    Service,
    Tick,
    Told,
)


def main(descriptor: int, trainer_pid: int) -> None:
    os.set_inheritable(descriptor, False)
    keep(partial(_serve, Connection(descriptor)), trainer_pid)


def _serve(connection: Connection) -> None:
    with suppress(EOFError, ConnectionError):
        config, program = connection.recv()
        loop = asyncio.new_event_loop()
        # `asyncio.to_thread` would otherwise allow a few calls for each core, whatever the limit.
        loop.set_default_executor(ThreadPoolExecutor(config.concurrency))
        asyncio.set_event_loop(loop)
        try:
            service = program.load()
        except UserError as error:
            connection.send(Refused(str(error)))
            return
        connection.send(service.description)
        Server(connection, service, loop, config.timeout_s / TICKS_PER_TIMEOUT).run()


class Server:
    """A loop that calls the function for each job, and awaits what it returns if need be.

    The call itself is made on the main thread with no event loop running, as in a script, so a
    plain function may use `signal.alarm` or `asyncio.run`. All coroutines share one event loop.
    """

    def __init__(
        self,
        connection: Connection,
        service: Service,
        loop: asyncio.AbstractEventLoop,
        tick_s: float,
    ) -> None:
        self._connection = connection
        self._service = service
        self._loop = loop
        self._tick_s = tick_s
        self._pid = os.getpid()
        self._tasks: set[asyncio.Task[None]] = set()
        self._asking: dict[int, asyncio.Future[Any]] = {}
        self._next_tick: asyncio.TimerHandle | None = None
        self._has_awaited = False

    def run(self) -> None:
        while True:
            if self._has_awaited:  # Its clients need the loop between jobs too.
                self._run_loop_until_message()
            if self._connection.poll(0 if self._has_awaited else None):
                self._receive(self._connection.recv())

    def send(self, message: object) -> None:
        self._leave_if_forked(None)
        self._connection.send(message)

    async def ask(self, ask: Ask) -> Any:
        told = self._asking[ask.id] = self._loop.create_future()
        self.send(ask)
        return await told

    def _receive(self, message: Job | Told) -> None:
        if isinstance(message, Job):
            self._start(message)
        elif not (told := self._asking.pop(message.id)).cancelled():
            told.set_result(message.content)

    def _run_loop_until_message(self) -> None:
        self._loop.add_reader(self._connection, self._loop.stop)
        self._loop.run_forever()
        self._loop.remove_reader(self._connection)

    def _start(self, job: Job) -> None:
        self._connection.send(Begun(job.id))
        try:
            result = self._service.call(job.responses, _Line(self, job.id))
        except BaseException as error:  # Even sys.exit() fails only this job.
            self._answer(job, error=error)
            return
        if not inspect.isawaitable(result):
            self._answer(job, result)
            return
        self._leave_if_forked(None)
        self._has_awaited = True
        self._tasks.add(task := self._loop.create_task(self._finish(job, result)))
        task.add_done_callback(self._tasks.remove)
        self._next_tick = self._next_tick or self._loop.call_later(self._tick_s, self._tick)

    async def _finish(self, job: Job, pending: Awaitable[Any]) -> None:
        try:
            result = await pending
        except BaseException as error:
            self._answer(job, error=error)
        else:
            self._answer(job, result)

    def _tick(self) -> None:
        self.send(Tick())
        self._next_tick = self._loop.call_later(self._tick_s, self._tick) if self._tasks else None

    def _answer(self, job: Job, result: Any = None, error: BaseException | None = None) -> None:
        self._leave_if_forked(error)
        count = len(job.responses)
        if error is not None:
            grades = [Grade.failed(describe_exception(error))] * count
        else:
            grades = self._service.read(result, count)
        self._connection.send(Answer(job.id, grades))

    def _leave_if_forked(self, error: BaseException | None) -> None:
        """A child that the reward forked ends where it leaves the function, and never answers."""
        if os.getpid() != self._pid:
            exit_as_python_would(error)


@dataclass(frozen=True)
class _Line:
    server: Server
    job_id: int

    def tell(self, content: Any) -> None:
        self.server.send(Note(self.job_id, content))

    async def ask(self, content: Any) -> Any:
        return await self.server.ask(Ask(self.job_id, content))
