"""TRL's environments: an object for each episode, whose public methods are the tools."""

import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from megatron_fp4.errors import UserError
from megatron_fp4.rewards.episodes.chat import Chat
from megatron_fp4.rewards.episodes.messages import content_text
from megatron_fp4.rewards.episodes.tools import Tool, Toolbox
from megatron_fp4.rewards.functions import describe_exception

_NOT_TOOLS = ("reset", "get_reward")


class Environments:
    """Makes instances with `factory`, which is a class or a function without arguments."""

    def __init__(self, factory: Callable[[], Any], spec: str) -> None:
        self._factory = factory
        self._spec = spec

    def tools_to_describe(self) -> list[Tool]:
        """Those of an instance that is made for this, since `__init__` may add tools."""
        try:
            instance = self._factory()
        except Exception as error:
            raise UserError(
                f"Calling {self._spec} with no arguments must give an environment, but it fails: "
                f"{describe_exception(error)}."
            ) from error
        if not callable(getattr(instance, "reset", None)):
            raise UserError(f"{self._spec} has no method `reset`. Add one, which is given the row.")
        return _tools_of(instance)

    async def start(self, chat: Chat, toolbox: Toolbox, row: dict[str, Any]) -> Any:
        """A new instance, reset with those of the row's columns that `reset` takes."""
        instance = await toolbox.invoke(self._factory)
        for tool in _tools_of(instance):
            toolbox.add(tool)
        parameters = inspect.signature(instance.reset).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        columns = {name: value for name, value in row.items() if takes_any or name in parameters}
        if (observation := await toolbox.invoke(instance.reset, **columns)) is not None:
            chat.observe(content_text(observation))
        return instance


def _tools_of(instance: Any) -> list[Tool]:
    """Its public methods, found without reading a property, which may need `reset` first."""
    return [
        getattr(instance, name)
        for name, member in inspect.getmembers_static(instance)
        if isinstance(member, FunctionType | MethodType | classmethod)
        and not (name.startswith("_") or name in _NOT_TOOLS)
        and inspect.ismethod(getattr(instance, name))
    ]
