"""LoRA models whose adapters are far from their start."""

import torch

from megatron_fp4.seeds import derive_seed
from megatron_fp4.weights.checkpoint.folder import TENSORS, write_manifest
from megatron_fp4.weights.checkpoint.lora import LoraRecord
from megatron_fp4.weights.checkpoint.writer import save_tensors
from megatron_fp4.weights.shards import shards_of
from megatron_fp4.weights.source import find_model

# An odd rank, and a scale that is no power of two.
LORA = ("lora.rank=3", "lora.alpha=5")


def randomise_adapters(policy):
    """Give every `b` the same random values at any layout, and merge. Call before `Learner`."""
    for shard in shards_of(policy):
        if (name := shard.parameter.name).endswith(".lora.b.weight"):
            generator = torch.Generator().manual_seed(derive_seed(name))
            values = torch.randn(shard.parameter.shape, generator=generator) * 0.1
            shard.module.fill(values[shard.rows])
    policy.requantize()
    return policy


def save_adapters(folder, policy, config):
    """Write the parts of a checkpoint that an export of its adapters reads."""
    source = find_model(config.model)
    (folder / TENSORS).mkdir(parents=True)
    save_tensors(folder, policy, None)
    source.describe_in(folder)
    LoraRecord.new(source.architecture, config).model_copy(update={"base": config.model}).write(
        folder
    )
    write_manifest(folder)
    return folder
