"""Whole GRPO steps, with the time of each phase."""

import statistics
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import torch

from megatron_fp4 import Config, load_config
from megatron_fp4.plan.memory import Cluster, plan_memory
from megatron_fp4.plan.sizes import GIB
from megatron_fp4.training.algorithms.grpo import GRPO
from megatron_fp4.training.trainer import open_run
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
    with open_run(config, GRPO) as run:
        grpo = GRPO(run)
        # The first step compiles kernels and captures graphs, once for the whole run.
        first, *steps = (grpo.step(step).metrics for step in range(1, runs + 2))
    times = {phase: [step[f"time/{phase}"] for step in steps] for phase in _PHASES}
    seconds = {f"{phase} s": statistics.fmean(times[phase]) for phase in _PHASES}
    cluster = Cluster(card_bytes=torch.cuda.get_device_properties().total_memory)
    plan = plan_memory(run.origin.architecture, config, cluster)
    return {
        "recipe": config.precision.recipe,
        **seconds,
        **{f"{phase} range": format_range(times[phase]) for phase in ("rollout", "update", "step")},
        "switching %": 100 * seconds["switch s"] / seconds["step s"],
        "first step s": first["time/step"],
        "peak GiB": measure.peak_gib(),
        "planned GiB": max(plan.update_bytes, plan.rollout_bytes) / GIB,
        "mismatch": max(step["mismatch/max_abs"] for step in (first, *steps)),
    }
