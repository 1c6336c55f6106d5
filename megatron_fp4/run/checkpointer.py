"""Save a run's checkpoints: on schedule, on request, and after a failure."""

import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch.distributed.checkpoint import CheckpointException

from megatron_fp4.config.loading import RUN_CONFIG, dump_config
from megatron_fp4.config.model import ModelConfig
from megatron_fp4.config.schema import Config
from megatron_fp4.durable import cannot_write, publish, unfinished, writing_to
from megatron_fp4.errors import UserError
from megatron_fp4.learner.drafter import DrafterTrainer
from megatron_fp4.learner.learner import Learner
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world
from megatron_fp4.parallel.agreement import (
    BARRIER_TIMEOUT_SECONDS,
    FailureBarrier,
    failing_together,
)
from megatron_fp4.run.folder import NOT_SAVED_YET
from megatron_fp4.run.log import RunLog
from megatron_fp4.run.progress import Progress, UnloggedStep
from megatron_fp4.run.retention import prune_checkpoints
from megatron_fp4.run.state import TrainingState
from megatron_fp4.terminal import say, warn
from megatron_fp4.weights.checkpoint.folder import (
    REFERENCE,
    TENSORS,
    checkpoint_folder,
    write_manifest,
)
from megatron_fp4.weights.checkpoint.lora import LoraRecord
from megatron_fp4.weights.checkpoint.tensors import CheckpointTensors
from megatron_fp4.weights.checkpoint.writer import save_base, save_tensors
from megatron_fp4.weights.drafter import DRAFTER
from megatron_fp4.weights.finite import first_non_finite
from megatron_fp4.weights.identity import model_digest
from megatron_fp4.weights.load import open_weights
from megatron_fp4.weights.source import ModelSource


def check_finite(policy: Policy, when: str, advice: str) -> None:
    """Raise `UserError` if any weight is not finite. Every rank must call this.

    Adam's state needs no check: it is finite as long as the weights and gradient norms have been.
    """
    if parameter := first_non_finite(policy):
        raise UserError(f"{when} the weights are not finite, first in {parameter.name}. {advice}")


@dataclass
class Checkpointer:
    """Tracks what a run has finished and what it has saved. Every rank must call each method.

    saved: the progress of the newest checkpoint.
    finished: the progress of the newest step that is worth saving. `save` writes this one.
    updates_per_step: with more than one, `run.rollback` is on by default.
    drafter: is saved as it is at that moment, since no result depends on it.
    lora: describes the policy's adapters, if it has any. Only they are saved.
    """

    config: Config
    model: ModelSource
    learner: Learner
    log: RunLog
    saved: Progress
    updates_per_step: int
    drafter: DrafterTrainer | None = None
    lora: LoraRecord | None = None

    def __post_init__(self) -> None:
        self.finished = self.saved
        self._state = TrainingState(self.learner)
        rollback = self.config.run.rollback
        self._keeps_backup = self.updates_per_step > 1 if rollback is None else rollback
        self._is_saving = False
        self._failure_barrier = FailureBarrier()

    def prepare_rollback(self) -> None:
        """Before a step, copy any unsaved state to the host if `run.rollback` asks for that."""
        if self._keeps_backup and self.finished.step > self.saved.step:
            self._state.back_up(self.finished.adam_steps)

    def has_new_updates(self) -> bool:
        """Tell whether the optimizer has applied an update since the last `mark_finished`."""
        return self._state.adam_steps() > self.finished.adam_steps

    def mark_finished(
        self, step: int, positions: Mapping[str, int], unlogged: UnloggedStep | None
    ) -> None:
        """Record that the weights and optimizer state are now those at the end of `step`."""
        changes = {
            "step": step,
            "adam_steps": self._state.adam_steps(),
            "unlogged": unlogged,
        }
        self.finished = self.finished.with_positions(positions).model_copy(update=changes)

    def mark_logged(self) -> None:
        """Record that the finished step is in the logs, so a checkpoint need not carry its row."""
        self.finished = self.finished.model_copy(update={"unlogged": None})

    def is_save_due(self) -> bool:
        """Tell whether a multiple of `run.save_every` has finished since the last save."""
        every = self.config.run.save_every
        return every > 0 and self.finished.step // every > self.saved.step // every

    def save(self) -> None:
        """Flush the logs, and write a checkpoint unless the finished step has one already."""
        self.log.sync()
        if self.finished.step > self.saved.step:
            self.write(self.finished)

    def save_after_failure(self) -> None:
        """Save the finished steps, or warn why they are lost. The caller re-raises the failure."""
        if self.finished.step == self.saved.step or self._is_saving:
            return
        lost = f"The steps from {self.saved.step + 1} to {self.finished.step} are not saved"
        try:
            if not self._failure_barrier.wait():
                cause = f"the other ranks did not join a save within {BARRIER_TIMEOUT_SECONDS} s"
                warn(f"{lost}: {cause}.")
            elif not self._state.roll_back(self.finished.adam_steps):
                warn(f"{lost}: an update had begun. With run.rollback=true it would be undone.")
            else:
                with suppress(Exception):  # The logs may be what has failed.
                    self.log.close_at(self.finished.step - (self.finished.unlogged is not None))
                self.write(self.finished)
        except Exception as error:
            warn(f"{lost}: {error}")

    def write(self, progress: Progress) -> None:
        """Write a checkpoint, and delete older ones only once the new one is complete."""
        # If this fails the flag stays set, so that `save_after_failure` does not try again.
        self._is_saving = True
        advice = "Earlier checkpoints are untouched."
        check_finite(self.learner.policy, f"After step {progress.step}", advice)
        self._state.drop_backup()  # A state that is being saved needs no backup.
        run_dir = self.config.run.dir
        folder = checkpoint_folder(run_dir, progress.step)
        self._write_folder(folder, progress, partial(self._write_state, progress))
        with failing_together(), writing_to(run_dir):
            if world.rank() == 0:
                (run_dir / NOT_SAVED_YET).unlink(missing_ok=True)
        self._is_saving = False
        self.saved = progress
        say(f"Saved {folder}.")
        self.prune()

    def prune(self) -> None:
        """Delete the checkpoints that are neither among the newest nor the best evaluated."""
        run = self.config.run
        with failing_together(), writing_to(run.dir):
            if world.rank() == 0:
                prune_checkpoints(run.dir, run.keep_checkpoints)

    def write_reference(self) -> None:
        """Before step 1, copy the starting weights into the run's folder.

        From then on that copy is the run's reference, and the base of its adapters.
        """
        folder, policy = self.config.run.dir / REFERENCE, self.learner.policy
        if self.lora is None:
            self._write_folder(folder, self.saved, lambda draft: save_tensors(draft, policy, None))
            return
        weights = open_weights(self.model, self.config)
        self._write_folder(folder, self.saved, lambda draft: save_base(draft, policy, weights))
        base = ModelConfig(path=str(folder.resolve()))
        digest = model_digest(ModelSource(base, folder))
        self.lora = self.lora.model_copy(update={"base": base, "base_digest": digest})
        say(f"Copied the starting model to {folder}. The run's checkpoints need it as their base.")

    def _write_state(self, progress: Progress, draft: Path) -> None:
        save_tensors(draft, self.learner.policy, self.learner.optimizer)
        if world.rank() == 0 and self.drafter is not None:
            self.drafter.save(draft / DRAFTER)
        if world.rank() == 0 and self.lora is not None:
            self.lora.model_copy(update={"is_trained": progress.adam_steps > 0}).write(draft)

    def _write_folder(
        self, folder: Path, progress: Progress, write: Callable[[Path], None]
    ) -> None:
        """Write under a temporary name and then rename, so that `folder` is whole or absent.

        `write` puts the tensors into the folder that it is given.
        """
        draft = unfinished(folder)
        try:
            (draft / TENSORS).mkdir(parents=True, exist_ok=True)
            write(draft)
            if world.rank() == 0:
                _check_all_ranks_wrote_here(draft)
                self.model.describe_in(draft)
                (draft / RUN_CONFIG).write_text(dump_config(self.config), encoding="utf-8")
                progress.write(draft)
                write_manifest(draft)
                publish(folder)
        except (Exception, CheckpointException) as error:
            # torch reports a full disk as a RuntimeError, and tokenizers as a bare Exception.
            cause = _system_error(error)
            if world.rank() == 0:
                shutil.rmtree(draft, ignore_errors=True)
            if cause is None:
                raise
            raise cannot_write(self.config.run.dir, cause) from error
        world.barrier()  # No rank may go on, or exit, before the checkpoint has its name.


def _system_error(error: BaseException | None) -> str | None:
    """Return the message of the operating system's error that caused `error`, if there is one."""
    if isinstance(error, CheckpointException):
        rank, (cause, _) = min(error.failures.items())
        return f"rank {rank} could not write its tensors: {_system_error(cause) or cause}"
    if error is None or isinstance(error, UserError):
        return None
    if isinstance(error, OSError) or "os error" in str(error):
        return str(error)
    return _system_error(error.__context__)


def _check_all_ranks_wrote_here(draft: Path) -> None:
    for name in CheckpointTensors(draft).data_files():
        if not (draft / TENSORS / name).exists():
            raise UserError(
                f"Rank 0 cannot see {draft / TENSORS / name}, which another rank wrote. "
                "Put run.dir on a file system that all nodes share."
            )
