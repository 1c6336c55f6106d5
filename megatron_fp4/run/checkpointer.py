"""Write a checkpoint, publish it whole, and only then drop older ones."""

import shutil
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import CheckpointException

from megatron_fp4.config.loading import RUN_CONFIG, dump_config
from megatron_fp4.config.schema import Config
from megatron_fp4.durable import cannot_write, publish, remove_folder, unfinished, writing_to
from megatron_fp4.errors import UserError
from megatron_fp4.learner.learner import Learner
from megatron_fp4.parallel import world
from megatron_fp4.run.agreement import failing_together
from megatron_fp4.run.folder import NOT_SAVED_YET, REFERENCE
from megatron_fp4.run.progress import Progress
from megatron_fp4.run.state import TrainingState
from megatron_fp4.weights.checkpoint.folder import (
    TENSORS,
    checkpoint_folder,
    list_checkpoints,
    write_manifest,
)
from megatron_fp4.weights.checkpoint.tensors import CheckpointTensors
from megatron_fp4.weights.checkpoint.writer import save_tensors
from megatron_fp4.weights.finite import first_non_finite
from megatron_fp4.weights.source import ModelSource


class Saver:
    """The writer of a run's checkpoints. Every rank must call each method."""

    def __init__(self, config: Config, model: ModelSource, learner: Learner) -> None:
        self.config = config
        self.model = model
        self.learner = learner
        self.state = TrainingState(learner)

    def check_finite(self, when: str, advice: str) -> None:
        """Refuse weights that are not finite. Adam's state is finite if they and the norms are."""
        if parameter := first_non_finite(self.learner.policy):
            raise UserError(
                f"{when} the weights are not finite, first in {parameter.name}. {advice}"
            )

    def save(self, progress: Progress) -> Path:
        self.check_finite(f"After step {progress.step}", "Earlier checkpoints are untouched.")
        self.state.drop_backup()  # The save needs as much host memory again.
        run_dir = self.config.run.dir
        folder = checkpoint_folder(run_dir, progress.step)
        self._write(folder, progress, self.learner.optimizer)
        with failing_together(), writing_to(run_dir):
            if world.rank() == 0:
                (run_dir / NOT_SAVED_YET).unlink(missing_ok=True)
                for old in list_checkpoints(run_dir)[: -self.config.run.keep_checkpoints]:
                    remove_folder(old)
        return folder

    def save_reference(self, progress: Progress) -> None:
        """Keep the starting weights for the KL penalty, where nothing else is sure to."""
        self._write(self.config.run.dir / REFERENCE, progress, None)

    def _write(self, folder: Path, progress: Progress, optimizer: Any | None) -> None:
        draft = unfinished(folder)
        try:
            (draft / TENSORS).mkdir(parents=True, exist_ok=True)
            save_tensors(draft, self.learner.policy, optimizer)
            if world.rank() == 0:
                _check_all_ranks_wrote_here(draft)
                self.model.describe_in(draft)
                (draft / RUN_CONFIG).write_text(dump_config(self.config), encoding="utf-8")
                progress.write(draft)
                write_manifest(draft)
                publish(folder)
        except (Exception, CheckpointException) as error:
            # Writers disguise a full disk: torch as a RuntimeError, tokenizers as an Exception.
            cause = _system_error(error)
            if world.rank() == 0:
                shutil.rmtree(draft, ignore_errors=True)
            if cause is None:
                raise
            raise cannot_write(self.config.run.dir, cause) from error
        world.barrier()  # No rank may go on, or exit, before the checkpoint has its name.


def _system_error(error: BaseException | None) -> str | None:
    """The operating system's refusal behind `error`, if there is one."""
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
