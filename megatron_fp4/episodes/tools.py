"""Describe Python functions to the model as tools, and run the model's calls of them."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from megatron_fp4.errors import UserError
from megatron_fp4.workers.protocol import HEARTBEATS_PER_TIMEOUT, CallContext

Tool = Callable[..., Any]

# How long a cancelled call gets to unwind.
_CANCEL_S = 1.0
_LENIENT = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)


class ToolError(Exception):
    """A tool call has failed. The message is shown to the model."""


def tool_schemas(tools: Sequence[Tool]) -> tuple[dict[str, Any], ...]:
    """Build the tools' JSON schemas from their type hints and Google-style docstrings."""
    from transformers.utils import get_json_schema

    schemas = []
    for tool in tools:
        try:
            schemas.append(get_json_schema(tool))
        except Exception as error:  # Evaluating a user's type hint may raise anything.
            raise UserError(
                f"The tool {getattr(tool, '__name__', tool)} cannot be described to the model: "
                f"{error}. Give it type hints, and a docstring with a line for each argument "
                "under `Args:`. A method that is no tool needs a name that starts with `_`."
            ) from error
    names = [tool.__name__ for tool in tools]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise UserError(f"Two tools are called {duplicates[0]}. Rename one.")
    return tuple(schemas)


class UserThread:
    """Calls the user's functions without blocking the event loop.

    Synchronous ones all run on one thread, because objects such as an SQLite connection work only
    on the thread that made them.

    was_abandoned: whether a call was cancelled, and so may still be running.
    """

    def __init__(self) -> None:
        self.was_abandoned = False
        self._executor = ThreadPoolExecutor(1)

    def close(self) -> None:
        self._executor.shutdown(wait=False)

    async def call(self, function: Tool, /, **arguments: Any) -> Any:
        def call() -> Any:
            try:
                return function(**arguments)
            except StopIteration as error:  # An asyncio future rejects it, and then hangs.
                raise RuntimeError("StopIteration") from error

        if inspect.iscoroutinefunction(function):
            return await function(**arguments)
        try:
            result = await asyncio.get_running_loop().run_in_executor(self._executor, call)
        except asyncio.CancelledError:  # A thread cannot be stopped, so later calls need another.
            self.close()
            self.was_abandoned, self._executor = True, ThreadPoolExecutor(1)
            raise
        return await result if inspect.isawaitable(result) else result


class Toolbox:
    """Runs one episode's tool calls, each within `timeout_s`.

    has_timed_out: whether a call ran out of time, and so may still be running.
    """

    def __init__(
        self, tools: Sequence[Tool], thread: UserThread, timeout_s: float, context: CallContext
    ) -> None:
        self._tools = {tool.__name__: tool for tool in tools}
        self._thread = thread
        self._timeout_s = timeout_s
        self._context = context
        self._thread_is_free = asyncio.Lock()
        self.has_timed_out = False

    async def run(self, call: dict[str, Any]) -> Any:
        """Run a tool call that the model made, and return its output or raise `ToolError`."""
        name = call["function"]["name"]
        if "error" in call:
            raise ToolError(call["error"])
        if name not in self._tools:
            raise ToolError(f"There is no tool {name!r}. The tools are: {', '.join(self._tools)}.")
        tool = self._tools[name]
        arguments = _validated(tool, call["function"]["arguments"])
        # A call's time starts when it gets the thread, and not while it waits for an earlier call.
        async with nullcontext() if inspect.iscoroutinefunction(tool) else self._thread_is_free:
            with self._context.pause_timeout():
                running = asyncio.create_task(self._invoke(tool, arguments))
                if await ends_within(running, self._timeout_s):
                    return running.result()
        self.has_timed_out = True
        self._context.restart_worker()  # Nothing else ends the tool's thread and subprocesses.
        raise ToolError(f"The call took more than {self._timeout_s:g} s, and was abandoned.")

    async def _invoke(self, tool: Tool, arguments: dict[str, Any]) -> Any:
        try:
            try:
                return await self._thread.call(tool, **arguments)
            except ValueError as error:
                # An environment's method is never repeated, since it may have changed its state.
                if inspect.ismethod(tool) or not _needs_main_thread(error):
                    raise
            return tool(**arguments)
        except (Exception, SystemExit) as error:
            raise ToolError(f"{type(error).__name__}: {error}") from error


def _needs_main_thread(error: ValueError) -> bool:
    """Tell whether a tool tried to set a signal handler, as TRL's SQL tool does for its timeout."""
    return any(str(e).startswith("signal only works in main") for e in (error, error.__context__))


async def ends_within(task: asyncio.Task[Any], seconds: float) -> bool:
    """Wait for `task`, and cancel it if it takes too long.

    Time is counted in short waits, so the task is not charged while other code blocks the loop.
    """
    try:
        for _ in range(HEARTBEATS_PER_TIMEOUT):
            await asyncio.wait([task], timeout=seconds / HEARTBEATS_PER_TIMEOUT)
            if task.done():
                return True
        return False
    finally:
        if task.cancel():
            await asyncio.wait([task], timeout=_CANCEL_S)


def _validated(tool: Tool, arguments: dict[str, Any]) -> dict[str, Any]:
    """Check the arguments and coerce them to the declared types, so that "3" serves as an int."""
    try:
        inspect.signature(tool).bind(**arguments)
    except TypeError as error:
        raise ToolError(f"Bad arguments for {tool.__name__}: {error}.") from None
    adapters = _adapters(getattr(tool, "__func__", tool))
    checked = dict(arguments)
    for name in filter(adapters.__contains__, arguments):
        try:
            value = adapters[name].validate_python([arguments[name]])[0]
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise ToolError(f"Bad argument {name} for {tool.__name__}: {problem}.") from None
        # An int stays an int where a float is declared, because converting could round it.
        if not (type(arguments[name]) is int and type(value) is float):
            checked[name] = value
    return checked


@cache
def _adapters(function: Tool) -> dict[str, TypeAdapter[Any]]:
    """Return a validator for each parameter, which takes the value in a one-item list.

    The list is there because pydantic refuses `config` for a type that has a config of its own.
    """
    hints = get_type_hints(function)
    hints.pop("return", None)
    return {name: TypeAdapter(list[hint], config=_LENIENT) for name, hint in hints.items()}  # type: ignore[valid-type]
