"""Environments as in TRL: objects whose public methods are tools, reset for each episode."""

import asyncio
import gc
import inspect
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from types import FunctionType, MethodType
from typing import Any

from megatron_fp4.episodes.messages import content_text
from megatron_fp4.episodes.tools import Tool, UserThread, ends_within, tool_schemas
from megatron_fp4.errors import UserError
from megatron_fp4.workers.importing import describe_exception

_CLOSE_TIMEOUT_S = 20.0


class Environment:
    """A user's environment object, with the thread on which it is built and called.

    observation: the text that its last `reset` returned.
    is_reusable: an episode clears this if its calls may still be running.
    """

    def __init__(self) -> None:
        self.instance: Any = None
        self.thread = UserThread()
        self.observation = ""
        self.is_reusable = True

    @property
    def tools(self) -> list[Tool]:
        """The public methods. Properties are not evaluated, since they may fail before `reset`."""
        not_tools = {"reset", "get_reward", *(["close"] if self._can_close else [])}
        return [
            getattr(self.instance, name)
            for name, member in inspect.getmembers_static(self.instance)
            if not (name.startswith("_") or name in not_tools)
            and isinstance(member, FunctionType | MethodType | classmethod | staticmethod)
            and (type(member) is staticmethod or inspect.ismethod(getattr(self.instance, name)))
        ]

    async def reset(self, row: dict[str, Any]) -> None:
        """Call `reset` with the columns that it takes."""
        parameters = inspect.signature(self.instance.reset).parameters
        has_kwargs = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        columns = {name: value for name, value in row.items() if has_kwargs or name in parameters}
        observation = await self.thread.call(self.instance.reset, **columns)
        self.observation = "" if observation is None else content_text(observation)

    async def close(self) -> None:
        """Call `close` and drop the object, which runs its `__del__`. An error is only printed."""
        if not await ends_within(asyncio.create_task(self._close()), _CLOSE_TIMEOUT_S):
            print(f"Closing an environment took over {_CLOSE_TIMEOUT_S:g} s.", file=sys.stderr)
        self.thread.close()

    async def _close(self) -> None:
        try:
            if self._can_close:
                await self.thread.call(self.instance.close)
        except (Exception, SystemExit) as error:
            print(f"Closing an environment failed: {describe_exception(error)}", file=sys.stderr)
        await self.thread.call(lambda: setattr(self, "instance", None))

    @property
    def _can_close(self) -> bool:
        """Whether it has a `close()`. One that needs arguments, as to close a door, is a tool."""
        try:
            inspect.signature(self.instance.close).bind()
        except (AttributeError, TypeError):
            return False
        return True


class EnvironmentPool:
    """A worker's environments. `factory` builds one only when all the others are in use."""

    def __init__(self, factory: Callable[[], Any], spec: str) -> None:
        self._factory = factory
        self._spec = spec
        self._idle: list[Environment] = []

    async def describe(self, other_tools: list[Tool]) -> tuple[dict[str, Any], ...]:
        """Return the schemas of all tools. This needs an instance: `__init__` may add methods."""
        environment = Environment()
        try:
            try:
                environment.instance = await environment.thread.call(self._factory)
            except Exception as error:
                raise UserError(
                    f"Calling {self._spec} with no arguments must give an environment, but it "
                    f"fails: {describe_exception(error)}."
                ) from error
            if not callable(getattr(environment.instance, "reset", None)):
                raise UserError(
                    f"{self._spec} has no method `reset`. Add one, which is given the row."
                )
            return tool_schemas([*other_tools, *environment.tools])
        finally:
            await environment.close()

    @asynccontextmanager
    async def lend(self, row: dict[str, Any]) -> AsyncIterator[Environment]:
        """Lend an environment that has been reset for `row`.

        If the block raises or is cancelled, the environment's state is unknown, so it is closed.
        """
        environment = await self._acquire(row)
        try:
            yield environment
        except BaseException:
            await environment.close()
            raise
        if environment.is_reusable and not environment.thread.was_abandoned:
            self._idle.append(environment)
        else:
            await environment.close()

    async def close(self) -> None:
        """Close the idle environments. Cancelling its episode closes one that is in use."""
        idle, self._idle = self._idle, []
        await asyncio.gather(*(environment.close() for environment in idle))
        await asyncio.to_thread(gc.collect)  # This runs `__del__` of those in reference cycles.

    async def _acquire(self, row: dict[str, Any]) -> Environment:
        """Reset an idle environment, or a new one if there is none or its `reset` raises.

        Which episode gets a used environment depends on timing. So an episode must not fail
        because of that environment's past, such as a connection that the server has dropped.
        """
        if self._idle:
            with suppress(Exception):
                return await self._reset(self._idle.pop(), row)
        return await self._reset(Environment(), row)

    async def _reset(self, environment: Environment, row: dict[str, Any]) -> Environment:
        try:
            if environment.instance is None:
                environment.instance = await environment.thread.call(self._factory)
            await environment.reset(row)
        except BaseException:
            await environment.close()
            raise
        return environment
