"""Finds the configs that runs, checkpoints and exports store beside their weights."""

import re
from pathlib import Path

RUN_CONFIG = "config.yaml"
EXPORT_PRECISION = "precision.yaml"

_CHECKPOINT = re.compile(r"step-([0-9]+)")


def newest_config(folder: Path) -> Path:
    """Return the config that goes with the weights in `folder`: for a run, its newest save's."""
    by_step = {
        int(named[1]): path
        for path in folder.glob(f"checkpoints/*/{RUN_CONFIG}")
        if (named := _CHECKPOINT.fullmatch(path.parent.name))
    }
    return by_step[max(by_step)] if by_step else folder / RUN_CONFIG


def owning_run(path: Path) -> Path | None:
    """Return the folder of the run that wrote the config `path`, or None for a user's own file."""
    if path.name != RUN_CONFIG:
        return None
    folder = path.parent
    if newest_config(folder) != path or (folder / "not-saved-yet").exists():
        return folder
    checkpoint = folder.resolve()
    if _CHECKPOINT.fullmatch(checkpoint.name) and checkpoint.parent.name == "checkpoints":
        return checkpoint.parents[1]
    return None
