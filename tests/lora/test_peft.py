"""Under `bf16`, an exported adapter gives PEFT in FP32 our log-probs and gradients, to rounding."""

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from megatron_fp4.export.adapter import export_adapter
from megatron_fp4.learner.forward import score
from megatron_fp4.learner.learner import Learner
from megatron_fp4.learner.loss import likelihood_loss
from tests.support.hf_models import load, random_rollouts, save_hf_model, save_multimodal_model
from tests.support.lora import LORA, randomise_adapters, save_adapters
from tests.support.numbers import relative_error
from tests.support.runs import tiny_config

BF16 = "precision.recipe=bf16"
# Rounding reroutes a few tokens, which changes their gradients entirely. So most models here send
# each token to all four of their experts.
ALL_EXPERTS = {"num_experts_per_tok": 4}


def exported(folder, policy, config):
    checkpoint = save_adapters(folder / "checkpoint", policy, config)
    export_adapter(tiny_config(f"model.path={checkpoint}"), folder / "adapter")
    return folder / "adapter"


def peft_pass(model_class, base, adapter, rollouts):
    """Return PEFT's log-probs, and its gradients by their names in the adapter's file."""
    model = model_class.from_pretrained(base, dtype=torch.float32)
    model = PeftModel.from_pretrained(model, adapter, is_trainable=True)
    ids = torch.tensor([[*rollout.prompt_ids, *rollout.response_ids] for rollout in rollouts])
    logits = model(input_ids=ids[:, :-1]).logits
    logprobs = logits.float().log_softmax(-1).gather(2, ids[:, 1:, None])
    (-logprobs.mean()).backward()
    trained = ((name, p) for name, p in model.named_parameters() if p.requires_grad)
    gradients = {name.replace(".default", ""): p.grad.float() for name, p in trained}
    return logprobs.detach().flatten(), gradients


def rank_vectors(name, matrix):
    """Return a factor's vectors for each index of the rank, as rows."""
    return matrix.float() if ".lora_A." in name else matrix.float().T


def summed_over_copies(gradients, values):
    """Where the export repeats one of our factors, our gradient is the sum over its copies.

    A copy is recognised by its `values` alone. Returns each distinct rank vector's gradient.
    """
    sums = {}
    for name, matrix in sorted(values.items()):
        vectors = (rank_vectors(name, x) for x in (matrix, gradients[name]))
        for vector, gradient in zip(*vectors, strict=True):
            key = vector.numpy().tobytes()
            sums[key] = sums.get(key, 0) + gradient
    return sums


def assert_agrees_with_peft(model_class, base, tmp_path, *overrides, tolerance=0.04):
    rollouts = random_rollouts(8, length=32)
    policy, config = load(base, BF16, *LORA, *overrides, trainable=True)
    adapter = exported(tmp_path / "values", randomise_adapters(policy), config)
    learner = Learner(policy, config)
    scores = learner.backward(rollouts, 1.0, likelihood_loss(rollouts))
    ours = torch.from_numpy(np.concatenate(scores.logprobs))
    logprobs, gradients = peft_pass(model_class, base, adapter, rollouts)
    base_scores = score(load(base, BF16)[0], rollouts, 1.0, 8192)
    without = torch.from_numpy(np.concatenate(base_scores.logprobs))
    assert (ours - logprobs).abs().mean() < 0.2 * (ours - without).abs().mean()

    # Export our gradients as if they were factors, to get them under PEFT's names.
    values = load_file(adapter / "adapter_model.safetensors")
    assert values.keys() == gradients.keys()
    for weight in (p for p in policy.parameters() if p.requires_grad):
        weight.data.copy_(weight.main_grad)
    found = load_file(
        exported(tmp_path / "gradients", policy, config) / "adapter_model.safetensors"
    )
    totals, by_role = summed_over_copies(gradients, values), {}
    for name, matrix in values.items():
        keys = (vector.numpy().tobytes() for vector in rank_vectors(name, matrix))
        pair = rank_vectors(name, found[name]), torch.stack([totals[key] for key in keys])
        role = name.partition(".layers.")[2].partition(".")[2]
        by_role.setdefault(role, []).append(torch.stack(pair).flatten(1))
    errors = {role: relative_error(*torch.cat(pairs, 1)) for role, pairs in by_role.items()}
    assert {role: error for role, error in errors.items() if not error < tolerance} == {}
    return sorted({role.partition(".lora_")[0] for role in errors})


@pytest.mark.parametrize("family", ["glm-air", "qwen2-moe", "mixtral", "granite", "llama"])
def test_log_probs_and_gradients_agree_with_peft(family, tmp_path):
    base = save_hf_model(tmp_path / "base", family, **ALL_EXPERTS)
    modules = assert_agrees_with_peft(AutoModelForCausalLM, base, tmp_path)
    assert {f"self_attn.{part}_proj" for part in "qkvo"} < set(modules)
    assert not [name for name in modules if name.endswith(("gate", "router", "norm"))]


def test_sparsely_routed_experts_agree_with_peft(tmp_path):
    base = save_hf_model(tmp_path / "base", "qwen")
    modules = assert_agrees_with_peft(AutoModelForCausalLM, base, tmp_path, tolerance=0.15)
    assert {"mlp.experts", "mlp.experts.base_layer"} < set(modules)


def test_a_multimodal_models_delta_nets_and_experts_agree_with_peft(tmp_path):
    save_multimodal_model(base := tmp_path / "base", **ALL_EXPERTS)
    # This model's norms have gains near 2, so it amplifies rounding more than the others do.
    modules = assert_agrees_with_peft(AutoModelForImageTextToText, base, tmp_path, tolerance=0.15)
    projections = {name.removeprefix("linear_attn.") for name in modules if "linear_attn" in name}
    assert projections == {"in_proj_qkv", "in_proj_z", "out_proj"}


@pytest.mark.parametrize("target", ["*.mlp.gate_up.*", "*.1.mlp.down.*"])
def test_an_adapter_on_one_projection_of_the_experts_agrees_with_peft(target, tmp_path):
    base = save_hf_model(tmp_path / "base", "qwen", **ALL_EXPERTS)
    modules = assert_agrees_with_peft(
        AutoModelForCausalLM, base, tmp_path, f"lora.targets={target}"
    )
    assert modules == ["mlp.experts"]
