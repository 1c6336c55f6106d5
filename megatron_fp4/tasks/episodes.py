"""Serve the episodes and the single turns of several tasks in one rollout."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from megatron_fp4.rollouts.episodes import EpisodeEvent, Episodes, SingleTurns
from megatron_fp4.rollouts.record import Rollout

# While several tasks play episodes, each is waited for in turn, for at most this long.
_SLICE_SECONDS = 0.002


class MixedEpisodes:
    """Implements `Episodes` by passing each call on to `owners[index]`, that request's own."""

    def __init__(self, owners: Sequence[Episodes]) -> None:
        self._owners = owners
        self._all = list({id(owner): owner for owner in owners}.values())
        self._players = [owner for owner in self._all if not isinstance(owner, SingleTurns)]

    @property
    def max_prompt_tokens(self) -> int:
        return max(owner.max_prompt_tokens for owner in self._all)

    @max_prompt_tokens.setter
    def max_prompt_tokens(self, limit: int) -> None:
        for owner in self._all:
            owner.max_prompt_tokens = min(owner.max_prompt_tokens, limit)

    def start(self, index: int) -> None:
        self._owners[index].start(index)

    def deliver(self, index: int, turn: Rollout, slot: int) -> None:
        self._owners[index].deliver(index, turn, slot)

    def abort(self, indices: Collection[int]) -> None:
        by_owner: dict[int, set[int]] = defaultdict(set)
        for index in indices:
            by_owner[id(self._owners[index])].add(index)
        for owner in self._all:
            if own := by_owner[id(owner)]:
                owner.abort(own)

    def poll(self, timeout: float) -> list[EpisodeEvent]:
        timeout = timeout if len(self._players) == 1 else min(timeout, _SLICE_SECONDS)
        return [event for owner in self._all for event in owner.poll(timeout)]
