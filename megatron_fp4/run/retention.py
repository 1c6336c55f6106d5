"""Decides which checkpoints a run keeps: the newest ones, and the best evaluated one."""

import re
from collections.abc import Collection
from pathlib import Path
from statistics import fmean

from megatron_fp4.durable import remove_folder
from megatron_fp4.run.log import METRICS
from megatron_fp4.run.log_rewind import parse_row
from megatron_fp4.terminal import say
from megatron_fp4.weights.checkpoint.folder import list_checkpoints

# The accuracy of a whole evaluation set, and not that of one of its data sources.
_ACCURACY = re.compile(r"eval/(?!.+/sources/).+/avg@\d+")


def prune_checkpoints(run_dir: Path, keep: int) -> None:
    """Delete all but the `keep` newest checkpoints and the best evaluated one, and say so."""
    by_step = {int(path.name.removeprefix("step-")): path for path in list_checkpoints(run_dir)}
    older = list(by_step)[:-keep]
    best = best_steps(run_dir / METRICS, by_step) if older else set()
    kept = [by_step[step].name for step in older if step in best]
    note = f" The best evaluated checkpoint stays: {', '.join(kept)}." if kept else ""
    for step in older:
        if step not in best:
            remove_folder(by_step[step])
            say(f"Deleted {by_step[step]}, since run.keep_checkpoints={keep}.{note}")


def best_steps(metrics: Path, steps: Collection[int]) -> set[int]:
    """Return the step among `steps` with the highest mean avg@k, or the latest of equals.

    The scores are read from the log, so they outlive a job. Evaluations on other sets or with
    another k cannot be compared, so if a resume has changed those, each kind has its own best.
    """
    best: dict[frozenset[str], tuple[float, int]] = {}
    if not metrics.is_file():
        return set()
    with metrics.open("rb") as file:
        for row in filter(None, map(parse_row, file)):
            names = frozenset(filter(_ACCURACY.fullmatch, row)) if row["step"] in steps else None
            if names and all(row[name] is not None for name in names):
                entry = fmean(row[name] for name in names), row["step"]
                best[names] = max(best.get(names, entry), entry)
    return {step for _, step in best.values()}
