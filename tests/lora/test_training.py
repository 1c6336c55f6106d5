"""Adapters in the model. Several ranks run this file as a module, with a folder and layouts."""

import sys
from pathlib import Path

import pytest
import torch

from megatron_fp4 import UserError
from megatron_fp4.config.recompute import Recompute
from megatron_fp4.learner.learner import Learner
from megatron_fp4.learner.loss import likelihood_loss
from megatron_fp4.model import host_copy
from megatron_fp4.parallel import world
from megatron_fp4.sampler import Sampler
from megatron_fp4.weights import load as loading
from megatron_fp4.weights.shards import shards_of
from megatron_fp4_kernels.formats.nvfp4 import global_scale_for, quantize_reference
from tests.support.exports import save_foreign_nvfp4_model
from tests.support.hf_models import load, random_rollouts, save_hf_model
from tests.support.layouts import whole_gradients
from tests.support.lora import LORA, randomise_adapters
from tests.support.models import backward, packed_codes, policy_for, same_bits
from tests.support.numbers import assert_same_tensors, relative_error
from tests.support.runs import random_requests, run_ranks, tiny_config

REQUESTS = random_requests([20, 5], copies=2)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A model with every kind of projection: a delta-net's, attention's, shared and routed."""
    return save_hf_model(tmp_path_factory.mktemp("lora") / "base", "qwen3.5")


def lora_learner(folder, *overrides):
    policy, config = load(folder, *LORA, *overrides, trainable=True)
    return Learner(randomise_adapters(policy), config)


def fit(learner):
    rollouts = random_rollouts(2)
    learner.backward(rollouts, 1.0, likelihood_loss(rollouts))


def operands(policy):
    """Return what the forward reads of each weight, with its rows of the whole weight."""
    found = {}
    for name, module in policy.named_weights():
        if module.packed:
            stored = module.packed.load()
            parts = {"codes": stored.codes, "scales": stored.scales, "outer": stored.global_scale}
            for part, values in parts.items():
                found[f"{part} {name}"] = values.view(module.shape[0], -1).cpu().clone()
        elif name not in policy.factors:
            found[name] = module.weight.detach().cpu().clone()
    return found


def test_new_adapters_leave_the_bases_bits_and_only_their_factors_are_trained(base, tmp_path):
    for folder in (base, save_foreign_nvfp4_model(tmp_path)):
        policy, _ = load(folder, *LORA, trainable=True)
        assert_same_tensors(operands(policy), operands(load(folder)[0]))
        trained = {name for name, module in policy.named_weights() if module.weight.requires_grad}
        assert trained == set(policy.factors)
        assert all(not len(m.weight) for _, m in policy.named_weights() if m.packed)


def test_after_each_step_the_weights_are_the_quantised_sum_of_base_and_adapter(base, monkeypatch):
    monkeypatch.setattr(host_copy, "_PIECE_BYTES", 1000)
    policy, config = load(base, *LORA, trainable=True)
    learner, start = Learner(policy, config), packed_codes(policy)
    originals = dict(load(base, "precision.recipe=bf16")[0].named_weights())
    for _ in range(2):
        fit(learner)
        learner.step(1e-2)
    assert (packed_codes(policy) != start).float().mean() > 0.01
    adapted = {name: module for name, module in policy.named_weights() if module.lora}
    assert len(adapted) == 13
    for name, module in adapted.items():
        a, b = (factor.detach().cpu().double() for factor in module.lora.factors)
        expected = (originals[name].weight.detach().cpu() + 5 / 3 * b @ a).bfloat16()
        assert (expected != originals[name].weight.cpu()).float().mean() > 0.5
        if module.packed is None:
            found = module.weight.cpu()
        else:
            outer = global_scale_for(expected.abs().amax((1, 2))).repeat_interleave(module.shape[1])
            expected = quantize_reference(expected.flatten(0, 1), outer).codes
            found = module.packed.load().codes.cpu()
        # The merge sums in FP32, so a value next to a tie may round the other way.
        assert (found != expected).float().mean() < 1e-3, name


@pytest.mark.parametrize(
    "settings",
    [(), ("precision.backward=fp8", "precision.kv_cache=fp8"), ("precision.backward=original",)],
)
def test_the_factors_gradients_are_the_whole_weights_gradient_projected(base, settings):
    fit(learner := lora_learner(base, *settings))
    found = whole_gradients(learner)

    policy, config = load(base, *settings, trainable=True)
    adapters = {name: module.lora for name, module in learner.policy.named_weights() if module.lora}
    for name, module in policy.named_weights():
        if name in adapters:
            adapters[name].merge_into(module.weight)
    policy.requantize()
    fit(whole := Learner(policy, config))
    # An FP8 backward rounds the experts' input for a whole weight's gradient, and not for LoRA's.
    rounding = 0.05 if "precision.backward=fp8" in settings else 0.01
    for name, gradient in whole_gradients(whole).items():
        if name in adapters:
            factors = [x.detach().cpu().double().requires_grad_() for x in adapters[name].factors]
            expected = torch.autograd.grad(
                5 / 3 * factors[1] @ factors[0], factors, gradient.double()
            )
            for letter, exact in zip("ab", expected, strict=True):
                ours = found[name.replace(".weight", f".lora.{letter}.weight")]
                assert relative_error(ours, exact) < rounding, name


def test_no_choice_of_recomputation_changes_a_factors_gradient(base, monkeypatch):
    learner, gradients = lora_learner(base), []
    for level in Recompute:
        monkeypatch.setattr(learner.recompute, "levels", lambda *_, n=level: (n, n))
        fit(learner)
        gradients.append(whole_gradients(learner))
    assert all(gradient.any() for gradient in gradients[0].values())
    for other in gradients[1:]:
        assert_same_tensors(other, gradients[0])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("lora.targets=q_proj", r"'q_proj' matches no projection.*\*\.self_attention\.linear_qkv"),
        ("lora.targets=[*.down.*, *.router.*]", r"'\*\.router\.\*' matches no projection"),
        ("lora.rank=65", r"lora\.rank=65 is above.*at most 64"),
        ("learner.freeze=decoder.layers.*", "learner.freeze matches all of lora.targets"),
    ],
)
def test_a_bad_target_or_rank_is_refused_before_a_weight_is_read(setting, message, monkeypatch):
    monkeypatch.setattr(loading, "open_weights", lambda *_: pytest.fail("Weights were read."))
    with pytest.raises(UserError, match=message):
        policy_for(tiny_config(*LORA, setting), trainable=True)


def test_a_frozen_weight_gets_no_adapter():
    settings = ("lora.targets=*.mlp.*", "learner.freeze=[*.0.*, *.gate_up.*]")
    policy = policy_for(tiny_config(*LORA, *settings), trainable=True)
    assert list(policy.factors) == [f"decoder.layers.1.mlp.down.lora.{x}.weight" for x in "ab"]


def results(base, tp=1, ep=1, pp=1):
    learner = lora_learner(base, f"parallel.tp={tp}", f"parallel.ep={ep}", f"parallel.pp={pp}")
    sampler = Sampler(learner.policy, learner.config.rollout, ())
    rollouts = sampler.generate(REQUESTS)
    assert same_bits(rollouts, backward(learner, rollouts))
    found = {"rollouts": rollouts, "gradients": whole_gradients(learner)}
    backward(learner, rollouts)
    found["norm"] = learner.step(1e-2).grad_norm
    later = sampler.generate(REQUESTS[2:])
    assert later != rollouts[2:]
    assert same_bits(later, learner.forward(later, 1.0))
    return learner.policy, found


@pytest.mark.parametrize(("ranks", "layouts"), [(2, ["1,2,1", "1,1,2"]), (4, ["2,2,1"])])
def test_every_layout_samples_the_same_bits_and_has_the_same_gradients(base, ranks, layouts):
    if not (file := base.parent / "one-rank.pt").exists():
        torch.save(results(base)[1], file)
    run_ranks(ranks, "tests.lora.test_training", base, *layouts)


def check_layout(folder, layout):
    expected = torch.load(folder.parent / "one-rank.pt", weights_only=False)
    policy, found = results(folder, *map(int, layout.split(",")))
    assert found["rollouts"] == expected["rollouts"], layout
    assert found["norm"] == pytest.approx(expected["norm"], rel=0.01), layout
    for shard in shards_of(policy):
        if (name := shard.parameter.name) in policy.factors:
            whole = expected["gradients"][name]
            error = found["gradients"][name] - whole[shard.rows]
            assert error.norm() < 0.03 * whole.norm(), (layout, name)


if __name__ == "__main__":
    for layout in sys.argv[2:]:
        check_layout(Path(sys.argv[1]), layout)
    world.barrier()
