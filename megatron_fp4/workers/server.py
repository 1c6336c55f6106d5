"""The main loop of a worker process: import the user's code, then run the pool's calls."""

import asyncio
import inspect
import itertools
import os
import threading
from collections import deque
from collections.abc import Awaitable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from megatron_fp4.errors import UserError
from megatron_fp4.workers.importing import describe_exception
from megatron_fp4.workers.protocol import (
    HEARTBEATS_PER_TIMEOUT,
    Answer,
    Call,
    Failure,
    Heartbeat,
    Loaded,
    LoadedProgram,
    Question,
    Restart,
    Result,
    Shutdown,
    Started,
)
from megatron_fp4.workers.supervisor import exit_forked_process, supervise


def main(descriptor: int, trainer_pid: int) -> None:
    """Become the supervisor, and fork a worker that talks to the pool over `descriptor`."""
    os.set_inheritable(descriptor, False)
    supervise(partial(_serve, Connection(descriptor)), trainer_pid)


def _serve(connection: Connection) -> None:
    with suppress(EOFError, ConnectionError):
        limits, program = connection.recv()
        loop = asyncio.new_event_loop()
        # The default executor has only a few threads for each core, which would cap the calls of
        # `asyncio.to_thread` far below `reward.concurrency`.
        loop.set_default_executor(ThreadPoolExecutor(limits.concurrency))
        asyncio.set_event_loop(loop)
        try:
            loaded = program.load()
        except UserError as error:
            connection.send(Failure(str(error)))
            return
        connection.send(Loaded(loaded.is_async, loaded.cleanup is not None, loaded.info))
        Server(connection, loaded, loop, limits.timeout_s / HEARTBEATS_PER_TIMEOUT).run()


@dataclass
class Server:
    """Runs the handler for each call, and awaits its result if that is awaitable.

    The handler is called on the main thread with no event loop running, as in a script, so a
    synchronous function may use `signal.alarm` or `asyncio.run`. All async calls share one loop.
    A thread reads the pool's messages, so an answer arrives even while the main thread is blocked.
    """

    connection: Connection
    program: LoadedProgram
    loop: asyncio.AbstractEventLoop
    heartbeat_s: float

    def __post_init__(self) -> None:
        self._pid = os.getpid()
        self._tasks: set[asyncio.Task[None]] = set()
        self._inbox: deque[Call | Shutdown | Exception] = deque()
        self._inbox_size = os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_CLOEXEC)
        self._send_lock = threading.Lock()
        self._question_numbers = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._paused: list[int] = []
        self._heartbeat: asyncio.TimerHandle | None = None
        self._uses_loop = False

    def run(self) -> None:
        threading.Thread(target=self._read_messages, name="pool messages", daemon=True).start()
        while not isinstance(message := self._next_message(), Shutdown):
            if isinstance(message, Exception):
                raise message
            self._start(message)
        self.loop.run_until_complete(self._shut_down())

    def ask(self, call_id: int, content: Any) -> Awaitable[Any]:
        number = next(self._question_numbers)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        answer.add_done_callback(lambda _: self._answers.pop(number))
        self.send(Question(call_id, number, content))
        return answer

    @contextmanager
    def pause_timeout(self, call_id: int) -> Iterator[None]:
        self._paused.append(call_id)
        try:
            yield
        finally:
            self._paused.remove(call_id)

    def send(self, message: object) -> None:
        self._exit_if_forked(None)
        with self._send_lock:
            self.connection.send(message)

    async def _shut_down(self) -> None:
        assert self.program.cleanup is not None
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(self.program.cleanup(), *self._tasks, return_exceptions=True)

    def _read_messages(self) -> None:
        """Hand each answer to the loop that waits for it, and all else to the main thread."""
        message = None
        while not isinstance(message, Exception):
            try:
                message = self.connection.recv()
            except Exception as error:
                message = error
            if not isinstance(message, Answer):
                self._inbox.append(message)
                os.eventfd_write(self._inbox_size, 1)
            elif (answer := self._answers.get(message.number)) is not None:
                answer.get_loop().call_soon_threadsafe(_set_result, answer, message.content)

    def _next_message(self) -> Call | Shutdown | Exception:
        # Async code may keep HTTP clients and the like, which need the loop between calls too.
        while self._uses_loop:
            self.loop.add_reader(self._inbox_size, self.loop.stop)
            self.loop.run_forever()
            self.loop.remove_reader(self._inbox_size)
            if self._inbox:
                break
        os.eventfd_read(self._inbox_size)
        return self._inbox.popleft()

    def _start(self, call: Call) -> None:
        self.send(Started(call.id))
        try:
            value = self.program.handler(call.payload, _CallContext(self, call.id))
        except BaseException as error:  # Even sys.exit() fails only this call.
            self._fail(call, error)
            return
        if not inspect.isawaitable(value):
            self.send(Result(call.id, value))
            return
        self._exit_if_forked(None)
        self._uses_loop = True
        self._tasks.add(task := self.loop.create_task(self._await_result(call, value)))
        task.add_done_callback(self._tasks.remove)
        self._heartbeat = self._heartbeat or self.loop.call_later(self.heartbeat_s, self._beat)

    async def _await_result(self, call: Call, pending: Awaitable[Any]) -> None:
        try:
            value = await pending
        except BaseException as error:
            self._fail(call, error)
        else:
            self.send(Result(call.id, value))

    def _beat(self) -> None:
        self.send(Heartbeat(frozenset(self._paused)))
        self._heartbeat = (
            self.loop.call_later(self.heartbeat_s, self._beat) if self._tasks else None
        )

    def _fail(self, call: Call, error: BaseException) -> None:
        self._exit_if_forked(error)
        self.send(Result(call.id, Failure(describe_exception(error))))

    def _exit_if_forked(self, error: BaseException | None) -> None:
        """End a child that the user's code forked, so that it never writes to the pool."""
        if os.getpid() != self._pid:
            exit_forked_process(error)


def _set_result(answer: asyncio.Future[Any], content: Any) -> None:
    if not answer.cancelled():
        answer.set_result(content)


class _CallContext:
    """Implements `protocol.CallContext` for one call."""

    def __init__(self, server: Server, call_id: int) -> None:
        self.ask = partial(server.ask, call_id)
        self.pause_timeout = partial(server.pause_timeout, call_id)
        self.restart_worker = partial(server.send, Restart())
