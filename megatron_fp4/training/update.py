"""The optimizer updates of one step, for any algorithm that trains on its own rollouts."""

from collections.abc import Iterable
from contextlib import nullcontext

from megatron_fp4.learner.forward import Scores
from megatron_fp4.learner.zero_gradient import Minibatch
from megatron_fp4.plan.advice import explaining_out_of_memory
from megatron_fp4.rollouts.gap import merged_gaps, mismatch_metrics
from megatron_fp4.run.log import StepReport
from megatron_fp4.tasks.stopwatch import Stopwatch
from megatron_fp4.training.guard import check_mismatch
from megatron_fp4.training.health import Health
from megatron_fp4.training.metrics import draft_metrics, update_metrics
from megatron_fp4.training.steps import Run

__all__ = ["Minibatch", "update_on_rollouts"]


def update_on_rollouts(
    run: Run, step: int, minibatches: Iterable[Minibatch], report: StepReport, clock: Stopwatch
) -> None:
    """Update and requantise the weights once for each minibatch, and add the metrics to `report`.

    Before any weight changes, the learner's log-probs are compared with the sampler's. The work
    that a lazy `minibatches` does counts as `time/update`, and so does the reference's forward.
    A learned drafter trains on the first minibatch, also before any weight changes.
    """
    config, learner = run.config, run.learner
    rate = run.learning_rate(step)
    health = Health(learner.policy)
    scores, updates = [], []
    tokens = 0
    with clock("update"), explaining_out_of_memory("update", config):
        for index, minibatch in enumerate(minibatches):
            tokens += sum(rollout.input_length for rollout in minibatch.rollouts)
            rollouts = [*minibatch.forward_only, *minibatch.rollouts]
            drafter = run.drafter if index == 0 else None
            with (
                health.watching() if index == 0 else nullcontext(),
                drafter.recording(rollouts) if drafter else nullcontext(),
            ):
                scores.append(_compute_gradient(run, minibatch))
            if index == 0:  # Later minibatches are scored by newer weights than sampled them.
                gaps = merged_gaps(rollouts, scores[0].logprobs)
                check_mismatch(config, step, rollouts, gaps)
            if drafter:
                report.metrics |= draft_metrics(run.sampler) | drafter.learn()
            updates.append(learner.step(rate))
    clock.move(sum(update.requantize_seconds for update in updates), "update", "switch")

    report.histograms["mismatch/gap"] = gaps
    report.metrics |= {
        **mismatch_metrics(gaps),
        **update_metrics(scores, updates),
        **health.metrics(),
        "train/lr": rate,
        "speed/update": tokens / clock.seconds["update"],
    }


def _compute_gradient(run: Run, minibatch: Minibatch) -> Scores:
    """Run the backward, and return the scores of `forward_only` followed by those of `rollouts`.

    Scoring them all keeps the metrics independent of which sequences filled a micro-batch.
    """
    learner, temperature = run.learner, run.config.rollout.temperature
    scores = Scores([], 0, 0.0, {})
    if minibatch.forward_only:
        scores = learner.forward(minibatch.forward_only, temperature)
    return scores + learner.backward(minibatch.rollouts, temperature, minibatch.loss, run.reference)
