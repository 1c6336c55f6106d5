"""Supervised fine-tuning on the replies in the data, as a warm start for GRPO."""

from collections import Counter

from megatron_fp4.config.schema import Config
from megatron_fp4.data.demonstrations import DemonstrationBuilder
from megatron_fp4.learner.loss import likelihood_loss
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.run.log import StepReport
from megatron_fp4.tasks.stopwatch import Stopwatch
from megatron_fp4.training.metrics import machine_metrics, update_metrics
from megatron_fp4.training.trainer import Needs, Run, run_algorithm


def sft(config: Config) -> None:
    """Run the `sft` command, from the newest checkpoint in `run.dir` if there is one."""
    run_algorithm(config, SFT)


class SFT:
    """Maximum likelihood of the rows' replies: one update for `rollout.prompts_per_step` rows."""

    @staticmethod
    def needs(config: Config) -> Needs:
        return Needs(command="sft")

    def __init__(self, run: Run) -> None:
        self.run = run
        positions = run.origin.architecture.max_positions
        self.builders = {
            name: DemonstrationBuilder(stream.rows, run.origin.eos_ids, positions)
            for name, stream in run.mix.streams.items()
        }
        for builder in self.builders.values():
            builder.check()

    def take(self, step: int) -> list[Rollout]:
        """Return the training sequences of the rows of `step`: each task's share."""
        mix = self.run.mix
        return [
            Rollout(sequence.prompt_ids, sequence.response_ids, response_mask=sequence.loss_mask)
            for name, count in Counter(mix.shares.order(step)).items()
            for row in mix.streams[name].take_as(count, self.builders[name])
            for sequence in row
        ]

    def step(self, step: int) -> StepReport:
        clock, run = Stopwatch(), self.run
        rate, rollouts = run.learning_rate(step), self.take(step)
        with clock("update"):
            scores = run.learner.backward(rollouts, 1.0, likelihood_loss(rollouts))
            update = run.learner.step(rate)
        metrics = update_metrics([scores], [update]) | machine_metrics(run.learner.policy)
        return StepReport({**metrics, "train/lr": rate, **clock.metrics()})
