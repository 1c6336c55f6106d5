"""A run's record: metrics.jsonl, TensorBoard, sample responses and a line on the terminal."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from numpy.typing import NDArray

from megatron_fp4.parallel import world
from megatron_fp4.rl.board import Board
from megatron_fp4.terminal import say

METRICS, SAMPLES, TENSORBOARD = "metrics.jsonl", "samples.jsonl", "tensorboard"
_ON_TERMINAL = {
    "reward/mean": "reward {:.3f}",
    "train/loss": "loss {:.4f}",
    "train/grad_norm": "grad norm {:.3g}",
    "mismatch/max_abs": "mismatch {:.3g}",
    "time/step": "{:.1f} s",
}


@dataclass
class StepReport:
    metrics: dict[str, float]
    histograms: dict[str, NDArray[Any]] = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)


class RunLog:
    """Only rank 0 writes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.board = Board(folder / TENSORBOARD) if world.rank() == 0 else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.board is not None:
            self.board.close()

    def write(self, step: int, report: StepReport) -> None:
        if self.board is None:
            return
        # JSON has no NaN.
        finite = {k: v if math.isfinite(v) else None for k, v in report.metrics.items()}
        self._append(METRICS, [{"step": step, **finite}])
        self._append(SAMPLES, [{"step": step, **sample} for sample in report.samples])
        self.board.write(step, report.metrics, report.histograms, report.samples)
        formats = _ON_TERMINAL | {key: f"{key} {{:.3f}}" for key in report.metrics if "@" in key}
        shown = [form.format(report.metrics[k]) for k, form in formats.items() if k in finite]
        say("  ".join([f"step {step}", *shown]))

    def _append(self, name: str, rows: list[dict[str, Any]]) -> None:
        with (self.folder / name).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row, default=str) + "\n" for row in rows)
