"""The one path from prompts to graded responses: a rollout, which any number of tasks share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap
from typing import TYPE_CHECKING

from megatron_fp4.config.sampling import SamplingConfig
from megatron_fp4.data import Prompt
from megatron_fp4.episodes.runner import EpisodeBatch
from megatron_fp4.parallel import world
from megatron_fp4.parallel.agreement import failing_together
from megatron_fp4.plan.advice import explaining_out_of_memory
from megatron_fp4.rewards import Response
from megatron_fp4.rollouts.episodes import SingleTurns
from megatron_fp4.rollouts.record import Request, Rollout
from megatron_fp4.sampler import Sampler
from megatron_fp4.tasks.episodes import MixedEpisodes
from megatron_fp4.tasks.grading import RolloutGrading
from megatron_fp4.tasks.groups import Group
from megatron_fp4.tasks.progress import rollout_progress
from megatron_fp4.tasks.selection import FirstInformative
from megatron_fp4.tasks.stopwatch import Stopwatch

if TYPE_CHECKING:
    from megatron_fp4.tasks.task import Task


@dataclass(frozen=True)
class GroupRequest:
    """Asks for a group of responses to one of a task's prompts: one for each of the `seeds`.

    settings: of these, only `max_new_tokens` may differ between the tasks of one rollout.
    """

    task: "Task"
    prompt: Prompt
    seeds: Sequence[int]
    settings: SamplingConfig


def request_ranges(groups: Sequence[GroupRequest]) -> list[range]:
    """Return the indices that each group's responses have in a rollout of all `groups`."""
    return list(starmap(range, pairwise([0, *accumulate(len(group.seeds) for group in groups)])))


def sample_groups(
    sampler: Sampler,
    groups: Sequence[GroupRequest],
    clock: Stopwatch,
    *,
    graded: bool = True,
    selection: FirstInformative | None = None,
    on_finish: Callable[[int, Response], None] = lambda *_: None,
) -> list[Group]:
    """Sample and grade `groups`, or those that `selection` needs. Every rank passes and gets all.

    If they are not `graded`, or their task has no grader, responses keep their episodes' grades.
    `on_finish` gets each response and its index on one rank, as soon as its last token is sampled
    and before the reward function has graded it.
    """
    if not groups:
        return []
    ranges = dict(zip(request_ranges(groups), groups, strict=True))
    group_of = [group for group in groups for _ in group.seeds]
    requests = [_request(group, seed) for group in groups for seed in group.seeds]
    batches = _play_episodes(group_of, requests)
    single_turns = SingleTurns(requests)
    owners = [batches.get(group.task.name, single_turns) for group in group_of]
    grading = RolloutGrading(
        [(indices, g.task.grader) for indices, g in ranges.items() if graded and g.task.grader],
        selection.watch if selection else None,
    )
    finished: dict[int, Response] = {}

    def finish(index: int, rollout: Rollout) -> None:
        task, prompt = group_of[index].task, group_of[index].prompt
        if task.name in batches:
            finished[index] = batches[task.name].response(index)
        else:
            text = task.model.tokenizer.decode(rollout.response_ids.tolist())
            finished[index] = Response(prompt, rollout, text)
        on_finish(index, finished[index])
        grading.submit_if_complete(index, finished)

    settings = max((group.settings for group in groups), key=lambda s: s.max_new_tokens)
    episodes = MixedEpisodes(owners) if batches else None
    with (
        clock("rollout"),
        explaining_out_of_memory("rollout", groups[0].task.config),
        rollout_progress(sampler, len(requests), selection) as show,
    ):
        rollouts = sampler.generate(requests, settings, show, finish, episodes, selection)
    clock.move(sampler.counts.switch_seconds, "rollout", "switch")
    if selection is not None:
        ranges = {r: ranges[r] for r in sorted(selection.needed_groups(), key=lambda r: r.start)}
    with clock("reward"):
        with failing_together():
            for batch in batches.values():
                batch.raise_pool_error()
        # Every rank has the prompts and the rollouts already, so only the rest is exchanged.
        needed = [index for indices in ranges for index in indices]
        own = {index: finished[index] for index in needed if index in finished}
        rest = world.merge({i: (r.text, r.grade, r.episode) for i, r in own.items()})
        responses = grading.finish(
            {
                index: Response(group_of[index].prompt, rollout, *fields)
                for index, rollout, fields in zip(needed, rollouts, rest, strict=True)
            }
        )
    return [Group(g.prompt, [responses[i] for i in r], g.task.name) for r, g in ranges.items()]


def _request(group: GroupRequest, seed: int) -> Request:
    stop = tuple(group.task.config.rollout.stop)
    return Request(group.prompt.ids, seed, group.settings.max_new_tokens, stop=stop)


def _play_episodes(
    group_of: Sequence[GroupRequest], requests: Sequence[Request]
) -> dict[str, EpisodeBatch]:
    """Return the episodes of each task that has any, by its name. All use the rollout's indices."""
    batches = {}
    for group in {group.task.name: group for group in group_of}.values():
        task = group.task
        assert task.episodes or not task.config.rollout.has_episodes, "No workers were started."
        if task.episodes:
            # Another task's rows must not be checked against this one's tools. They never start.
            prompts = [other.prompt if other.task is task else group.prompt for other in group_of]
            batches[task.name] = task.episodes.play(prompts, requests, group.settings)
    return batches
