"""Reads what a run left in its folder, with Megatron's and TensorBoard's own readers."""

import torch
from megatron.core import dist_checkpointing
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from megatron_fp4.config.model import ParallelConfig
from megatron_fp4.parallel import world
from megatron_fp4.weights.source import find_model
from tests.support.numbers import assert_same_tensors
from tests.support.runs import read_rows, tiny_config


def write_hf_model(folder, *settings):
    folder.mkdir()
    source = find_model(tiny_config(*settings).model)
    source.describe_in(folder)
    names = [p.published_form.shapes for p in source.architecture.parameters.values()]
    weights = {name: torch.randn(size) * 0.15 for parts in names for name, size in parts.items()}
    save_file(weights, folder / "model.safetensors")


def checkpoint_names(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints").iterdir())


def contents(run_dir, with_tensorboard=False):
    """Return the bytes of each file in the folder, by path."""
    files = [path for path in run_dir.rglob("*") if path.is_file()]
    kept = [path for path in files if with_tensorboard or path.parent.name != "tensorboard"]
    return {path: path.read_bytes() for path in kept}


def saved_tensors(run_dir, step):
    world.start(ParallelConfig())
    folder = run_dir / "checkpoints" / f"step-{step:06d}" / "tensors"
    return dist_checkpointing.load_plain_tensors(str(folder))


def board_steps(run_dir):
    """Return every step in the event files, including those that TensorBoard would hide."""
    return sorted(
        event.step
        for path in (run_dir / "tensorboard").iterdir()
        for event in LegacyEventFileLoader(str(path)).Load()
        if any(value.tag == "train/loss" for value in event.summary.value)
    )


def repeatable_metrics(run_dir):
    """Return the rows of metrics.jsonl, without the metrics that depend on the machine."""
    machine = ("time/", "speed/", "memory/")
    rows = read_rows(run_dir / "metrics.jsonl")
    return [{key: row[key] for key in row if not key.startswith(machine)} for row in rows]


def assert_same_run(resumed, unbroken, steps):
    """Assert equal logs, and equal weights and optimizer state at step `steps`, bit for bit."""
    assert repeatable_metrics(resumed) == repeatable_metrics(unbroken)
    assert read_rows(resumed / "samples.jsonl") == read_rows(unbroken / "samples.jsonl")
    assert board_steps(resumed) == list(range(1, steps + 1))
    assert_same_tensors(saved_tensors(resumed, steps), saved_tensors(unbroken, steps))
