"""Describe Python functions to the model, and run the calls that it makes of them."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from megatron_fp4.errors import UserError

Tool = Callable[..., Any]

_LENIENT = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)


class ToolError(Exception):
    """Why a call gave no output, in words for the model."""


def describe(tools: Sequence[Tool]) -> tuple[dict[str, Any], ...]:
    """The tools' JSON schemas, from their type hints and Google-style docstrings."""
    from transformers.utils import get_json_schema

    schemas = []
    for tool in tools:
        try:
            schemas.append(get_json_schema(tool))
        except Exception as error:  # Its own two kinds, and whatever a type hint raises.
            raise UserError(
                f"The tool {getattr(tool, '__name__', tool)} cannot be described to the model: "
                f"{error}. Give it type hints, and a docstring with a line for each argument "
                "under `Args:`."
            ) from error
    names = [tool.__name__ for tool in tools]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"Two tools are called {twice[0]}. Rename one.")
    return tuple(schemas)


class Toolbox:
    """One episode's tools. Its plain functions share one thread, and hold up no other episode."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = {tool.__name__: tool for tool in tools}
        self._thread = ThreadPoolExecutor(1)

    def add(self, tool: Tool) -> None:
        self._tools[tool.__name__] = tool

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    async def run(self, call: dict[str, Any]) -> Any:
        """The output of the model's `call`, or `ToolError`."""
        name = call["function"]["name"]
        if "error" in call:
            raise ToolError(call["error"])
        if name not in self._tools:
            raise ToolError(f"There is no tool {name!r}. The tools are: {', '.join(self._tools)}.")
        arguments = _validated(self._tools[name], call["function"]["arguments"])
        try:
            return await self.invoke(self._tools[name], **arguments)
        except (Exception, SystemExit) as error:
            raise ToolError(f"{type(error).__name__}: {error}") from error

    async def invoke(self, function: Tool, /, **arguments: Any) -> Any:
        """The result of a plain or an async function."""

        def call() -> Any:
            try:
                return function(**arguments)
            except StopIteration as error:  # A future cannot carry it, and would never end.
                raise RuntimeError("StopIteration") from error

        if inspect.iscoroutinefunction(function):
            return await function(**arguments)
        result = await asyncio.get_running_loop().run_in_executor(self._thread, call)
        return await result if inspect.isawaitable(result) else result


def _validated(tool: Tool, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments in the types that the tool declares, so that "3" serves for an int."""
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
        # An int is a float to Python, and converting it would round a long one.
        if not (type(arguments[name]) is int and type(value) is float):
            checked[name] = value
    return checked


@cache
def _adapters(function: Tool) -> dict[str, TypeAdapter[Any]]:
    """Each checks a list, as pydantic takes no settings for a type that may have its own."""
    hints = get_type_hints(function)
    hints.pop("return", None)
    return {name: TypeAdapter(list[hint], config=_LENIENT) for name, hint in hints.items()}  # type: ignore[valid-type]
