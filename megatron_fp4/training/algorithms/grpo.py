"""The RL loop: sample, grade, update, requantise."""

from dataclasses import replace
from itertools import pairwise

from megatron_fp4.config.schema import Config, warn_if_off_policy
from megatron_fp4.learner.forward import score
from megatron_fp4.learner.idle import without_idle
from megatron_fp4.learner.loss import Example, policy_loss
from megatron_fp4.plan.advice import explaining_out_of_memory
from megatron_fp4.rewards import RewardMonitor
from megatron_fp4.rollouts.gap import merged_gaps, mismatch_metrics
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.run.log import StepReport
from megatron_fp4.terminal import warn
from megatron_fp4.training.advantages import group_advantages, has_signal, overlong_penalty
from megatron_fp4.training.groups import Group
from megatron_fp4.training.guard import guard
from megatron_fp4.training.health import Health
from megatron_fp4.training.metrics import (
    check_grades,
    check_part,
    machine_metrics,
    rollout_metrics,
    sample_rows,
    update_metrics,
)
from megatron_fp4.training.stopwatch import Stopwatch
from megatron_fp4.training.trainer import Run, open_run
from megatron_fp4.weights.load import load_policy


def train(config: Config) -> None:
    config.check_trainable()
    warn_if_off_policy(config)
    with open_run(config) as run:
        grpo = GRPO(run)
        for step in run.steps():
            run.finish_step(step, grpo.step(step))


class GRPO:
    """The algorithm's steps, over the parts of a run."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.config = run.config
        self.monitor = RewardMonitor(has_worked=run.saved.step > 0)
        self.reference = None
        if self.config.algorithm.kl_coef:
            self.reference = load_policy(run.origin, self.config, trainable=False)

    def step(self, step: int) -> StepReport:
        clock = Stopwatch()
        sampled, kept = self._sample(step, clock)
        self._write_rollouts(step, sampled, kept)
        report = StepReport(rollout_metrics(sampled), samples=sample_rows(sampled))
        if any(group.grades for group in kept):
            self._update(step, kept, report, clock)
        report.metrics |= {
            "speed/rollout": report.metrics["rollout/tokens"] / clock.seconds["rollout"],
            **machine_metrics(self.run.learner.policy),
            **clock.metrics(),
        }
        return report

    def _sample(self, step: int, clock: Stopwatch) -> tuple[list[Group], list[Group]]:
        """Every group that was sampled, and those to learn from."""
        config = self.config
        wanted = config.rollout.prompts_per_step
        sampled: list[Group] = []
        for attempt in range(config.algorithm.resample_rounds + 1):
            prompts = self.run.prompts.take(wanted)
            key = (config.run.seed, step, attempt)
            sampled += self.run.sample(
                prompts, config.rollout.group_size, config.rollout, key, clock
            )
            check_part(sampled, "algorithm.resample_on", config.algorithm.resample_on)
            if sum(map(self._is_informative, sampled)) >= wanted:
                break
        check_grades(sampled, self.monitor)
        if len(sampled) == wanted:
            return sampled, sampled
        ranked = sorted(
            sampled, key=lambda g: (self._is_informative(g), bool(g.grades)), reverse=True
        )
        return sampled, ranked[:wanted]

    def _update(self, step: int, groups: list[Group], report: StepReport, clock: Stopwatch) -> None:
        """Learn from `groups` in minibatches, and add what that measures to `report`."""
        config = self.config
        learner = self.run.learner
        rate = learner.learning_rate(step)
        health = Health(learner.policy)
        scores = []
        updates = []
        trained = 0
        with clock("update"), explaining_out_of_memory("update", config):
            examples = self._examples(groups)
            for index, minibatch in enumerate(_split(examples, config.algorithm.minibatches)):
                loss = policy_loss(minibatch, config.algorithm, config.rollout.max_new_tokens)
                rollouts, loss = without_idle(minibatch, loss, config)
                trained += sum(rollout.input_length for rollout in rollouts)
                with health.watching():
                    scores.append(learner.backward(rollouts, config.rollout.temperature, loss))
                if index == 0:  # Only these were sampled by the weights that score them.
                    gaps = merged_gaps(rollouts, scores[0].logprobs)
                    guard(config, step, rollouts, gaps)
                updates.append(learner.step(rate))
        clock.move(sum(update.requantize_seconds for update in updates), "update", "switch")

        report.histograms["mismatch/gap"] = gaps
        report.metrics |= {
            **mismatch_metrics(gaps),
            **update_metrics(scores, updates),
            **health.metrics(),
            "train/lr": rate,
            "speed/update": trained / clock.seconds["update"],
        }

    def _is_informative(self, group: Group) -> bool:
        part = self.config.algorithm.resample_on
        return has_signal([g.parts.get(part, g.reward) if part else g.reward for g in group.grades])

    def _advantages(self, group: Group) -> list[float | None]:
        """Each response's advantage after the length penalty, or None if its grading failed."""
        config = self.config
        ramp = (config.reward.overlong_tokens, config.reward.overlong_penalty)

        def penalty(rollout: Rollout) -> float:
            room = self.run.origin.architecture.max_positions - len(rollout.prompt_ids)
            limit = min(config.rollout.max_new_tokens, room)
            return overlong_penalty(len(rollout.response_ids), limit, *ramp)

        rewards = [
            r.grade.reward + penalty(r.rollout) if r.grade.error is None else None
            for r in group.responses
        ]
        return group_advantages(rewards, config.algorithm.scale_by_std)

    def _examples(self, groups: list[Group]) -> list[Example]:
        config = self.config
        examples = []
        for group in groups:
            for response, advantage in zip(group.responses, self._advantages(group), strict=True):
                is_cut = config.algorithm.mask_truncated and response.rollout.truncated
                masked = advantage is None or is_cut
                if response.rollout.sampled_tokens:  # An episode may fail before its first reply.
                    examples.append(Example(response.rollout, advantage or 0.0, masked))
        if all(example.masked for example in examples):
            warn("Every response was truncated and so masked. Raise rollout.max_new_tokens.")

        batch = [example.rollout for example in examples]
        settings = config.rollout.temperature, config.learner.micro_batch_tokens
        if config.algorithm.tis_cap is not None:
            old = score(self.run.learner.policy, batch, *settings).logprobs
            examples = [replace(e, old=row) for e, row in zip(examples, old, strict=True)]
        if self.reference is not None:
            rows = score(self.reference, batch, *settings).logprobs
            examples = [replace(e, reference=row) for e, row in zip(examples, rows, strict=True)]
        return examples

    def _write_rollouts(self, step: int, sampled: list[Group], kept: list[Group]) -> None:
        """Write them if it is time. A group that dynamic sampling dropped has no advantages."""
        every = self.config.run.rollouts_every
        if every and step % every == 0:
            advantages = {group: self._advantages(group) for group in kept}
            dropped = [None] * self.config.rollout.group_size
            rows = (
                row
                for number, group in enumerate(sampled)
                for row in group.rows(number, advantages.get(group, dropped))
            )
            self.run.log.write_rollouts(step, rows)


def _split(examples: list[Example], parts: int) -> list[list[Example]]:
    edges = [len(examples) * part // parts for part in range(parts + 1)]
    return [examples[first:end] for first, end in pairwise(edges) if first < end]
