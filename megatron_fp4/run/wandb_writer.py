"""Sends a run's metrics and samples to Weights & Biases, if `run.wandb_project` asks for that."""

import importlib.util
import math
import os
import uuid
from pathlib import Path
from typing import Any

from megatron_fp4.config.loading import dump_config
from megatron_fp4.config.schema import Config
from megatron_fp4.config.yaml_io import parse_yaml
from megatron_fp4.durable import publish, unfinished
from megatron_fp4.errors import UserError

# W&B keeps its own files in the run's `wandb/`. This one holds the id that a resume goes on with.
RUN_ID = "wandb/run-id"


def check_wandb_installed(config: Config) -> None:
    if config.run.wandb_project and importlib.util.find_spec("wandb") is None:
        raise UserError(
            "run.wandb_project needs the wandb package. Install it: pip install wandb, or this "
            "package's extra `wandb`."
        )


class WandbWriter:
    """Writes one job's part of a W&B run. W&B's own environment variables set all the rest."""

    def __init__(self, config: Config) -> None:
        import wandb

        folder = config.run.dir
        # The command line and the terminal's output may hold secrets, so W&B gets neither.
        private = wandb.Settings(console="off", x_disable_meta=True, save_code=False)
        try:
            self._run = wandb.init(
                project=config.run.wandb_project,
                name=os.environ.get("WANDB_NAME", folder.resolve().name),
                id=_run_id(folder),
                resume="allow",
                reinit="create_new",
                dir=folder,
                config=parse_yaml(dump_config(config), "the config", check_escapes=False),
                allow_val_change=True,
                settings=private,
            )
        except wandb.Error as error:
            raise UserError(
                f"W&B could not start: {error} To log without a connection, set WANDB_MODE=offline."
            ) from error
        # W&B would drop the steps that a resume repeats if they were logged under its own counter.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, metrics: dict[str, float], samples: list[dict[str, Any]]) -> None:
        import wandb

        row: dict[str, Any] = {name: x for name, x in metrics.items() if math.isfinite(x)}
        if samples:
            # A table's column has one type, and gold answers may have any.
            cells = [[x if name == "reward" else str(x) for name, x in s.items()] for s in samples]
            row["samples"] = wandb.Table(columns=list(samples[0]), data=cells)
        self._run.log({"step": step, **row})

    def close(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


def _run_id(folder: Path) -> str:
    path = folder / RUN_ID
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        unfinished(path).write_text(uuid.uuid4().hex + "\n")
        publish(path)
    return path.read_text().strip()
