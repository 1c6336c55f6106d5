"""Build this rank's shard of a model, and load its weights."""

from collections.abc import Mapping

import torch
from torch import Tensor

from megatron_fp4.config.schema import Config
from megatron_fp4.errors import UserError
from megatron_fp4.families.hf_config import config_warnings, text_model
from megatron_fp4.families.lora import adapters_for
from megatron_fp4.model.host_copy import HostCopy
from megatron_fp4.model.kernel_choice import choose_kernels
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world
from megatron_fp4.plan.advice import explaining_out_of_memory
from megatron_fp4.plan.reference import about_reference, reference_config
from megatron_fp4.plan.residence import Residence, residences
from megatron_fp4.plan.rollout_ep import choose_rollout_ep
from megatron_fp4.terminal import say, warn
from megatron_fp4.weights.checkpoint.lora import LoraRecord
from megatron_fp4.weights.checkpoint.reader import CheckpointWeights
from megatron_fp4.weights.hf.reader import HFWeights
from megatron_fp4.weights.identity import find_base
from megatron_fp4.weights.lora import MergedWeights, NewFactors, base_values, is_spread
from megatron_fp4.weights.random import RandomWeights
from megatron_fp4.weights.shards import Shard, WeightSource, shards_of
from megatron_fp4.weights.source import ModelSource
from megatron_fp4.weights.spread import spread_in_cells
from megatron_fp4_kernels.formats.nvfp4 import Quantized


def load_policy(
    source: ModelSource, config: Config, *, trainable: bool, base: ModelSource | None = None
) -> Policy:
    """Build and load this rank's shard of the model in `source`. Every rank must call this.

    NVFP4 experts that are not trained keep only their packed copy on the device.

    A LoRA checkpoint is read as its merged weights. To go on training its own adapters instead,
    give its `base`, from `find_base`.
    """
    architecture = source.architecture
    architecture.check(config.precision)
    architecture.check_layout(config.parallel, world.size())
    residence = residences(architecture, config, trainable)
    for sentence in config_warnings(text_model(source.hf_config)):
        warn(sentence)
    if not architecture.shares_prefixes:
        say(
            "Delta-net layers cannot share a prefix. The prefix cache, pages kept between turns "
            "and the learner's shared prompt are off, so every sequence computes its own prompt."
        )
    lora = None
    if trainable:
        lora = source.lora if base else LoraRecord.new(architecture, config)
    with explaining_out_of_memory("loading", config):
        world.start(config.parallel)
        if source.is_checkpoint:
            _check_ranks_agree(source)
        weights = open_weights(base or source, config)
        rollout_ep = choose_rollout_ep(
            architecture, config, world.size(), world.smallest_gpu_bytes(), trainable=trainable
        )
        choose_kernels(architecture)
        policy = Policy(architecture, config)
        policy.rollout_ep = rollout_ep
        if lora is None:
            _load_whole(policy, weights, residence, config.run.seed)
        else:
            policy.add_adapters(adapters_for(architecture, config), lora.scale)
            factors = _stored_weights(source, lora.seed) if base else NewFactors(lora.seed)
            _load_adapted(policy, weights, factors, residence, lora)
    return policy


def load_reference(source: ModelSource, config: Config, policy: Policy) -> Policy:
    """Load the frozen reference of `policy`, with a head that TP divides at the same tokens."""
    architecture = source.architecture
    config = reference_config(architecture, config, world.size())
    residence = residences(architecture, config, trainable=False)
    has_codes = False
    with about_reference(config), explaining_out_of_memory("reference", config):
        if source.is_checkpoint:
            _check_ranks_agree(source)
        weights = open_weights(source, config)
        choose_kernels(architecture)
        reference = Policy(architecture, config, policy.architecture.vocab_size)
        for shard in shards_of(reference):
            _fill(shard, values := weights.read(shard.parameter, shard.rows))
            _place(shard, residence[shard.parameter.name])
            has_codes |= isinstance(values, Quantized)
    if config.reference.path is None and architecture == policy.architecture:
        # Earlier releases rounded a delta-net's FP32 weights to BF16. A run that one of them began
        # goes on in BF16, and its reference must not change either.
        trained = dict(policy.named_weights())
        for name, frozen in reference.named_weights():
            frozen.cast(trained[name].weight.dtype)
    if any(world.gather(has_codes)) and config.reference.recipe == "bf16":
        warn(
            "The reference's experts are stored in NVFP4, so in BF16 they still have its rounding. "
            "To follow the original model, set reference.path to its BF16 version."
        )
    return reference


def open_weights(source: ModelSource, config: Config) -> WeightSource:
    """Open the whole weights of the model in `source`. Every rank must call this."""
    stored = _stored_weights(source, config.run.seed)
    if source.lora is None:
        return stored
    base = _stored_weights(find_base(source, config), source.lora.seed)
    return MergedWeights(source.lora, base, stored)


def _stored_weights(source: ModelSource, seed: int) -> WeightSource:
    if source.folder is None:
        return RandomWeights(source.config, seed)
    if source.is_checkpoint:
        return CheckpointWeights(source.folder)
    return HFWeights(source.weights_folder(), source.architecture)


def _check_ranks_agree(source: ModelSource) -> None:
    """Refuse ranks that found different checkpoints, as they can while the run is still saving."""
    assert source.folder is not None
    if len(found := sorted(set(world.gather(source.folder.name)))) > 1:
        raise UserError(
            f"The ranks found different checkpoints in {source.folder.parent}: "
            f"{', '.join(found)}. Try again, or give one of them as model.path."
        )


def _load_whole(
    policy: Policy, weights: WeightSource, residence: Mapping[str, Residence], seed: int
) -> None:
    for shard in shards_of(policy):
        name = shard.parameter.name
        _fill(shard, weights.read(shard.parameter, shard.rows))
        if residence[name] is Residence.TRAINED and (codes := shard.module.imported_codes()):
            spread_in_cells(shard.weight.detach(), codes, name, shard.rows.start, seed)
        _place(shard, residence[name])


def _load_adapted(
    policy: Policy,
    base: WeightSource,
    factors: WeightSource,
    residence: Mapping[str, Residence],
    lora: LoraRecord,
) -> None:
    """Load a policy that has adapters. Each of them gets its base in host memory."""
    for shard in shards_of(policy):
        parameter, rows = shard.parameter, shard.rows
        values = (factors if parameter.name in policy.factors else base).read(parameter, rows)
        _fill(shard, values)
        if (adapter := shard.module.lora) is not None:
            adapter.is_spread = is_spread(lora, parameter, values)
            adapter.base = HostCopy(
                base_values(lora, parameter, rows, values) if adapter.is_spread else shard.weight
            )
        _place(shard, residence[parameter.name])
    if lora.is_trained:  # Until then, a base in NVFP4 keeps its own codes.
        policy.requantize()


def _fill(shard: Shard, values: Tensor | Quantized) -> None:
    if shard.parameter.keeps_fp32 and isinstance(values, Tensor) and values.dtype == torch.float32:
        shard.module.cast(torch.float32)
    shard.module.fill(values)


def _place(shard: Shard, residence: Residence) -> None:
    """Freeze the parameter if it is not trained, and take it off the device if that is planned."""
    shard.weight.requires_grad_(residence is Residence.TRAINED)
    if residence.is_on_card:
        return
    # Only the first replica writes checkpoints.
    if residence is Residence.HOST and shard.replica == 0:
        shard.module.move_to_host()
    else:
        shard.module.release()
