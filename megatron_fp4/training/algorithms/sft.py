"""Supervised training through the same learner, as a warm start for GRPO."""

from megatron_fp4.config.schema import Config
from megatron_fp4.data.demonstrations import Demonstrator
from megatron_fp4.learner.loss import likelihood_loss
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.run.log import StepReport
from megatron_fp4.training.metrics import machine_metrics, update_metrics
from megatron_fp4.training.stopwatch import Stopwatch
from megatron_fp4.training.trainer import Run, open_run


def sft(config: Config) -> None:
    """Train on the rows' own replies, from the newest checkpoint in `run.dir` if there is one."""
    with open_run(config, need_answers=False) as run:
        _demonstrator(run).check()
        for step in run.steps():
            run.finish_step(step, sft_step(run, step))


def sft_step(run: Run, step: int) -> StepReport:
    """One update on `rollout.prompts_per_step` rows."""
    clock = Stopwatch()
    rate = run.learner.learning_rate(step)
    rollouts = [
        Rollout(sequence.prompt_ids, sequence.response_ids, response_mask=sequence.is_taught)
        for row in run.prompts.take_as(run.config.rollout.prompts_per_step, _demonstrator(run))
        for sequence in row
    ]
    with clock("update"):
        scores = run.learner.backward(rollouts, 1.0, likelihood_loss(rollouts))
        update = run.learner.step(rate)
    metrics = update_metrics([scores], [update]) | machine_metrics(run.learner.policy)
    return StepReport({**metrics, "train/lr": rate, **clock.metrics()})


def _demonstrator(run: Run) -> Demonstrator:
    return Demonstrator(run.prompts.rows, run.origin.eos_ids, run.origin.architecture.max_positions)
