"""Keep all ranks of a replica informed of the episodes that run on its leader."""

from collections.abc import Collection, Sequence

from megatron_fp4.parallel import world
from megatron_fp4.rollouts.episodes import EpisodeEvent, Episodes, SingleTurns
from megatron_fp4.rollouts.record import Request, Rollout


class EpisodeRelay:
    """Gives every TP and PP rank each episode's events before the same step of the sampler.

    `episodes` run on the replica's leader, which broadcasts their events. Without them each request
    is a single turn, whose events every rank works out for itself. Every rank must create a relay.

    pending: the episodes that have started and not ended, and so have an event to come.
    starting: those among them that have not yet requested their first turn.
    """

    def __init__(self, requests: Sequence[Request], episodes: Episodes | None) -> None:
        self._episodes = episodes or SingleTurns(requests)
        self._runs_episodes = episodes is None or world.is_replica_leader()
        self._broadcast = None if episodes is None else world.replica_broadcast()
        self.pending: set[int] = set()
        self.starting: set[int] = set()

    def start(self, index: int) -> None:
        self.starting.add(index)
        self.pending.add(index)
        if self._runs_episodes:
            self._episodes.start(index)

    def deliver(self, index: int, turn: Rollout, slot: int) -> None:
        if self._runs_episodes:
            self._episodes.deliver(index, turn, slot)

    def abort(self, indices: Collection[int]) -> None:
        self.pending.difference_update(indices)
        self.starting.difference_update(indices)
        if self._runs_episodes:
            self._episodes.abort(indices)

    def poll(self, timeout: float) -> list[EpisodeEvent]:
        if not self.pending:
            return []
        events = self._episodes.poll(timeout) if self._runs_episodes else []
        if self._broadcast is not None:
            events = self._broadcast(events)
        for index, event in events:
            self.starting.discard(index)
            if isinstance(event, Rollout):
                self.pending.remove(index)
        return events
