"""Find each task's first informative groups while one rollout runs, so that it has only one tail.

A task needs its candidate groups up to its last wanted informative one, in the data's order. That
cutoff is a function of the grades alone. How many groups run at a time is only a guess, and what
is started in vain is thrown away, so no result depends on timing, the batch size or the layout.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue

from megatron_fp4.parallel import world
from megatron_fp4.rewards import Grade
from megatron_fp4.rollouts.selection import Window

# Groups are started until the expected informative ones exceed those wanted by this many standard
# deviations. A surplus group is aborted early, whereas one that starts late lengthens the tail.
_MARGIN = 0.5


@dataclass(frozen=True)
class Candidates:
    """The groups that one task may sample in a step, of which it wants `wanted` informative ones.

    groups: the request indices of each, in the data's order.
    is_informative: judges a group by its grades so far. More grades must never turn it false.
    expected_share: a guess, above 0 and below 1, at the share of groups that are informative.
    """

    groups: Sequence[range]
    wanted: int
    is_informative: Callable[[Sequence[Grade]], bool]
    expected_share: float


class FirstInformative:
    """A `Selection` with a lane for each task's candidates. Every rank must create it.

    Each replica's leader appends what it learns of its own groups to a log that all ranks read.
    """

    def __init__(self, tasks: Sequence[Candidates]) -> None:
        self.lanes: Sequence[Sequence[range]] = [task.groups for task in tasks]
        self.wanted = sum(task.wanted for task in tasks)
        self._tasks = tasks
        self._places = {i: (task, g) for task in tasks for g in task.groups for i in g}
        self._finished_calls: SimpleQueue[tuple[range, Future[list[Grade]]]] = SimpleQueue()
        # A group is known by the index of its first request.
        self._own_grades: dict[int, list[Grade]] = defaultdict(list)
        self._graded: dict[int, int] = defaultdict(int)
        self._informative: set[int] = set()
        self._store = world.new_store()
        self._bytes_read = 0
        self._window = self._compute_window()

    def watch(self, indices: range, call: Future[list[Grade]]) -> None:
        """Take note of the grades of the responses `indices`, of one group, once `call` is done."""
        call.add_done_callback(lambda _: self._finished_calls.put((indices, call)))

    def window(self) -> Window:
        """Return the current window. After the rollout, every rank gets the final one."""
        self._publish_grades()
        if self._store.add("bytes", 0) > self._bytes_read:
            self._read_log()
            self._window = self._compute_window()
        return self._window

    def needed_groups(self) -> set[range]:
        """Return the groups that the rollout has needed. Call this once it is over."""
        lanes = zip(self.lanes, self.window().cutoffs, strict=True)
        return {group for lane, cutoff in lanes for group in lane if group.start < cutoff}

    def informative_groups(self) -> int:
        """Return how many of the wanted groups the last window knew of."""
        return sum(len(self._first_informative(task)) for task in self._tasks)

    def _first_informative(self, task: Candidates) -> list[range]:
        return [group for group in task.groups if group.start in self._informative][: task.wanted]

    def _compute_window(self) -> Window:
        starts, cutoffs, is_final = [], [], True
        for task in self._tasks:
            found = self._first_informative(task)
            cutoff = (found if len(found) == task.wanted else task.groups)[-1].stop
            # A replica that would otherwise be idle may as well start a group.
            for_idle_replicas = math.ceil(world.data_parallel_size() * task.wanted / self.wanted)
            due = task.groups[: max(self._groups_to_start(task), for_idle_replicas)]
            starts.append(min(due[-1].stop, cutoff))
            cutoffs.append(cutoff)
            is_final &= all(self._is_settled(g) for g in task.groups if g.start < cutoff)
        return Window(tuple(starts), tuple(cutoffs), is_final)

    def _is_settled(self, group: range) -> bool:
        return group.start in self._informative or self._graded[group.start] == len(group)

    def _groups_to_start(self, task: Candidates) -> int:
        mean = variance = 0.0
        for count, group in enumerate(task.groups):
            if mean - _MARGIN * math.sqrt(variance) >= task.wanted:
                return count
            chance = self._chance_of_informative(group, task.expected_share)
            mean, variance = mean + chance, variance + chance * (1 - chance)
        return len(task.groups)

    def _chance_of_informative(self, group: range, prior: float) -> float:
        """Apply Bayes' rule, as if the first grade that differs were equally likely anywhere."""
        if self._is_settled(group):
            return float(group.start in self._informative)
        ungraded = len(group) - self._graded[group.start]
        still_to_differ = prior * min(ungraded / (len(group) - 1), 1.0)
        return still_to_differ / (still_to_differ + 1 - prior)

    def _publish_grades(self) -> None:
        entries = ""
        while not self._finished_calls.empty():
            indices, call = self._finished_calls.get()
            task, group = self._places[indices.start]
            if group.start in self._informative:
                continue
            grades = self._own_grades[group.start]
            # A call raises only if its pool has failed. That error is raised after the rollout.
            has_raised = call.exception() is not None
            grades += [] if has_raised else call.result()
            entries += f"{group.start},{len(grades)},{has_raised or task.is_informative(grades):d} "
        if entries:
            # The count goes up first, so that whoever can read an entry also finds it counted.
            self._store.add("bytes", len(entries))
            self._store.append("log", entries)  # type: ignore[attr-defined]

    def _read_log(self) -> None:
        log = self._store.get("log")
        for entry in log[self._bytes_read :].split():
            start, graded, is_informative = map(int, entry.split(b","))
            self._graded[start] = graded
            if is_informative:
                self._informative.add(start)
        self._bytes_read = len(log)
