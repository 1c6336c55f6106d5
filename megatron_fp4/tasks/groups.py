"""Groups of graded responses to one prompt, and checks on their grades."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from megatron_fp4.data import Prompt
from megatron_fp4.errors import UserError
from megatron_fp4.rewards import Grade, Response
from megatron_fp4.rollouts.files import Row, rollout_row
from megatron_fp4.rollouts.record import Rollout


@dataclass(frozen=True, eq=False)
class Group:
    """The responses to one prompt, which serve as each other's baseline.

    task: the name of the prompt's task, which is empty if the config has no `tasks`.
    """

    prompt: Prompt
    responses: list[Response]
    task: str = ""

    @property
    def grades(self) -> list[Grade]:
        """The grades of the responses whose grading did not fail."""
        return [response.grade for response in self.responses if response.grade.error is None]

    @property
    def rewards(self) -> list[float]:
        """The rewards of all responses that are not left out. Failures have one too by default."""
        return [response.reward for response in self.responses if response.reward is not None]

    @property
    def signal(self) -> list[float | None]:
        """Each response's reward to learn from. If none was graded, there is nothing to learn."""
        is_graded = bool(self.grades)
        return [response.reward if is_graded else None for response in self.responses]

    def rows(self, number: int, advantages: Sequence[float | None]) -> Iterator[Row]:
        """Yield a rollout file's row for each sequence. `number` goes in the `group` column."""
        for response, advantage in zip(self.responses, advantages, strict=True):
            episode = response.episode
            for position, sequence in enumerate(response.sequences):
                yield {
                    **({"task": self.task} if self.task else {}),
                    "group": number,
                    "row": self.prompt.index,
                    "data_source": self.prompt.data_source,
                    "prompt": sequence.prompt_text,
                    "text": sequence.text,
                    "gold": self.prompt.ground_truth,
                    **response.grade.columns,
                    "advantage": advantage,
                    **(episode.columns(position, sequence) if episode else {}),
                    **rollout_row(sequence.rollout, is_episode=episode is not None),
                }


def all_responses(groups: Iterable[Group]) -> list[Response]:
    return [response for group in groups for response in group.responses]


def sampled_rollouts(groups: Iterable[Group]) -> list[Rollout]:
    """Return every sequence of every response, except those of episodes that sampled nothing."""
    return [r for response in all_responses(groups) for r in response.rollouts if r.sampled_tokens]


def by_task(groups: Iterable[Group]) -> dict[str, list[Group]]:
    """Sort the groups by the name of their task, keeping their order."""
    tasks: dict[str, list[Group]] = {}
    for group in groups:
        tasks.setdefault(group.task, []).append(group)
    return tasks


def reward_failures(groups: Sequence[Group], on_error: str | float) -> list[Group]:
    """Give each failed response the reward that `reward.on_error` sets.

    `groups` must be all of a task's in a step, or a whole evaluation set's, so that `lowest` is the
    same at any layout.
    """
    if on_error == "skip":
        return list(groups)
    earned = [grade.reward or 0.0 for group in groups for grade in group.grades]
    reward = min([0.0, *earned]) if on_error == "lowest" else float(on_error)

    def rewarded(response: Response) -> Response:
        grade = response.grade
        return (
            replace(response, grade=replace(grade, reward=reward)) if grade.has_failed else response
        )

    return [replace(group, responses=list(map(rewarded, group.responses))) for group in groups]


def check_part_exists(groups: Sequence[Group], key: str, part: str | None) -> None:
    """Refuse the config key `key` if it names a `part` that none of these grades has."""
    grades = [grade for group in groups for grade in group.grades]
    given = sorted({name for grade in grades for name in grade.parts})
    if part is not None and grades and part not in given:
        raise UserError(f"{key} is {part!r}, but the reward's parts are {given}.")
