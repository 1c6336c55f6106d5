"""Distillation: minimise the KL from a reference model, over the whole vocabulary at each token."""

import re
from dataclasses import replace
from itertools import chain

from megatron_fp4.config.schema import Config
from megatron_fp4.errors import UserError
from megatron_fp4.learner.loss import distillation_loss
from megatron_fp4.learner.master_weights import dither_master_weights
from megatron_fp4.rewards import UNGRADED, Grade
from megatron_fp4.run.log import StepReport
from megatron_fp4.tasks.groups import Group, all_responses, sampled_rollouts
from megatron_fp4.tasks.rollout import sample_groups
from megatron_fp4.tasks.stopwatch import Stopwatch
from megatron_fp4.terminal import warn
from megatron_fp4.training.algorithms.sft import SFT
from megatron_fp4.training.metrics import (
    machine_metrics,
    rollout_metrics,
    task_metrics,
    update_metrics,
)
from megatron_fp4.training.trainer import Needs, Run, run_algorithm
from megatron_fp4.training.update import Minibatch, update_on_rollouts

_REWARD_METRIC = re.compile(r"(tasks/[^/]+/)?reward/")


def distill(config: Config) -> None:
    """Run the `distill` command, from the newest checkpoint in `run.dir` if there is one."""
    if (
        not config.reference.path
        and config.reference.precision(config.precision) == config.precision
    ):
        raise UserError(
            f"The student and its reference are the same model in {config.precision.recipe}, so "
            "there is nothing to learn. Set precision.recipe=nvfp4 and reference.recipe=bf16, or "
            "set reference.path to a teacher."
        )
    run_algorithm(config, Distill)


class Distill:
    """One update in each step, on the student's own samples or on the data's replies."""

    @staticmethod
    def needs(config: Config) -> Needs:
        return Needs(command="distill", rollouts=config.distill.source == "student", reference=True)

    def __init__(self, run: Run) -> None:
        self.run = run
        self.config = run.config
        self.data = SFT(run) if self.config.distill.source == "data" else None
        if run.checkpointer.saved.step == 0:
            dither_master_weights(run.learner, self.config.run.seed)

    def step(self, step: int) -> StepReport:
        clock = Stopwatch()
        if self.data is None:
            report = self._learn_from_samples(step, clock)
        else:
            report = self._learn_from_data(self.data, step, clock)
        report.metrics |= machine_metrics(self.run.learner.policy) | clock.metrics()
        return report

    def _learn_from_samples(self, step: int, clock: Stopwatch) -> StepReport:
        groups = self._sample(step, clock)
        metrics = rollout_metrics(groups) | task_metrics(groups, groups)
        metrics = {key: x for key, x in metrics.items() if not _REWARD_METRIC.match(key)}
        metrics["speed/rollout"] = metrics["rollout/tokens"] / clock.seconds["rollout"]
        shown = groups[0].responses[0]
        sample = {"prompt": shown.prompt_text, "response": shown.text, "gold": shown.prompt.answer}
        task = {"task": groups[0].task} if groups[0].task else {}
        report = StepReport(metrics, samples=[task | sample | {"reward": shown.reward}])
        # An episode may end before its first reply.
        rollouts = sampled_rollouts(groups)
        if not rollouts:
            raise UserError("No episode of the step asked for a reply, so there is no text.")
        loss = distillation_loss(rollouts, self.config.distill.reverse_weight)
        update_on_rollouts(self.run, step, [Minibatch(rollouts, loss)], report, clock)
        return report

    def _learn_from_data(self, data: SFT, step: int, clock: Stopwatch) -> StepReport:
        learner, rollouts = self.run.learner, data.take(step)
        rate = self.run.learning_rate(step)
        loss = distillation_loss(rollouts, self.config.distill.reverse_weight)
        with clock("update"):
            scores = learner.backward(rollouts, 1.0, loss, self.run.reference)
            update = learner.step(rate)
        return StepReport(update_metrics([scores], [update]) | {"train/lr": rate})

    def _sample(self, step: int, clock: Stopwatch) -> list[Group]:
        """Sample the step's groups, warn of failed episodes, and write any rollout file."""
        run, every = self.run, self.config.run.rollouts_every
        sampled = sample_groups(run.sampler, run.mix.take(step), clock, graded=False)
        groups = list(map(_without_reward, sampled))
        responses = all_responses(groups)
        if errors := [response.grade.error for response in responses if response.grade.has_failed]:
            if len(errors) == len(responses):
                raise UserError(f"Every episode failed: {errors[0]}. Fix it, or its data.")
            warn(f"{len(errors)} of {len(responses)} episodes failed. The first: {errors[0]}")
        if every and step % every == 0:
            rows = (g.rows(number, [None] * len(g.responses)) for number, g in enumerate(groups))
            run.log.write_rollouts(step, chain.from_iterable(rows))
        return groups


def _without_reward(group: Group) -> Group:
    """Mark the responses that nothing graded as having no reward, which here is no failure."""
    responses = [
        replace(r, grade=Grade(None)) if r.grade == UNGRADED else r for r in group.responses
    ]
    return replace(group, responses=responses)
