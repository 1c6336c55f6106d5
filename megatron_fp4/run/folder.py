"""Claims a `run.dir` for one job, and cleans up after an interrupted job."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_fp4.config.loading import RUN_CONFIG, dump_config
from megatron_fp4.config.schema import Config
from megatron_fp4.durable import UNFINISHED, publish, remove_folder, unfinished, writing_to
from megatron_fp4.errors import UserError
from megatron_fp4.run.lock import in_use_error, lock_folder
from megatron_fp4.run.log import METRICS, ROLLOUTS, SAMPLES, TENSORBOARD
from megatron_fp4.run.log_rewind import free_folder
from megatron_fp4.run.progress import PROGRESS, Command, Progress
from megatron_fp4.terminal import say, warn
from megatron_fp4.weights.checkpoint.folder import CHECKPOINTS, REFERENCE, list_checkpoints

# A marker file that exists from a run's start to its first save. It tells a run that may start
# again at step 1 from one whose checkpoints were lost.
NOT_SAVED_YET = "not-saved-yet"


@contextmanager
def lock(run_dir: Path, newest: Path | None) -> Iterator[None]:
    """Lock the folder, and check that no other job has saved there since this job read it.

    `newest` is the checkpoint that this job resumes from, or None for a new run.
    """
    with lock_folder(run_dir):
        if [None, *list_checkpoints(run_dir)][-1] != newest:
            raise in_use_error(run_dir)
        yield


def check_can_start(config: Config, command: Command) -> None:
    """Refuse to start at step 1 over a run whose checkpoints are lost, or over a user's files."""
    run_dir = config.run.dir
    follows_start = (command == "distill" or config.uses_reference) and not config.reference.path
    keeps_start = follows_start or config.lora.rank
    names = [REFERENCE] if keeps_start and not has_reference(run_dir) else []
    if not (run_dir / NOT_SAVED_YET).exists():
        if traces := [name for name in (METRICS, CHECKPOINTS) if (run_dir / name).exists()]:
            raise UserError(
                f"run.dir={run_dir} holds a run ({traces[0]}), but its checkpoints are gone. Put "
                f"them back in {run_dir / CHECKPOINTS}, or choose another run.dir for a new run."
            )
        names += _output_names(config)
    if in_use := [name for name in names if os.path.lexists(run_dir / name)]:
        raise UserError(
            f"run.dir={run_dir} already has {', '.join(in_use)}, which a new run would overwrite. "
            f"Rename what is there, or choose another run.dir, such as {run_dir / 'run'}."
        )


def has_reference(run_dir: Path) -> bool:
    """Return whether `reference/` holds the run's starting weights, and not a user's files."""
    folder = run_dir / REFERENCE
    return (folder / PROGRESS).exists() and Progress.read(folder).step == 0


def prepare(config: Config) -> None:
    """Remove half-written checkpoints and write config.yaml. The caller must hold the lock."""
    run_dir = config.run.dir
    with writing_to(run_dir):
        for pattern in (f"{CHECKPOINTS}/step-*{UNFINISHED}", REFERENCE + UNFINISHED):
            for leftover in run_dir.glob(pattern):
                shutil.rmtree(leftover)
                say(f"Deleted {leftover}, which an interrupted job left incomplete.")
        if list_checkpoints(run_dir):
            (run_dir / NOT_SAVED_YET).unlink(missing_ok=True)
        elif (run_dir / NOT_SAVED_YET).exists():
            _set_attempt_aside(config)
        else:
            (run_dir / NOT_SAVED_YET).touch()
        unfinished(run_dir / RUN_CONFIG).write_text(dump_config(config), encoding="utf-8")
        publish(run_dir / RUN_CONFIG)


def _output_names(config: Config) -> list[str]:
    """Return the names of the logs and the config that this run writes in its folder."""
    rollouts = [ROLLOUTS] if config.run.rollouts_every else []
    return [METRICS, SAMPLES, TENSORBOARD, RUN_CONFIG, *rollouts]


def _set_attempt_aside(config: Config) -> None:
    """Move the logs of a run that never saved to the first free `attempt-N/`."""
    run_dir = config.run.dir
    if has_reference(run_dir):
        remove_folder(run_dir / REFERENCE)
        say(f"Deleted {run_dir / REFERENCE}, a copy of that attempt's starting weights.")
    aside = free_folder(run_dir, "attempt")
    aside.mkdir()
    for name in _output_names(config):
        if (run_dir / name).exists():
            (run_dir / name).rename(aside / name)
    warn(
        f"The run in {run_dir} ended before its first save, so it starts again at step 1. "
        f"Its logs are now in {aside}."
    )
