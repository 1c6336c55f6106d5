"""The tasks of a run, each with its own place in its data and its share of every step."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import lcm

from megatron_fp4.config.schema import Config
from megatron_fp4.data import Prompt, PromptStream
from megatron_fp4.seeds import derive_seed
from megatron_fp4.tasks.groups import Group, by_task, reward_failures
from megatron_fp4.tasks.rollout import GroupRequest
from megatron_fp4.tasks.task import Task


class Shares:
    """Divides each step's `prompts` among the tasks by their `weights`.

    A task gets its exact share, rounded down or up. The prompts that rounding down leaves over go
    to the tasks that are furthest behind. A step's result is a function of the arguments alone,
    so a checkpoint stores nothing for it.
    """

    def __init__(self, weights: Mapping[str, float], prompts: int, seed: int) -> None:
        exact = {name: Fraction(str(weight)) for name, weight in weights.items()}
        self._seed = seed
        # Shares are counted in whole units, `_unit` to a prompt, so that no error adds up.
        scale = lcm(*(weight.denominator for weight in exact.values()))
        self._unit = int(scale * sum(exact.values()))
        names = sorted(exact, key=lambda name: derive_seed("task ties", seed, name))
        self._shares = {name: int(scale * exact[name] * prompts) for name in names}
        self._step, self._steps = 0, self._count_steps()
        self._counts: Counter[str] = Counter()

    def order(self, step: int) -> list[str]:
        """Return the task of each prompt of `step`, in a seeded shuffle."""
        if step < self._step:
            self._step, self._steps = 0, self._count_steps()
        while self._step < step:
            self._step, self._counts = self._step + 1, next(self._steps)
        places = sorted(
            (derive_seed("task order", self._seed, step, name, number), name)
            for name, count in self._counts.items()
            for number in range(count)
        )
        return [name for _, name in places]

    def _count_steps(self) -> Iterator[Counter[str]]:
        whole = Counter({name: share // self._unit for name, share in self._shares.items()})
        parts = Counter({name: share % self._unit for name, share in self._shares.items()})
        parts, left_over = +parts, parts.total() // self._unit
        owed: Counter[str] = Counter()
        while True:
            owed.update(parts)
            rounded_up = [name for name, _ in owed.most_common(left_over)]
            owed.subtract(dict.fromkeys(rounded_up, self._unit))
            yield whole + Counter(rounded_up)


@dataclass
class Mix:
    """Draws each step's prompts from the `streams` of the `tasks`. Both are keyed by task name."""

    config: Config
    tasks: Mapping[str, Task]
    streams: Mapping[str, PromptStream]

    def __post_init__(self) -> None:
        config = self.config
        self.shares = Shares(config.task_weights, config.rollout.prompts_per_step, config.run.seed)

    @property
    def positions(self) -> dict[str, int]:
        """The rows that each task has visited so far."""
        return {name: stream.position for name, stream in self.streams.items()}

    @property
    def rows_visited(self) -> int:
        return sum(self.positions.values())

    @property
    def rows(self) -> int:
        return sum(len(stream.rows) for stream in self.streams.values())

    def take(self, step: int) -> list[GroupRequest]:
        """Ask for a group for each of the `rollout.prompts_per_step` prompts of `step`."""
        order = self.shares.order(step)
        prompts = {name: self.streams[name].take(count) for name, count in Counter(order).items()}
        return self._requests(step, order, prompts, range(1))

    def preview(self, step: int, rounds: int) -> list[GroupRequest]:
        """Ask for `rounds` times as many groups after those of `take`, without moving on.

        A task's groups end before a row that cannot be used, since that row may never be needed.
        """
        order = self.shares.order(step)
        counts = Counter(order).items()
        prompts = {name: self.streams[name].preview(rounds * count) for name, count in counts}
        return self._requests(step, order, prompts, range(1, rounds + 1))

    def reward_failures(self, groups: Sequence[Group]) -> list[Group]:
        """Give each failed response the reward that its task's `reward.on_error` sets."""
        rewarded = {
            name: iter(reward_failures(own, self.tasks[name].config.reward.on_error))
            for name, own in by_task(groups).items()
        }
        return [next(rewarded[group.task]) for group in groups]

    def _requests(
        self, step: int, order: list[str], prompts: Mapping[str, list[Prompt]], rounds: range
    ) -> list[GroupRequest]:
        unused = {name: iter(own) for name, own in prompts.items()}
        groups = []
        for round_ in rounds:
            for place, name in enumerate(order):
                if (prompt := next(unused[name], None)) is not None:
                    task, key = self.tasks[name], (self.config.run.seed, step, round_, place)
                    settings = task.config.rollout
                    groups.append(task.request(prompt, settings.group_size, settings, key))
        return groups
