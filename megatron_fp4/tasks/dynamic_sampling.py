"""DAPO's dynamic sampling: train on groups whose rewards differ, in place of those that are equal.

Each task keeps its share of a step. It trains on its first informative groups in its data's order,
and its next step starts at the prompt after the last of them.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from megatron_fp4.rewards import Grade
from megatron_fp4.sampler import Sampler
from megatron_fp4.tasks.groups import Group, by_task, check_part_exists
from megatron_fp4.tasks.mix import Mix
from megatron_fp4.tasks.rollout import GroupRequest, request_ranges, sample_groups
from megatron_fp4.tasks.selection import Candidates, FirstInformative
from megatron_fp4.tasks.stopwatch import Stopwatch

# The share of informative groups that a job expects until it has seen a step. It only sets how
# many groups start at once.
_FIRST_GUESS = 2 / 3


def is_informative(grades: Sequence[Grade], part: str | None, on_error: str | float) -> bool:
    """Tell whether a group's rewards, or their `part`, differ. More grades never turn this false.

    It looks at this group alone, since which others belong to the step depends on the answer. So
    under `reward.on_error=lowest`, a failure counts as the group's lowest value, and at most 0.
    """
    graded = [grade for grade in grades if grade.error is None]
    values = {grade.parts.get(part, grade.reward) if part else grade.reward for grade in graded}
    if len(values) != 1 or on_error == "skip" or not any(grade.has_failed for grade in grades):
        return len(values) > 1
    value = values.pop() or 0.0
    return value > 0 if part or on_error == "lowest" else value != on_error


class DynamicSampling:
    """Samples each step of a `mix` in one rollout, with up to `algorithm.resample_rounds` more."""

    def __init__(self, mix: Mix) -> None:
        self._mix = mix
        self._config = mix.config.algorithm
        self._expected_shares = dict.fromkeys(mix.tasks, _FIRST_GUESS)
        self._tests = {
            name: partial(
                is_informative, part=self._config.resample_on, on_error=task.config.reward.on_error
            )
            for name, task in mix.tasks.items()
        }

    def sample(
        self, sampler: Sampler, step: int, clock: Stopwatch
    ) -> tuple[list[Group], list[Group]]:
        """Return all the groups that `step` needed, and those among them to train on."""
        mix, rounds = self._mix, self._config.resample_rounds
        first = mix.take(step)
        wanted = Counter(group.task.name for group in first)
        candidates = first + mix.preview(step, rounds)
        selection = self._select(candidates, wanted) if rounds else None
        sampled = sample_groups(sampler, candidates, clock, selection=selection)
        sampled = mix.reward_failures(sampled)
        if len(wanted) == len(mix.tasks):  # Otherwise an absent task may be the one with the part.
            check_part_exists(sampled, "algorithm.resample_on", self._config.resample_on)
        kept = {
            group
            for name, groups in by_task(sampled).items()
            for group in self._keep(name, groups, wanted[name])
        }
        return sampled, [group for group in sampled if group in kept]

    def _select(self, candidates: list[GroupRequest], wanted: Counter[str]) -> FirstInformative:
        lanes: dict[str, list[range]] = {name: [] for name in wanted}
        for group, indices in zip(candidates, request_ranges(candidates), strict=True):
            lanes[group.task.name].append(indices)
        return FirstInformative(
            [
                Candidates(groups, wanted[name], self._tests[name], self._expected_shares[name])
                for name, groups in lanes.items()
            ]
        )

    def _keep(self, name: str, groups: list[Group], wanted: int) -> list[Group]:
        """Choose a task's groups to train on, and move its data past all that it needed.

        If too few are informative, the first of the others fill its share, graded ones first.
        """
        verdicts = {g: self._tests[name]([r.grade for r in g.responses]) for g in groups}
        found = sum(verdicts.values())
        self._expected_shares[name] = (found + 1) / (len(groups) + 2)
        # If the preview ended at a bad row and found too few groups, this raises that row's error.
        needed = len(groups) if found == wanted else wanted * (1 + self._config.resample_rounds)
        self._mix.streams[name].take(needed - wanted)
        return sorted(groups, key=lambda g: (verdicts[g], bool(g.grades)), reverse=True)[:wanted]
