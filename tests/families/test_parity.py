"""Under `bf16`, our error against transformers in FP32 is about that of transformers in BF16."""

import functools
import json
import re
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatron_fp4.learner.learner import Learner
from megatron_fp4.learner.loss import likelihood_loss
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.weights.hf.reader import HFWeights
from tests.support.hf_models import (
    FAMILIES,
    load,
    logprobs_of,
    random_hf_model,
    random_rollouts,
    read_json,
    save_hf_model,
)

# Rounding reroutes a few tokens. With this many, that adds about equally to both errors.
ROLLOUTS = random_rollouts(count=128, length=32)
ALLOWED_RATIO = 1.5


def transformers_pass(folder, rollouts, dtype, gradient_folder):
    """Return transformers' log-probs. Save its gradients as a model, which our loader can read."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    ids = torch.tensor([[*rollout.prompt_ids, *rollout.response_ids] for rollout in rollouts])
    logprobs = model(ids[:, :-1]).logits.float().log_softmax(-1).gather(2, ids[:, 1:, None])
    (-logprobs.mean()).backward()
    gradient_folder.mkdir()
    gradients = {name: parameter.grad.float() for name, parameter in model.named_parameters()}
    gradients |= {name: b for name, b in model.named_buffers() if "correction_bias" in name}
    save_file(gradients, gradient_folder / "model.safetensors")
    return logprobs.detach().flatten()


def error_ratio(ours, their_bf16, their_fp32):
    return float((ours - their_fp32).abs().sum() / (their_bf16 - their_fp32).abs().sum())


def assert_as_close_as_their_bf16(folder, rollouts, tmp_path):
    policy, config = load(folder, "precision.recipe=bf16", trainable=True)
    scores = Learner(policy, config).backward(rollouts, 1.0, likelihood_loss(rollouts))

    logprobs, gradients = [torch.from_numpy(np.concatenate(scores.logprobs))], []
    for dtype in (torch.bfloat16, torch.float32):
        saved = tmp_path / str(dtype)
        logprobs.append(transformers_pass(folder, rollouts, dtype, saved))
        gradients.append(HFWeights(saved, policy.architecture))

    by_role = {}
    for name, module in policy.named_weights():
        parameter = policy.architecture.parameters[name]
        if not parameter.trainable:
            assert not module.weight.requires_grad
            continue
        theirs = [source.read(parameter, slice(0, len(module.weight))) for source in gradients]
        ours = module.weight.main_grad.cpu()[: len(theirs[0])]
        role = re.sub(r".*\d\.", "", name)
        by_role.setdefault(role, []).append(torch.stack([ours, *theirs]).flatten(1))
    ratios = {role: error_ratio(*torch.cat(parts, 1)) for role, parts in by_role.items()}
    ratios["logprobs"] = error_ratio(*logprobs)
    print({role: round(ratio, 2) for role, ratio in ratios.items()})
    assert all(ratio <= ALLOWED_RATIO for ratio in ratios.values()), ratios


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_and_gradients_are_as_close_to_fp32_as_transformers_bf16(family, tmp_path):
    assert_as_close_as_their_bf16(save_hf_model(tmp_path / "model", family), ROLLOUTS, tmp_path)


def test_delta_nets_match_transformers_over_several_chunks(tmp_path):
    # Every token takes every expert. A changed route would swamp the four decay rates' gradients.
    model = save_hf_model(tmp_path / "model", "qwen3.5", num_experts_per_tok=4)
    assert_as_close_as_their_bf16(model, random_rollouts(count=24, length=170), tmp_path)


@pytest.mark.slow
def test_the_real_smollm2_is_as_close_to_fp32_as_transformers_bf16(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name)
    text = " ".join(topics["objects"].split())  # Prose that every Python has.
    rows = np.reshape(tokenizer.encode(text)[: 8 * 64], (8, 64))
    assert_as_close_as_their_bf16(name, [Rollout(row[:1], row[1:], []) for row in rows], tmp_path)


def save_fused(model, folder):
    model.save_pretrained(folder, save_original_format=False)
    assert b"experts.gate_up_proj" in (folder / "model.safetensors").read_bytes()


def save_sharded(model, folder):
    model.save_pretrained(folder, max_shard_size="20KB")
    assert len(list(folder.glob("*.safetensors"))) > 4


def save_in_fp32(model, folder):
    model.float().save_pretrained(folder)


def save_with_transformers_4_keys(model, folder):
    model.save_pretrained(folder)
    config = read_json(folder / "config.json")
    config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "rope_scaling": None}
    config["torch_dtype"] = config.pop("dtype")
    if config["model_type"] == "qwen3_moe":
        config["num_experts"] = config.pop("num_local_experts")
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def published_logprobs(tmp_path_factory):
    """The log-probs of each family in its published form: experts stored apart, or stacked."""

    @functools.cache
    def of(family):
        folder = save_hf_model(tmp_path_factory.mktemp(family), family)
        return logprobs_of(folder, "precision.recipe=bf16")

    return of


@pytest.mark.parametrize("family", ["qwen", "granite", "mixtral", "glm"])
@pytest.mark.parametrize(
    "save", [save_fused, save_sharded, save_in_fp32, save_with_transformers_4_keys]
)
def test_every_storage_form_of_a_model_gives_the_same_logprobs(
    family, save, published_logprobs, tmp_path
):
    save(random_hf_model(family), tmp_path)
    assert logprobs_of(tmp_path, "precision.recipe=bf16") == published_logprobs(family)
