"""A run's logs: metrics.jsonl, TensorBoard, W&B, sample responses and a line on the terminal."""

import json
import math
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from numpy.typing import NDArray

from megatron_fp4.config.schema import Config
from megatron_fp4.durable import sync, writing_to
from megatron_fp4.parallel import world
from megatron_fp4.parallel.agreement import failing_together
from megatron_fp4.rollouts.files import write_rows
from megatron_fp4.run.log_rewind import free_folder, rewind_events, rewind_rows
from megatron_fp4.run.tensorboard import TensorBoardWriter
from megatron_fp4.run.wandb_writer import WandbWriter
from megatron_fp4.terminal import say

METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
ROLLOUTS = "rollouts"
TENSORBOARD = "tensorboard"
_TERMINAL_FORMATS = {
    "reward/mean": "reward {:.3f}",
    "train/loss": "loss {:z.4f}",
    "train/kl": "KL {:z.4f}",
    "train/grad_norm": "grad norm {:.3g}",
    "mismatch/max_abs": "mismatch {:.3g}",
    "time/step": "{:.1f} s",
}
# The terminal shows these too, under their own names.
_ALSO_SHOWN = re.compile(r"tasks/[^/]+/reward/mean|eval/.*(@.*|/kl)")


@dataclass
class StepReport:
    """What one step adds to the logs."""

    metrics: dict[str, float]
    histograms: dict[str, NDArray[Any]] = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)


class RunLog:
    """The logs of one run. Every rank must call each method, and only rank 0 writes.

    A step counts as logged once it has a row in metrics.jsonl, so that row is written last.
    """

    def __init__(self, config: Config, last_step: int = 0, may_be_unlogged: bool = False) -> None:
        """Open the logs, and move the steps after `last_step` aside, since the run repeats those.

        `may_be_unlogged` says that `last_step` was saved before it was logged. If its row is indeed
        missing, `self.last_step` is one less, and the caller must still log that step.
        """
        self.folder = folder = config.run.dir
        self.tensorboard: TensorBoardWriter | None = None
        self.wandb: WandbWriter | None = None
        with self._writing():
            if world.rank() == 0:
                with self._setting_aside() as aside:
                    self._rewind_rollouts(last_step, aside)
                    logged = rewind_rows(folder / METRICS, last_step, aside / METRICS)
                    if logged != last_step and may_be_unlogged:
                        last_step -= 1
                    self._rewind(last_step, aside)
                self.wandb = WandbWriter(config) if config.run.wandb_project else None
                self.tensorboard = TensorBoardWriter(folder / TENSORBOARD, last_step + 1)
        self.last_step = world.gather(last_step)[0]
        say(f"Watch the run with: tensorboard --logdir {shlex.quote(str(folder))}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._close()
        if self.wandb is not None:
            self.wandb.close(has_failed=error_type is not None)

    def write(self, step: int, report: StepReport, seconds_left: float = 0.0) -> None:
        """Log one step. JSON has no NaN or infinity, so such a metric is written as null."""
        finite = {k: v if math.isfinite(v) else None for k, v in report.metrics.items()}
        with self._writing():
            if self.tensorboard is not None:
                self._append(SAMPLES, [{"step": step, **sample} for sample in report.samples])
                self.tensorboard.write(step, report.metrics, report.histograms, report.samples)
                if self.wandb is not None:
                    self.wandb.write(step, report.metrics, report.samples)
                self._append(METRICS, [{"step": step, **finite}])
                say(_terminal_line(step, report.metrics, seconds_left))

    def write_rollouts(self, step: int, rows: Iterable[dict[str, Any]]) -> None:
        """Write a step's graded rollouts to a file of their own in `rollouts/`."""
        with self._writing():
            if world.rank() == 0:
                (self.folder / ROLLOUTS).mkdir(exist_ok=True)
                path = self.folder / ROLLOUTS / f"step-{step:06d}.jsonl"
                write_rows(path, ({"step": step, **row} for row in rows))

    def sync(self) -> None:
        """Flush the logs to disk. Call this before a save, so that no saved step lacks its logs."""
        with self._writing():
            if world.rank() == 0:
                logs = (self.folder / METRICS, self.folder / SAMPLES)
                for path in filter(Path.is_file, (*logs, *self.folder.glob(f"{TENSORBOARD}/*"))):
                    sync(path)

    def close_at(self, step: int) -> None:
        """Close the logs, move everything after `step` aside, and flush them to disk."""
        with self._writing():
            if world.rank() == 0:
                self._close()
                with self._setting_aside() as aside:
                    self._rewind(step, aside)
        self.sync()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with failing_together(), writing_to(self.folder):
            yield

    @contextmanager
    def _setting_aside(self) -> Iterator[Path]:
        """Yield the name of a new folder for rewound logs, and report it if it gets any."""
        aside = free_folder(self.folder, "rewound")
        yield aside
        if aside.exists():
            say(f"What was logged after the run's newest checkpoint is now in {aside}.")

    def _rewind(self, step: int, aside: Path) -> None:
        for name in (METRICS, SAMPLES):
            rewind_rows(self.folder / name, step, aside / name)
        rewind_events(self.folder / TENSORBOARD, step, aside / TENSORBOARD)

    def _rewind_rollouts(self, step: int, aside: Path) -> None:
        for path in sorted(self.folder.glob(f"{ROLLOUTS}/*")):
            if (named := re.fullmatch(r"step-(\d{6,})\.jsonl", path.name)) and int(named[1]) > step:
                (aside / ROLLOUTS).mkdir(parents=True, exist_ok=True)
                shutil.move(path, aside / ROLLOUTS)

    def _close(self) -> None:
        if self.tensorboard is not None:
            with suppress(OSError):  # Each step is flushed, so a write has reported this already.
                self.tensorboard.close()
            self.tensorboard = None

    def _append(self, name: str, rows: list[dict[str, Any]]) -> None:
        with (self.folder / name).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row, default=str) + "\n" for row in rows)


def _terminal_line(step: int, metrics: dict[str, float], seconds_left: float) -> str:
    shown = [form.format(metrics[key]) for key, form in _TERMINAL_FORMATS.items() if key in metrics]
    shown += [f"{key} {x:.3f}" for key, x in metrics.items() if _ALSO_SHOWN.fullmatch(key)]
    left = [f"{timedelta(seconds=round(seconds_left))} left"] if seconds_left else []
    return "  ".join([f"step {step}", *shown, *left])
