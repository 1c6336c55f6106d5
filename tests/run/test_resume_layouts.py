"""One launch of four ranks runs this file as a module. The tests read the runs that it wrote."""

import gc
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

from megatron_fp4.compat.torch_adam import adam_shards, adam_steps
from megatron_fp4.parallel import world
from megatron_fp4.training.algorithms.grpo import GRPO, train
from megatron_fp4.training.trainer import open_run
from megatron_fp4.weights.checkpoint.tensors import CheckpointTensors
from tests.support.exports import save_foreign_nvfp4_model
from tests.support.numbers import assert_same_tensors
from tests.support.resuming import (
    assert_same_run,
    checkpoint_names,
    repeatable_metrics,
    saved_tensors,
)
from tests.support.runs import run_ranks, tiny_config

TP2_EP2 = ("parallel.tp=2", "parallel.ep=2")
PP2 = ("parallel.pp=2", "model.tie_embeddings=true")
FROZEN_CODES = ("model.path={root}/nvfp4", "learner.freeze=[*.gate_up.*,*.down.*]")
INTERRUPTED_RUNS = {
    "tp2-ep2": (*TP2_EP2, "algorithm.kl_coef=0.1", "data.eval=task:next-digit", "eval.every=2"),
    "pp2-tied": PP2,
    # The first stage has no trained weight, and the second has no trained expert.
    "frozen": ("parallel.pp=2", "learner.freeze=[embedding.*,*.layers.0.*,*.gate_up.*,*.down.*]"),
    "codes-ep2": ("parallel.ep=2", *FROZEN_CODES),
}
# name -> (the run whose checkpoint is loaded, the settings that load it)
RESHARDINGS = {
    "ep4": ("tp2-ep2", "parallel.ep=4"),
    "tp4": ("tp2-ep2", "parallel.tp=4"),
    "pp2-ep2": ("tp2-ep2", "parallel.pp=2", "parallel.ep=2"),
    "tp2-tied": ("pp2-tied", "parallel.tp=2", "model.tie_embeddings=true"),
    "codes-ep4": ("codes-ep2", "parallel.ep=4", *FROZEN_CODES),
}


def config_of(run_dir, *settings):
    short = ("run.steps=4", "rollout.max_new_tokens=2", "eval.max_new_tokens=2")
    filled = (setting.format(root=run_dir.parent) for setting in settings)
    return tiny_config(f"run.dir={run_dir}", *short, *filled)


def stop_after_two_steps(config):
    with open_run(config, GRPO) as run:
        grpo = GRPO(run)
        for step in run.steps():
            if step == 2 and world.rank() == world.size() - 1:
                signal.raise_signal(signal.SIGTERM)
            run.finish_step(step, grpo.step(step))


def load_and_save_again(source, run_dir, *settings):
    """Resume step 2 of `source`, and save it untouched as step 3."""
    if world.rank() == 0:
        step = Path("checkpoints", "step-000002")
        shutil.copytree(source / step, run_dir / step)
    world.barrier()
    with open_run(config_of(run_dir, *settings), GRPO) as run:
        optimizer = run.learner.optimizer
        assert adam_steps(optimizer) == 2
        # Weights and master weights load separately, so they agree only if both loaded right.
        for weight, first, state in adam_shards(optimizer):
            master = state["param"]
            assert torch.equal(master.bfloat16(), weight.flatten()[first : first + len(master)])
        run.checkpointer.write(run.checkpointer.saved.model_copy(update={"step": 3}))


def run_all(root):
    gc.freeze()  # Otherwise each full garbage collection walks every imported module.
    for name, settings in INTERRUPTED_RUNS.items():
        train(config_of(root / f"{name}-unbroken", *settings))
        stop_after_two_steps(config_of(root / name, *settings))
        train(config_of(root / name, *settings))
    for name, (source, *settings) in RESHARDINGS.items():
        load_and_save_again(root / source, root / name, *settings)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    save_foreign_nvfp4_model(root)
    run_ranks(4, "tests.run.test_resume_layouts", root)
    return root


@pytest.mark.parametrize("name", INTERRUPTED_RUNS)
def test_a_run_stopped_by_a_signal_to_one_rank_resumes_bit_for_bit(runs, name):
    assert checkpoint_names(runs / name) == ["step-000002", "step-000004"]
    assert_same_run(runs / name, runs / f"{name}-unbroken", 4)
    assert all(row["train/grad_norm"] > 0 for row in repeatable_metrics(runs / name))


@pytest.mark.parametrize("name", RESHARDINGS)
def test_a_checkpoint_reshards_to_another_parallel_layout(runs, name):
    assert_same_tensors(
        saved_tensors(runs / name, 3), saved_tensors(runs / RESHARDINGS[name][0], 2)
    )


def test_a_checkpoint_of_four_ranks_reshards_to_one(runs, tmp_path):
    world.start(config_of(tmp_path).parallel)
    load_and_save_again(runs / "tp2-ep2", tmp_path)
    saved = saved_tensors(runs / "tp2-ep2", 2)
    assert_same_tensors(saved_tensors(tmp_path, 3), saved)
    assert saved["output_layer.weight"].shape == (257, 64)
    assert saved["optimizer.state.exp_avg.output_layer.weight"].any()


def test_a_ranks_experts_are_read_without_the_other_ranks_files(runs, tmp_path):
    folder = shutil.copytree(runs / "ep4/checkpoints/step-000003", tmp_path / "copy")
    for rank in (0, 2, 3):
        (folder / f"tensors/__{rank}_0.distcp").unlink()
    name, ours = "decoder.layers.0.mlp.down.weight", slice(1, 2)
    expected = saved_tensors(runs / "ep4", 3)[name][ours]
    assert torch.equal(CheckpointTensors(folder).read(name, ours), expected)


if __name__ == "__main__":
    run_all(Path(sys.argv[1]))
