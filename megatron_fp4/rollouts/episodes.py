"""The interface through which the sampler serves the turns of episodes."""

from collections.abc import Collection, Sequence
from typing import Protocol

from megatron_fp4.rollouts.record import Request, Rollout

# An episode's index, with a request for its next turn or, once it has ended, its main rollout.
EpisodeEvent = tuple[int, Request | Rollout]


class Episodes(Protocol):
    """Runs one episode for each request of a rollout.

    An episode may request a turn at any time, and several at once in different slots. Its last
    event is its rollout, which comes only after all its turns have been delivered.

    max_prompt_tokens: the length to which an episode may grow its prompt before its first turn.
        The sampler lowers it to what the KV cache holds, before any episode starts.
    """

    max_prompt_tokens: int

    def start(self, index: int) -> None:
        """Start the episode of request `index`."""

    def deliver(self, index: int, turn: Rollout, slot: int) -> None:
        """Give episode `index` the turn that it requested in `slot`."""

    def abort(self, indices: Collection[int]) -> None:
        """End these unfinished episodes, which then have no further events."""

    def poll(self, timeout: float) -> list[EpisodeEvent]:
        """Return the events since the last call, waiting up to `timeout` seconds for the first."""


class SingleTurns:
    """The smallest episodes: each requests one turn and ends with it, so none ever waits."""

    max_prompt_tokens = 0

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests
        self._events: list[EpisodeEvent] = []

    def start(self, index: int) -> None:
        self._events.append((index, self._requests[index]))

    def deliver(self, index: int, turn: Rollout, slot: int) -> None:
        self._events.append((index, turn))

    def abort(self, indices: Collection[int]) -> None:
        self._events = [event for event in self._events if event[0] not in indices]

    def poll(self, timeout: float) -> list[EpisodeEvent]:
        events, self._events = self._events, []
        return events
