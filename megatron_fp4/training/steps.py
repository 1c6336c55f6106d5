"""The schedule of a run: which step is next, and when to evaluate, log, save and stop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, takewhile

import numpy as np

from megatron_fp4.config.schema import Config
from megatron_fp4.errors import UserError
from megatron_fp4.learner.drafter import DrafterTrainer
from megatron_fp4.learner.forward import summed_kl
from megatron_fp4.learner.learner import Learner
from megatron_fp4.learner.reference import Reference
from megatron_fp4.parallel import world
from megatron_fp4.parallel.agreement import failing_together
from megatron_fp4.redaction import hide_secrets
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.run.checkpointer import Checkpointer, check_finite
from megatron_fp4.run.log import RunLog, StepReport
from megatron_fp4.run.progress import UnloggedStep
from megatron_fp4.run.stop import StopRequest
from megatron_fp4.sampler import Sampler
from megatron_fp4.tasks.mix import Mix
from megatron_fp4.terminal import progress, say
from megatron_fp4.training import schedule
from megatron_fp4.training.evaluation import EvalSets, evaluate
from megatron_fp4.training.metrics import under_task
from megatron_fp4.weights.source import ModelSource

_MAX_STEPS_WITHOUT_UPDATE = 3

# Gets each step's metrics, and returns True to stop the run.
Callback = Callable[[dict[str, float]], object]


@dataclass
class Run:
    """The parts of a run in training. Every rank must call each method.

    origin: the source of the model's tokenizer and architecture.
    drafter: trains the learned drafter, if the run has one.
    reference: the frozen model to follow, if the algorithm needs one.
    last_step: the step at which the run ends. Under `run.epochs` each step updates this forecast.
    """

    config: Config
    origin: ModelSource
    mix: Mix
    eval_sets: EvalSets
    sampler: Sampler
    learner: Learner
    drafter: DrafterTrainer | None
    reference: Reference | None
    log: RunLog
    checkpointer: Checkpointer
    stop: StopRequest

    def __post_init__(self) -> None:
        self._first_step = self.checkpointer.saved.step + 1
        self._is_stopping = False
        self.last_step = self._forecast_last_step(self._first_step - 1)
        self._pace = schedule.Pace()

    def learning_rate(self, step: int) -> float:
        return schedule.learning_rate(self.config.optim, step, self.last_step)

    def steps(self) -> Iterator[int]:
        """Yield the remaining steps, until a stop is requested. End each with `finish_step`."""
        settings, saved = self.config.run, self.checkpointer.saved
        # The last job may have died between saving a step and evaluating or logging it.
        if (unlogged := saved.unlogged) and self.log.last_step < saved.step:
            report = StepReport(dict(unlogged.metrics), samples=unlogged.samples)
            self._evaluate_and_log(saved.step, report)
            self.log.sync()
        if saved.step >= self.last_step:
            has_all_steps = settings.has_step_limit and saved.step >= settings.steps
            say(
                f"The run in {settings.dir} is finished, at step {saved.step}. "
                f"Raise run.{'steps' if has_all_steps else 'epochs'} to train on."
            )
        if saved.step == 0 and self._evaluates_at(0):
            self._evaluate_and_log(0, StepReport({}))
        self._pace = schedule.Pace()
        with progress("training", self.last_step) as show:
            for step in takewhile(lambda step: step <= self.last_step, count(self._first_step)):
                show((step - 1) / self.last_step)
                self.checkpointer.prepare_rollback()
                yield step
                if self._is_stopping:
                    self.stop.acknowledge()
                    say(f"Stopped after step {step}. The same command resumes the run.")
                    return

    def finish_step(self, step: int, report: StepReport, callback: Callback | None = None) -> None:
        """Log the step, evaluate and save if those are due, call back, and stop if asked to."""
        checkpointer = self.checkpointer
        self._pace.end_step()
        self.last_step = self._forecast_last_step(step)
        is_last = step == self.last_step
        report.metrics |= self._epoch_metrics()
        report.samples = [
            {
                name: hide_secrets(cell) if isinstance(cell, str) else cell
                for name, cell in s.items()
            }
            for s in report.samples
        ]
        has_updated = checkpointer.has_new_updates()
        if has_updated:
            check_finite(self.learner.policy, f"After step {step}", "Lower optim.lr.")
        else:
            self._stop_if_stalled(step)
        # A step without an update is not marked, so a rerun after a reward outage takes it again.
        if has_updated or is_last:
            unlogged = UnloggedStep(metrics=report.metrics, samples=report.samples)
            checkpointer.mark_finished(step, self.mix.positions, unlogged)
        is_save_due = is_last or checkpointer.is_save_due()
        if is_save_due and self._evaluates_at(step):
            checkpointer.save()  # An evaluation can be long, and the job may be killed during it.
        self._evaluate_and_log(step, report)
        checkpointer.mark_logged()
        if is_save_due:
            checkpointer.save()
        is_told_to_stop = callback is not None and _says_to_stop(callback, step, report)
        # This comes after the save, so that a request that arrived during it costs no further step.
        self._is_stopping = not is_last and (self.stop.is_pending() or is_told_to_stop)
        if self._is_stopping:
            checkpointer.mark_finished(step, self.mix.positions, None)
            checkpointer.save()

    def _forecast_last_step(self, steps_done: int) -> int:
        return schedule.last_step(self.config, self.mix.rows, steps_done, self.mix.rows_visited)

    def _epoch_metrics(self) -> dict[str, float]:
        metrics = {"data/epoch": self.mix.rows_visited / self.mix.rows}
        for name, stream in self.mix.streams.items():
            metrics |= under_task(name, {"data/epoch": stream.epoch})
        return metrics

    def _stop_if_stalled(self, step: int) -> None:
        """After a step without an update, stop the run if there have been too many in a row."""
        last_updated = self.checkpointer.finished.step
        never_updated = step == self.last_step and last_updated < self._first_step
        if step - last_updated >= _MAX_STEPS_WITHOUT_UPDATE or never_updated:
            raise UserError(
                f"No update has been applied since step {last_updated + 1} began: the "
                "gradient was not finite, or no response could be graded. Check the rewards, or "
                "go back to an earlier checkpoint with a lower optim.lr."
            )

    def _mean_kl(self, rollouts: list[Rollout]) -> float:
        """Return the mean, over the sampled tokens, of the divergence that `train/kl` logs."""
        assert self.reference is not None
        is_distill = self.checkpointer.saved.command == "distill"
        reverse_weight = self.config.distill.reverse_weight if is_distill else 1.0
        tokens = self.config.learner.micro_batch_tokens
        sums = summed_kl(self.learner.policy, self.reference, rollouts, reverse_weight, tokens)
        return sum(sums) / sum(rollout.sampled_tokens for rollout in rollouts)

    def _evaluates_at(self, step: int) -> bool:
        every = self.config.eval.every
        is_due = step == self.last_step or (every > 0 and step % every == 0)
        return (is_due if step else self.config.eval.at_start) and bool(self.eval_sets)

    def _evaluate_and_log(self, step: int, report: StepReport) -> None:
        if self._evaluates_at(step):
            # The evaluation's expert traffic must not count towards the next step's metrics.
            with self.learner.policy.traffic.set_aside():
                kl = self._mean_kl if self.reference else None
                report.metrics.update(evaluate(self.eval_sets, self.sampler, kl=kl))
        self.log.write(step, report, self._pace.seconds_for(self.last_step - step))
        if self._evaluates_at(step) and step == self.checkpointer.saved.step:
            self.log.sync()
            self.checkpointer.prune()  # This checkpoint may have become the best one.


def _says_to_stop(callback: Callback, step: int, report: StepReport) -> bool:
    """Give `callback` the step's metrics on every rank, and tell whether it returns True on any."""
    with failing_together():
        result = callback({"step": step, **report.metrics})
    # A number, such as what `file.write` returns, is no request to stop.
    return any(world.gather(result is True or result is np.True_))
