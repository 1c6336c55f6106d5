"""Share requests among the replicas, and let one that runs dry take what others have not begun."""

from collections.abc import Sequence
from itertools import groupby

from megatron_fp4.parallel import world
from megatron_fp4.parallel.balance import balance
from megatron_fp4.rollouts.record import Request


class Shares:
    """Each replica's queue of groups. Every rank must create it, with the same arguments.

    A group stays together, to share its prompt, unless there are fewer groups than replicas.
    `sizes` are the most tokens that each request can have.
    """

    def __init__(self, requests: Sequence[Request], sizes: list[int]) -> None:
        replicas = world.data_parallel_size()
        runs = groupby(range(len(requests)), key=lambda index: requests[index].prompt_ids)
        groups = [list(indices) for _, indices in runs]
        if len(groups) < replicas:
            groups = [[index] for index in range(len(requests))]
        shares = balance([sum(sizes[index] for index in group) for group in groups], replicas)
        self._queues = [[groups[group] for group in share] for share in shares]
        self._store = world.new_store()
        self._replica = world.data_parallel_rank()
        self._sources = [(self._replica + step) % replicas for step in range(replicas)]
        self._claims = 0
        self.stolen = 0

    @property
    def largest(self) -> int:
        """The most requests that any replica starts with."""
        return max(sum(map(len, queue)) for queue in self._queues)

    @property
    def own(self) -> int:
        """The requests that this replica started with, and those that it took from others."""
        return sum(map(len, self._queues[self._replica])) + self.stolen

    def take(self, may_steal: bool) -> list[int]:
        """The indices of the next group, or none. All ranks of a replica call this together."""
        while self._sources and (may_steal or self._sources[0] == self._replica):
            source = self._sources[0]
            if (place := self._claim(source)) < len(self._queues[source]):
                group = self._queues[source][place]
                self.stolen += len(group) * (source != self._replica)
                return group
            self._sources.pop(0)
        return []

    def _claim(self, source: int) -> int:
        """The next place in that replica's queue. The leader draws it, and tells its ranks."""
        self._claims += 1
        key = f"claim/{self._replica}/{self._claims}"
        if world.is_replica_leader():
            self._store.set(key, str(self._store.add(f"taken/{source}", 1) - 1))
        return int(self._store.get(key))
