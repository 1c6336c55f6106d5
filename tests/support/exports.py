"""Export helpers. On several ranks: `torchrun -m tests.support.exports MODELS OUT TP,EP,PP...`."""

import sys
from pathlib import Path

import torch

from megatron_fp4.export.command import export_model
from megatron_fp4.learner.learner import Learner
from megatron_fp4.learner.loss import likelihood_loss
from megatron_fp4.parallel import world
from megatron_fp4.weights.hf import files
from tests.support.hf_models import edit_tensors, load, random_rollouts, read_tensors, save_hf_model
from tests.support.runs import tiny_config

SMALL_SHARDS = 30_000


def export(model, format, output, *overrides, rows=8):
    """Export `model`. A Hugging Face folder is calibrated on the built-in task by default."""
    data = [] if Path(model, "config.yaml").exists() else ["data.train=task:next-digit"]
    export_model(tiny_config(f"model.path={model}", *data, *overrides), format, output, rows)
    return output


def save_foreign_nvfp4_model(folder):
    """Save an NVFP4 model whose scales our quantiser would not choose, as another tool's may be."""
    model = export(save_hf_model(folder / "bf16", "qwen"), "nvfp4", folder / "nvfp4")
    codes = {name: t for name, t in read_tensors(model).items() if t.dtype == torch.uint8}
    # Without its lowest bit a code is at most 4, where we would scale its block up to 6.
    edit_tensors(model, {name: pairs & 0xEE for name, pairs in codes.items()})
    return model


def export_every_kind(models, output, *overrides):
    settings = (f"data.train={models / 'prompts.jsonl'}", *overrides)
    export(models / "qwen", "hf", output / "qwen-hf", *settings)
    export(models / "qwen", "nvfp4", output / "qwen-nvfp4", *settings, rows=2)
    export(output / "qwen-nvfp4", "nvfp4", output / "qwen-nvfp4-again", *settings, rows=2)
    export(models / "granite", "hf", output / "granite-hf", *settings)
    mixed = (*settings, "precision.bf16_first_layers=1")
    export(models / "granite", "nvfp4", output / "granite-nvfp4", *mixed)


def check_stages_stay_tied(model, *overrides):
    policy, config = load(model, *overrides, trainable=True)
    before, learner, rollouts = (
        policy.head_weight.clone(),
        Learner(policy, config),
        random_rollouts(),
    )
    learner.backward(rollouts, 1.0, likelihood_loss(rollouts))
    learner.step(1e-2)
    assert not torch.equal(policy.head_weight, before)
    copies = world.gather(policy.head_weight.detach().cpu().clone())
    assert all(torch.equal(copy, copies[0]) for copy in copies)


if __name__ == "__main__":
    files.SHARD_BYTES = SMALL_SHARDS
    models, output = map(Path, sys.argv[1:3])
    for layout in sys.argv[3:]:
        sizes = zip(("tp", "ep", "pp"), layout.split(","), strict=True)
        export_every_kind(models, output / layout, *(f"parallel.{key}={n}" for key, n in sizes))
    check_stages_stay_tied(models / "granite", "parallel.pp=2")
