"""Sample a group of responses for each prompt, and grade each as soon as it has finished."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from megatron_fp4.config.sampling import SamplingConfig
from megatron_fp4.config.schema import Config
from megatron_fp4.data import Prompt, Tokenizer
from megatron_fp4.parallel import world
from megatron_fp4.plan.advice import explaining_out_of_memory
from megatron_fp4.rewards import Completion, Grade, Grader
from megatron_fp4.rewards.episodes.agent import Agent, Round
from megatron_fp4.rewards.episodes.episode import Outcome
from megatron_fp4.rollouts.files import rollout_row
from megatron_fp4.rollouts.record import Request, Rollout
from megatron_fp4.run.agreement import failing_together
from megatron_fp4.sampler import Sampler
from megatron_fp4.seeds import derive_seed
from megatron_fp4.terminal import progress
from megatron_fp4.training.stopwatch import Stopwatch


@dataclass(frozen=True)
class Response:
    """A rollout, with its decoded text and its grade, and the `outcome` of an agent's episode."""

    rollout: Rollout
    text: str
    grade: Grade
    outcome: Outcome | None = None


@dataclass(frozen=True, eq=False)
class Group:
    """The responses to one prompt, which are each other's baseline."""

    prompt: Prompt
    responses: list[Response]

    @property
    def grades(self) -> list[Grade]:
        """The grades of the responses whose grading did not fail."""
        return [response.grade for response in self.responses if response.grade.error is None]

    def rows(self, number: int, advantages: Sequence[float | None]) -> Iterator[dict[str, Any]]:
        """A row for each response, for a file that `score` reads. `number` names the group."""
        for response, advantage in zip(self.responses, advantages, strict=True):
            outcome = response.outcome
            yield {
                "group": number,
                "row": self.prompt.index,
                "data_source": self.prompt.data_source,
                "prompt": outcome.prompt if outcome else self.prompt.text,
                "text": response.text,
                "gold": self.prompt.ground_truth,
                **response.grade.columns,
                "advantage": advantage,
                **(outcome.columns if outcome else {}),
                **rollout_row(response.rollout, is_episode=outcome is not None),
            }


@dataclass(frozen=True)
class GroupSampler:
    """Turns prompts into graded groups. Every rank passes all prompts, and gets all groups."""

    sampler: Sampler
    grader: Grader
    tokenizer: Tokenizer
    config: Config
    agent: Agent | None = None

    def __call__(
        self,
        prompts: Sequence[Prompt],
        size: int,
        settings: SamplingConfig,
        key: tuple[int | str, ...],
        clock: Stopwatch,
    ) -> list[Group]:
        """A response's noise follows `key`, its prompt's place and its own place in the group."""
        requests = [
            Request(prompt.ids, derive_seed(*key, row, sample))
            for row, prompt in enumerate(prompts)
            for sample in range(size)
        ]
        each = [prompt for prompt in prompts for _ in range(size)]
        episodes = self.agent.play(each, requests, settings) if self.agent else None
        grading = _Grading(self.grader, self.tokenizer, each, size, episodes)
        with (
            clock("rollout"),
            explaining_out_of_memory("rollout", self.config),
            progress("sampling", len(requests)) as show,
        ):
            rollouts = self.sampler.generate(requests, settings, show, grading.add, episodes)
        clock.move(self.sampler.counts.switch_seconds, "rollout", "switch")
        with clock("reward"):
            responses = grading.finish(rollouts)
        return [Group(p, responses[row * size : (row + 1) * size]) for row, p in enumerate(prompts)]


class _Grading:
    """The calls of the reward function for one rollout: one a response, or if batched one a group.

    A call starts on the rank where its responses finish. What it gets never depends on timing.
    An episode whose own grade is final is in no call. `prompts` has one for each response.
    """

    def __init__(
        self,
        grader: Grader,
        tokenizer: Tokenizer,
        prompts: Sequence[Prompt],
        size: int,
        episodes: Round | None,
    ) -> None:
        self._grader = grader
        self._tokenizer = tokenizer
        self._prompts = prompts
        self._episodes = episodes
        self._per_call = size if grader.is_batched else 1
        self._rollouts: dict[int, Rollout] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._texts: dict[int, str] = {}
        self._started: list[range] = []
        self._calls: list[tuple[list[int], Future[list[Grade]]]] = []

    def add(self, index: int, rollout: Rollout) -> None:
        """Take response `index`, and start its call if that now has all of its responses."""
        self._rollouts[index] = rollout
        if self._episodes is not None:
            self._outcomes[index] = self._episodes.outcome(index)
        members = self._call_of(index)
        if all(member in self._rollouts for member in members):
            self._start(members)

    def finish(self, rollouts: Sequence[Rollout]) -> list[Response]:
        """Start the calls whose responses finished on several ranks, and wait for all."""
        parts = world.gather((self._started, self._outcomes))
        started = {members for calls, _ in parts for members in calls}
        self._outcomes = {index: o for _, outcomes in parts for index, o in outcomes.items()}
        self._rollouts = dict(enumerate(rollouts))
        every_call = map(self._call_of, range(0, len(rollouts), self._per_call))
        left = [members for members in every_call if members not in started]
        with failing_together():
            if self._episodes is not None:
                self._episodes.check_workers()
            for members in left[world.rank() :: world.size()]:
                self._start(members)
            grades = {
                index: grade
                for ungraded, call in self._calls
                for index, grade in zip(ungraded, call.result(), strict=True)
            }
        ours = {i: (text, self._grade(i, grades)) for i, text in self._texts.items()}
        return [
            Response(rollouts[index], text, grade, self._outcomes.get(index))
            for index, (text, grade) in enumerate(world.merge(ours))
        ]

    def _start(self, members: range) -> None:
        self._started.append(members)
        for index in members:
            self._texts[index] = self._tokenizer.decode(self._rollouts[index].response_ids.tolist())
        if ungraded := [index for index in members if self._needs_call(index)]:
            call = self._grader.submit([self._completion(index) for index in ungraded])
            self._calls.append((ungraded, call))

    def _needs_call(self, index: int) -> bool:
        return index not in self._outcomes or self._outcomes[index].needs_reward_function

    def _grade(self, index: int, called: dict[int, Grade]) -> Grade:
        own = self._outcomes[index].grade if index in self._outcomes else None
        if own is None:
            return called[index]
        return own + called[index] if index in called else own

    def _completion(self, index: int) -> Completion:
        prompt, rollout = self._prompts[index], self._rollouts[index]
        ids, reason = rollout.response_ids.tolist(), rollout.finish_reason
        if (outcome := self._outcomes.get(index)) is None:
            return Completion(prompt, self._texts[index], ids, reason)
        prompt = replace(prompt, text=outcome.prompt)
        return Completion(
            prompt, outcome.last_reply, ids, reason, outcome.transcript, outcome.environment
        )

    def _call_of(self, index: int) -> range:
        first = index - index % self._per_call
        return range(first, first + self._per_call)
