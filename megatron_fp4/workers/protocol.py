"""The messages between the trainer and a reward worker, and what a worker runs.

A worker is first sent a `Program`, and says `Loaded` or `Refused`. From then on it says that it has
`Begun` each `Job`, and gives an `Answer` of the same id, in any order. It sends `Tick`s while it
has coroutines under way. In between, a job may send a `Note`, or `Ask` and wait until it is `Told`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from megatron_fp4.rewards.grade import Grade

# A coroutine's time is counted in ticks of its event loop, so that it is not charged for the time
# in which another one blocks that loop.
TICKS_PER_TIMEOUT = 50

Responses = list[dict[str, Any]]


@dataclass(frozen=True)
class Loaded:
    """How the function is called. `columns` are those that every data row must have for it."""

    is_async: bool
    is_batched: bool = False
    columns: tuple[str, ...] = ()
    tool_schemas: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True)
class Refused:
    """Why the function cannot be used."""

    reason: str


@dataclass(frozen=True)
class Job:
    """One call of the function. Each response is a dict of all that the function may ask for."""

    id: int
    responses: Responses


@dataclass(frozen=True)
class Begun:
    """The function is about to be called for a job, which may be at fault from now on."""

    id: int


@dataclass(frozen=True)
class Note:
    """What a job tells the trainer, and goes on."""

    id: int
    content: Any


@dataclass(frozen=True)
class Ask:
    """What a job asks of the trainer. Its clock stops, and starts anew when it is `Told`."""

    id: int
    content: Any


@dataclass(frozen=True)
class Told:
    """The trainer's response to an `Ask`."""

    id: int
    content: Any


@dataclass(frozen=True)
class Answer:
    """The grade of each response of a job."""

    id: int
    grades: list[Grade]


@dataclass(frozen=True)
class Tick:
    """A sign that the worker's event loop is running."""


class Line(Protocol):
    """A job's way to the trainer."""

    def tell(self, content: Any) -> None: ...

    async def ask(self, content: Any) -> Any: ...


@dataclass(frozen=True)
class Service:
    """A loaded program: `call` starts a job, and `read` grades its result for so many responses."""

    call: Callable[[Responses, Line], Any]
    read: Callable[[Any, int], list[Grade]]
    description: Loaded


class Program(Protocol):
    """The user's code that a pool runs. `spec` is its name in the config, `subject` in errors."""

    @property
    def spec(self) -> str: ...

    @property
    def subject(self) -> str: ...

    def load(self) -> Service:
        """Import it, in the worker. Raises `UserError` if it cannot work."""
