"""Training from an NVFP4 model. Two ranks run this file as a module, with the model's folder."""

import sys
from pathlib import Path

import pytest
import torch

from megatron_fp4.compat.torch_adam import adam_shards
from megatron_fp4.learner.learner import Learner
from megatron_fp4.parallel import world
from megatron_fp4.weights.shards import shards_of
from megatron_fp4_kernels.formats.nvfp4 import split_nibbles
from megatron_fp4_kernels.formats.quantize import dequantize
from tests.support.exports import export
from tests.support.hf_models import edit_tensors, load, read_tensors, save_hf_model
from tests.support.models import assert_packed_follow_parameters, packed_codes, projections
from tests.support.runs import run_ranks

# Qwen3-30B-A3B's experts have weights of about this size.
SETTINGS = {"initializer_range": 0.02, "moe_intermediate_size": 128}


@pytest.fixture(scope="module")
def bf16(tmp_path_factory):
    return save_hf_model(tmp_path_factory.mktemp("bf16"), "qwen", **SETTINGS)


@pytest.fixture(scope="module")
def nvfp4(bf16, tmp_path_factory):
    output = tmp_path_factory.mktemp("nvfp4") / "model"
    return export(bf16, "nvfp4", output, "precision.recipe=nvfp4-w4a16")


def expert_masters(folder, *overrides):
    """Return this rank's range of each expert weight's masters, as (first index, values)."""
    policy, config = load(folder, *overrides, trainable=True)
    shards = {shard.weight: shard for shard in shards_of(policy) if shard.parameter.quantized}
    masters = {}
    for weight, offset, state in adam_shards(Learner(policy, config).optimizer):
        if shard := shards.get(weight):
            first = shard.rows.start * shard.parameter.row_size + offset
            masters[shard.parameter.name] = first, state["param"].cpu()
    return masters


def changed_shares(folder, distance):
    """Move each weight `distance` up or down, and return the shares of codes and scales changed."""
    policy, _ = load(folder, trainable=True)
    generator = torch.Generator().manual_seed(0)
    codes, scales = [], []
    for module in projections(policy):
        old = module.packed.load()
        old_codes, old_scales = split_nibbles(old.codes), old.scales.float()
        signs = torch.randint(2, module.shape, generator=generator).to(module.weight.device) * 2 - 1
        module.weight.data.add_(distance * signs)
        module.requantize()
        new = module.packed.load()
        codes.append((split_nibbles(new.codes) != old_codes).flatten())
        scales.append((new.scales.float() != old_scales).flatten())
    return [torch.cat(changes).float().mean().item() for changes in (codes, scales)]


def test_a_small_update_moves_as_many_codes_and_scales_as_it_does_from_bf16(bf16, nvfp4):
    expected = changed_shares(bf16, 1.5e-4)
    assert min(expected) > 0.01
    assert changed_shares(nvfp4, 1.5e-4) == pytest.approx(expected, rel=0.2)


def test_the_spread_weights_requantise_to_the_imported_codes_and_scales(nvfp4):
    trained, frozen = (load(nvfp4, trainable=flag)[0] for flag in (True, False))
    assert torch.equal(packed_codes(trained), packed_codes(frozen))
    assert_packed_follow_parameters(trained)
    for module in projections(trained):
        centres = dequantize(module.packed.load()).view(module.shape)
        assert (module.weight != centres).float().mean() > 0.9


def test_the_masters_depend_on_the_seed_and_not_on_the_layout(nvfp4):
    first, again, other = (expert_masters(nvfp4, f"run.seed={seed}") for seed in (0, 0, 1))
    assert len(first) == 4
    for name, (_, values) in first.items():
        assert torch.equal(values, again[name][1])
        assert not torch.equal(values, other[name][1])
    torch.save(first, nvfp4.parent / "masters.pt")
    run_ranks(2, "tests.weights.test_spread", nvfp4)


@pytest.mark.parametrize("override", ["learner.freeze=*.mlp.*", "precision.recipe=bf16"])
def test_experts_that_are_frozen_or_train_in_bf16_keep_their_dequantised_values(nvfp4, override):
    packed = {name: m.packed for name, m in load(nvfp4)[0].named_weights() if m.packed}
    modules = dict(load(nvfp4, override, trainable=True)[0].named_weights())
    assert len(packed) == 4
    for name, stored in packed.items():
        centres = dequantize(stored.load()).view(stored.shape)
        assert torch.equal(modules[name].weight.cpu(), centres.cpu())


def test_blocks_whose_scales_our_quantiser_would_not_choose_are_not_spread(bf16, tmp_path):
    model = export(bf16, "nvfp4", tmp_path / "model", "precision.recipe=nvfp4-w4a16")
    codes = {name: t for name, t in read_tensors(model).items() if t.dtype == torch.uint8}
    # Without its lowest bit a code is at most 4, where we would scale its block up to 6.
    edit_tensors(model, {name: pairs & 0xEE for name, pairs in codes.items()})
    for module in projections(load(model, trainable=True)[0]):
        centres = dequantize(module.packed.load()).view(module.shape)
        assert torch.allclose(module.weight, centres, rtol=0, atol=1e-6)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    whole = torch.load(folder.parent / "masters.pt")
    for layout in ("parallel.ep=2", "parallel.pp=2", "parallel.tp=2", "parallel.ep=1"):
        masters = expert_masters(folder, layout)
        assert masters
        for name, (first, values) in masters.items():
            assert torch.equal(values, whole[name][1][first : first + len(values)]), (layout, name)
    world.barrier()
