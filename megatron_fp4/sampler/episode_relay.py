"""The episodes of one replica, as all its ranks see them."""

from collections.abc import Sequence

from megatron_fp4.parallel import world
from megatron_fp4.rollouts.episodes import Episodes, Move, SingleTurns
from megatron_fp4.rollouts.record import Request, Rollout


class Roster:
    """Knows which episodes owe a move. Every TP and PP rank learns of a move at the same step.

    `episodes` run on the replica's leader, which passes their moves on while any is owed. Without
    them each request is a single turn, whose moves every rank knows. Every rank must create it.
    """

    def __init__(self, requests: Sequence[Request], episodes: Episodes | None) -> None:
        self._episodes = episodes or SingleTurns(requests)
        self._is_host = episodes is None or world.is_replica_leader()
        self._from_leader = None if episodes is None else world.replica_broadcast()
        self._owing: set[int] = set()
        self.starting: set[int] = set()

    @property
    def is_owed(self) -> bool:
        return bool(self._owing)

    def start(self, index: int) -> None:
        self.starting.add(index)
        self._owing.add(index)
        if self._is_host:
            self._episodes.start(index)

    def answer(self, index: int, turn: Rollout) -> None:
        self._owing.add(index)
        if self._is_host:
            self._episodes.answer(index, turn)

    def moves(self, patience: float) -> list[Move]:
        if not self._owing:
            return []
        moves = self._episodes.moves(patience) if self._is_host else []
        if self._from_leader is not None:
            moves = self._from_leader(moves)
        for index, _ in moves:
            self._owing.remove(index)
            self.starting.discard(index)
        return moves
