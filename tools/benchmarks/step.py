"""Whole GRPO steps, with the time and the peak memory of each phase.

With `lora.rank`, it also saves a checkpoint.
"""

import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megatron_fp4 import Config, load_config
from megatron_fp4.model.hooks import wrapped
from megatron_fp4.plan.memory import Cluster, plan_memory
from megatron_fp4.plan.sizes import GIB
from megatron_fp4.training.algorithms.grpo import GRPO
from megatron_fp4.training.steps import Run
from megatron_fp4.training.trainer import open_run
from megatron_fp4.weights.checkpoint.folder import checkpoint_folder
from tools.benchmarks import measure
from tools.benchmarks.measure import QWEN3_30B_A3B, RECIPES, Row, format_range

_PHASES = ("rollout", "reward", "update", "switch", "step")
WORKLOAD = (
    "model.layers=4",
    "data.train=task:add",
    "data.max_prompt_tokens=16",
    "rollout.prompts_per_step=32",
    "rollout.group_size=8",
    "rollout.max_new_tokens=1024",
    f"reward.function={Path(__file__).with_name('reward.py')}:checksum",
)


def run(arguments: Namespace) -> Iterator[Row]:
    for recipe in arguments.recipes or RECIPES:
        measure.release_memory()
        with tempfile.TemporaryDirectory() as folder:
            settings = (f"precision.recipe={recipe}", f"run.dir={folder}", *arguments.overrides)
            config = load_config(None, [*QWEN3_30B_A3B, *WORKLOAD, *settings])
            yield _time_steps(config, arguments.runs)


def _time_steps(config: Config, runs: int) -> Row:
    peaks: dict[str, float] = {}

    def watched(phase: str, work: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        torch.cuda.reset_peak_memory_stats()
        result = work(*arguments, **options)
        peaks[phase] = max(peaks.get(phase, 0), measure.peak_gib())
        return result

    with (
        open_run(config, GRPO) as run,
        wrapped(run.sampler, "generate", partial(watched, "rollout")),
        wrapped(run.learner, "backward", partial(watched, "update")),
        wrapped(run.learner, "step", partial(watched, "update")),
    ):
        grpo = GRPO(run)
        # The first step compiles kernels and captures graphs, once for the whole run.
        first, *steps = (grpo.step(step).metrics for step in range(1, runs + 2))
        checkpoint = _save(run, runs + 1) if config.lora.rank else {}
    cluster = Cluster(card_bytes=torch.cuda.get_device_properties().total_memory)
    plan = plan_memory(run.origin.architecture, config, cluster)
    planned = {"rollout": plan.rollout_bytes / GIB, "update": plan.update_bytes / GIB}
    return {
        "recipe": config.precision.recipe,
        **{f"{p} s": format_range(step[f"time/{p}"] for step in steps) for p in _PHASES},
        "first step s": first["time/step"],
        **{f"{p} GiB": f"{peaks[p]:.1f}, planned {planned[p]:.1f}" for p in planned},
        **checkpoint,
        "mismatch": max(step["mismatch/max_abs"] for step in (first, *steps)),
    }


def _save(run: Run, step: int) -> Row:
    run.checkpointer.mark_finished(step, run.mix.positions, None)
    seconds = measure.seconds(run.checkpointer.save)
    size = sum(
        file.stat().st_size for file in checkpoint_folder(run.config.run.dir, step).rglob("*")
    )
    return {"checkpoint": f"{size / GIB:.2f} GiB in {seconds:.1f} s"}
