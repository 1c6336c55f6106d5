"""Writes a run's TensorBoard events, with a ready-made dashboard."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.tensorboard import SummaryWriter

from megatron_fp4.terminal import printable

# The Custom Scalars tab: section -> chart -> regular expressions of the metrics that it plots.
_LAYOUT = {
    "Learning": {
        "reward": ["(tasks/.*/)?reward/mean", "eval/.*@.*"],
        "entropy": ["train/entropy"],
        "response length": ["rollout/length_.*"],
        "episodes": ["rollout/turns", "rollout/tool_.*"],
        "wasted samples": ["rollout/truncated", "reward/zero_variance_groups", "reward/errors"],
    },
    "Stability": {
        "sampler against learner": ["mismatch/.*_abs"],
        "gradient norm": ["train/grad_norm"],
        "clipped tokens": ["train/clip_share"],
        "expert load": ["experts/.*"],
        "FP4 range": ["fp4/.*"],
    },
    "Speed": {
        "seconds": ["time/.*"],
        "tokens per second": ["speed/rollout", "speed/update"],
        "memory": ["memory/.*"],
    },
}


class TensorBoardWriter:
    """Writes one job's event file: scalars, histograms and sample responses."""

    def __init__(self, folder: Path, first_step: int = 1) -> None:
        """Open a new event file. TensorBoard hides older files' events from `first_step` on."""
        self.writer = SummaryWriter(str(folder), purge_step=first_step if first_step > 1 else None)
        if first_step == 1:
            self.writer.add_custom_scalars(
                {
                    section: {title: ["Multiline", lines] for title, lines in charts.items()}
                    for section, charts in _LAYOUT.items()
                }
            )

    def write(
        self,
        step: int,
        metrics: dict[str, float],
        histograms: dict[str, NDArray[Any]],
        samples: list[dict[str, Any]],
    ) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)
        for name, values in histograms.items():
            if (finite := values[np.isfinite(values)]).size:
                self.writer.add_histogram(name, finite, step, bins=64)  # type: ignore[arg-type]
        for index, sample in enumerate(samples):
            text = "\n".join(f"{key}: {value}" for key, value in sample.items())
            self.writer.add_text(f"samples/{index}", _code_block(text), step)
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


def _code_block(text: str) -> str:
    """Indent every line, blank ones too, so that Markdown shows the text as it is.

    A carriage return would start an unindented line, so control characters are escaped first.
    """
    return "\n".join(f"    {line}" for line in printable(text).split("\n"))
