"""Split a run's step time by phase, and bound the gain from a faster sampler or learner."""

from pathlib import Path

from megatron_fp4.data import read_jsonl
from megatron_fp4.diagnostics.text import percent, table

_PHASES = ("rollout", "reward", "update", "switch")
_MAX_ROW_BYTES = 1 << 20


def time_split(run: Path) -> dict[str, float] | None:
    """Return the mean seconds of each phase, of `other` and of `step`. None if no GRPO step ran."""
    path, keys = run / "metrics.jsonl", [f"time/{phase}" for phase in (*_PHASES, "step")]
    rows = [row for _, row in read_jsonl(path, _MAX_ROW_BYTES)] if path.is_file() else []
    rows = [row for row in rows if all(isinstance(row.get(key), int | float) for key in keys)]
    rows = rows[1:] or rows  # The first step compiles the kernels.
    if not rows:
        return None
    *phases, step = (sum(row[key] for row in rows) / len(rows) for key in keys)
    return dict(zip(_PHASES, phases, strict=True)) | {"other": step - sum(phases), "step": step}


def describe_time_split(seconds: dict[str, float]) -> str:
    step = seconds["step"]
    rows = [[phase, f"{time:.3g}", percent(time / step)] for phase, time in seconds.items()]
    lines = [table(["phase", "seconds", "share"], rows)]
    for side, phase in (("learner", "update"), ("sampler", "rollout")):
        twice, bound = (step / (step - saved * seconds[phase]) for saved in (0.5, 1.0))
        lines.append(
            f"A {side} twice as fast would make a step {twice:.2f}× as fast; "
            f"the upper bound is {bound:.2f}×."
        )
    return "\n".join(lines)
