"""GRPO and its variants: sample groups of responses, grade them, update and requantise."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, groupby, pairwise

from megatron_fp4.config.schema import Config, warn_if_off_policy
from megatron_fp4.config.tasks import task_prefix
from megatron_fp4.errors import UserError
from megatron_fp4.learner.forward import score
from megatron_fp4.learner.loss import Example, loss_function, policy_loss
from megatron_fp4.learner.zero_gradient import drop_zero_gradient
from megatron_fp4.parallel import world
from megatron_fp4.parallel.agreement import failing_together
from megatron_fp4.rewards import RewardMonitor
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.run.log import StepReport
from megatron_fp4.tasks.dynamic_sampling import DynamicSampling
from megatron_fp4.tasks.groups import Group, all_responses, by_task
from megatron_fp4.tasks.stopwatch import Stopwatch
from megatron_fp4.tasks.task import about_task
from megatron_fp4.terminal import warn
from megatron_fp4.training.advantages import AdvantageFunction, overlong_penalty
from megatron_fp4.training.metrics import (
    discard_metrics,
    machine_metrics,
    rollout_metrics,
    sample_rows,
    task_metrics,
)
from megatron_fp4.training.steps import Callback
from megatron_fp4.training.trainer import Needs, Run, run_algorithm
from megatron_fp4.training.update import Minibatch, update_on_rollouts

# Each response's advantage, for the groups that a step trains on. None leaves a response out.
Advantages = dict[Group, list[float | None]]


def train(config: Config, callback: Callback | None = None) -> None:
    """Run the `train` command, from the newest checkpoint in `run.dir` if there is one."""
    config.check_trainable()
    warn_if_off_policy(config)
    _check_functions(config)
    run_algorithm(config, GRPO, callback)


def _check_functions(config: Config) -> None:
    """Load the advantage and the loss, so that a mistake in either shows before the run starts."""
    algorithm = config.algorithm
    loss = loss_function(algorithm)
    if "reference_logprobs" in loss.required and not config.uses_reference:
        raise loss.error(
            "takes reference_logprobs, but the run has no reference. Set reference.path"
        )
    used = AdvantageFunction(algorithm).plugin.kwargs | loss.kwargs
    if unused := [key for key in algorithm.kwargs if key not in used]:
        raise UserError(
            f"algorithm.kwargs has {', '.join(unused)}, which neither "
            f"algorithm.advantage={algorithm.advantage} nor algorithm.loss={algorithm.loss} takes."
        )


class GRPO:
    """Policy gradients with each response's group as its baseline."""

    @staticmethod
    def needs(config: Config) -> Needs:
        return Needs(
            command="train",
            rollouts=True,
            rewards=True,
            reference=config.uses_reference,
            updates_per_step=config.algorithm.minibatches,
        )

    def __init__(self, run: Run) -> None:
        self.run = run
        self.config = run.config
        self.advantage = AdvantageFunction(run.config.algorithm)
        self.sampling = DynamicSampling(run.mix)
        has_worked = run.checkpointer.saved.step > 0
        self.monitors = {name: RewardMonitor(has_worked=has_worked) for name in run.mix.tasks}

    def step(self, step: int) -> StepReport:
        clock = Stopwatch()
        # Sample and grade.
        sampled, kept = self._sample_groups(step, clock)
        advantages = self._shared_advantages(kept)
        self._write_rollouts(step, sampled, advantages)
        metrics = rollout_metrics(sampled) | task_metrics(sampled, kept)
        report = StepReport(metrics, samples=sample_rows(sampled))
        # Update and requantise.
        if any(group.grades for group in kept):
            update_on_rollouts(self.run, step, self._minibatches(advantages), report, clock)
        report.metrics |= {
            "speed/rollout": report.metrics["rollout/tokens"] / clock.seconds["rollout"],
            **(discard_metrics(self.run.sampler) if self.config.algorithm.resample_rounds else {}),
            **machine_metrics(self.run.learner.policy),
            **clock.metrics(),
        }
        return report

    def _sample_groups(self, step: int, clock: Stopwatch) -> tuple[list[Group], list[Group]]:
        """Return the step's graded groups, and those among them that dynamic sampling keeps."""
        sampled, kept = self.sampling.sample(self.run.sampler, step, clock)
        for name, groups in by_task(sampled).items():
            with about_task(name):
                warnings = self.monitors[name].check(all_responses(groups))
            for warning in warnings:
                warn(task_prefix(name) + warning)
        return sampled, kept

    def _minibatches(self, advantages: Advantages) -> Iterator[Minibatch]:
        """Split the groups' examples into `algorithm.minibatches`, each with its policy loss."""
        config, count = self.config, self.config.algorithm.minibatches
        limit = config.upper_bound.rollout.max_new_tokens
        # The sequences of one episode stay together, since they count as one response.
        responses = [
            list(own) for _, own in groupby(self._examples(advantages), lambda e: e.response)
        ]
        for first, end in pairwise(len(responses) * part // count for part in range(count + 1)):
            if minibatch := list(chain.from_iterable(responses[first:end])):
                loss = policy_loss(minibatch, config.algorithm, limit)
                yield drop_zero_gradient(minibatch, loss, config)

    def _examples(self, advantages: Advantages) -> list[Example]:
        """Pair each sequence with its advantage, and any extra log-probs that the loss uses."""
        config = self.config
        examples = []
        for group, values in advantages.items():
            for response, advantage in zip(group.responses, values, strict=True):
                is_cut = config.algorithm.mask_truncated and response.rollout.truncated
                masked = advantage is None or is_cut
                if response.sampled_tokens:  # An episode may fail before its first reply.
                    examples += [
                        Example(rollout, advantage or 0.0, masked, response=id(response))
                        for rollout in response.rollouts
                    ]
        if all(example.masked for example in examples):
            warn("Every response was truncated and so masked. Raise rollout.max_new_tokens.")

        batch = [example.rollout for example in examples]
        settings = config.rollout.temperature, config.learner.micro_batch_tokens
        if config.algorithm.tis_cap is not None:
            old = score(self.run.learner.policy, batch, *settings).logprobs
            examples = [replace(e, old=row) for e, row in zip(examples, old, strict=True)]
        return examples

    def _shared_advantages(self, groups: list[Group]) -> Advantages:
        """Compute the advantages on rank 0, so that ranks agree even if the function is random."""
        with failing_together():
            values = list(map(self._advantages, groups)) if world.rank() == 0 else []
        return dict(zip(groups, world.gather(values)[0], strict=True))

    def _advantages(self, group: Group) -> list[float | None]:
        """Return each response's advantage after the length penalty, or None to leave it out."""
        config = self.run.mix.tasks[group.task].config
        ramp = (config.reward.overlong_tokens, config.reward.overlong_penalty)

        def penalty(rollout: Rollout) -> float:
            positions_left = self.run.origin.architecture.max_positions - len(rollout.prompt_ids)
            limit = min(config.rollout.max_new_tokens, positions_left)
            return overlong_penalty(len(rollout.response_ids), limit, *ramp)

        rewards = [
            None if reward is None else reward + min(map(penalty, response.rollouts))
            for response, reward in zip(group.responses, group.signal, strict=True)
        ]
        return self.advantage(group, rewards)

    def _write_rollouts(self, step: int, sampled: list[Group], advantages: Advantages) -> None:
        """Write a rollout file if one is due. Groups that were not kept get null advantages."""
        every = self.config.run.rollouts_every
        if every and step % every == 0:
            rows = (
                row
                for number, group in enumerate(sampled)
                for row in group.rows(number, advantages.get(group, [None] * len(group.responses)))
            )
            self.run.log.write_rollouts(step, rows)
