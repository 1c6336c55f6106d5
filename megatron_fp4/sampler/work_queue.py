"""Share a rollout's groups of requests among the data-parallel replicas."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from megatron_fp4.parallel import world
from megatron_fp4.parallel.balance import balance
from megatron_fp4.rollouts.record import Request

# The indices of requests that start together, on one replica.
Group = Sequence[int]


@dataclass
class _Queue:
    """The groups of one lane that were dealt to one replica.

    taken: how many of them are known to be claimed. The true count is in the shared store.
    """

    replica: int
    lane: int
    groups: Sequence[Group]
    taken: int = 0

    def is_due(self, position: int, starts: Sequence[int]) -> bool:
        return position < len(self.groups) and self.groups[position][0] < starts[self.lane]


class WorkQueue:
    """Queues of groups for each replica, with work stealing. Every rank must create it.

    shares: for each lane of a `Selection`, the groups of each replica. Without one there is a
        single lane.
    stolen: the requests that this replica has taken from other replicas' queues.
    """

    def __init__(self, shares: Sequence[Sequence[Sequence[Group]]]) -> None:
        self._queues = [
            _Queue(replica, lane, groups)
            for lane, by_replica in enumerate(shares)
            for replica, groups in enumerate(by_replica)
        ]
        self._store = world.new_store()
        self._replica, self._replicas = world.data_parallel_rank(), world.data_parallel_size()
        self._claims = 0
        self.stolen = 0

    @classmethod
    def balanced(cls, requests: Sequence[Request], max_lengths: list[int]) -> "WorkQueue":
        """Balance the queues by `max_lengths`, the most tokens that each request can reach.

        A group stays together, to share its prompt, unless there are fewer groups than replicas.
        """
        replicas = world.data_parallel_size()
        by_prompt = groupby(range(len(requests)), key=lambda index: requests[index].prompt_ids)
        groups = [list(indices) for _, indices in by_prompt]
        if len(groups) < replicas:
            groups = [[index] for index in range(len(requests))]
        shares = balance([sum(max_lengths[i] for i in group) for group in groups], replicas)
        return cls([[[groups[group] for group in share] for share in shares]])

    @classmethod
    def dealt_in_turn(cls, lanes: Sequence[Sequence[range]]) -> "WorkQueue":
        """Deal out the groups in turn, so that any first few of them are balanced.

        Each group stays whole, so that one rank has all its grades.
        """
        replicas = world.data_parallel_size()
        in_order = sorted(group.start for lane in lanes for group in lane)
        owners = {start: turn % replicas for turn, start in enumerate(in_order)}
        return cls(
            [
                [[g for g in lane if owners[g.start] == replica] for replica in range(replicas)]
                for lane in lanes
            ]
        )

    @property
    def largest_share(self) -> int:
        """The most requests that any replica starts with."""
        shares = [0] * self._replicas
        for queue in self._queues:
            shares[queue.replica] += sum(map(len, queue.groups))
        return max(shares)

    def own_share(self, starts: Sequence[int]) -> int:
        """Count this replica's own requests that are due, without those that it has stolen."""
        own = (queue for queue in self._queues if queue.replica == self._replica)
        return sum(len(group) for q in own for group in q.groups if group[0] < starts[q.lane])

    def take(self, starts: Sequence[int], may_steal: bool) -> tuple[int, Group] | None:
        """Return the next group that is below its lane's entry in `starts`, and that lane.

        All ranks of a replica call this together. Its own queues come first.
        """
        queues = [queue for queue in self._queues if may_steal or queue.replica == self._replica]
        while due := [queue for queue in queues if queue.is_due(queue.taken, starts)]:
            queue = min(due, key=self._priority)
            if self._claim(queue, starts):
                group = queue.groups[queue.taken - 1]
                self.stolen += len(group) * (queue.replica != self._replica)
                return queue.lane, group
        return None

    def _priority(self, queue: _Queue) -> tuple[int, int]:
        return (queue.replica - self._replica) % self._replicas, queue.groups[queue.taken][0]

    def _claim(self, queue: _Queue, starts: Sequence[int]) -> bool:
        """Try to claim the queue's next group, and update `taken`. The leader acts for its ranks.

        If two replicas race for the last group that is due, one starts a group that is not. That
        is harmless, whereas a claim cannot be undone.
        """
        self._claims += 1
        counter, key = f"taken/{queue.lane}/{queue.replica}", f"{self._replica}/{self._claims}"
        if world.is_replica_leader():
            taken = self._store.add(counter, 0)
            if is_due := queue.is_due(taken, starts):
                taken = self._store.add(counter, 1)
            self._store.set(key, f"{taken} {is_due and taken <= len(queue.groups):d}")
        queue.taken, has_claimed = map(int, self._store.get(key).split())
        return bool(has_claimed)
