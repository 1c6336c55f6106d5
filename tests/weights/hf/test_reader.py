"""What a Hugging Face folder may hold, and what is refused."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from megatron_fp4 import UserError
from megatron_fp4.learner.learner import Learner
from megatron_fp4.learner.loss import likelihood_loss
from megatron_fp4.sampler import Sampler
from megatron_fp4.weights import load as loader
from megatron_fp4.weights.hf.reader import HFWeights
from megatron_fp4.weights.source import find_model
from tests.support.hf_models import (
    edit_config,
    edit_tensors,
    load,
    logprobs_of,
    random_hf_model,
    random_rollouts,
    read_tensors,
    save_hf_model,
)
from tests.support.models import packed_codes
from tests.support.runs import random_requests, tiny_config

UP = "model.layers.1.mlp.experts.2.up_proj.weight"


@pytest.fixture
def qwen(tmp_path):
    return save_hf_model(tmp_path, "qwen")


@pytest.fixture
def no_allocation(monkeypatch):
    monkeypatch.setattr(loader, "Policy", lambda *_: pytest.fail("The model was allocated."))


def step(policy, config, learning_rate):
    learner, rollouts = Learner(policy, config), random_rollouts()
    learner.backward(rollouts, 1.0, likelihood_loss(rollouts))
    assert learner.step(learning_rate).grad_norm > 0


@pytest.mark.parametrize("family", ["qwen", "granite"])
def test_a_step_at_learning_rate_0_leaves_the_imported_weights_unchanged(family, tmp_path):
    policy, config = load(save_hf_model(tmp_path, family), trainable=True)
    codes = packed_codes(policy)
    step(policy, config, 0.0)
    stored = HFWeights(tmp_path, policy.architecture)
    for name, module in policy.named_weights():
        expected = stored.read(policy.architecture.parameters[name], slice(0, len(module.weight)))
        assert torch.equal(module.weight[: len(expected)].cpu(), expected), name
    assert torch.equal(packed_codes(policy), codes)


def test_tied_embeddings_are_still_tied_after_a_step(tmp_path):
    policy, config = load(save_hf_model(tmp_path, "granite"), trainable=True)
    before = policy.head_weight.clone()
    step(policy, config, 1e-2)
    assert not torch.equal(policy.head_weight, before)
    assert torch.equal(policy.head_weight, policy.embedding.word_embeddings.weight)


def test_a_stored_head_must_equal_the_embedding_that_it_is_tied_to(tmp_path):
    expected = logprobs_of(save_hf_model(tmp_path, "granite"))
    embedding = read_tensors(tmp_path)["model.embed_tokens.weight"]
    edit_tensors(tmp_path, {"lm_head.weight": embedding})
    assert logprobs_of(tmp_path) == expected
    edit_tensors(tmp_path, {"lm_head.weight": -embedding})
    with pytest.raises(UserError, match=r"lm_head\.weight .* tie_word_embeddings"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "problem"),
    [
        (UP, None, "lacks"),
        ("lm_head.weight", None, "lacks"),
        ("model.layers.0.self_attn.q_proj.bias", torch.zeros(128), "unused"),
        (UP, torch.zeros(32, 48), "[32, 48]"),
        (UP, torch.zeros(32, 64, dtype=torch.float8_e4m3fn), "F8_E4M3"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(qwen, no_allocation, name, tensor, problem):
    edit_tensors(qwen, {name: tensor})
    with pytest.raises(UserError) as refusal:
        load(qwen)
    assert name in str(refusal.value) and problem in str(refusal.value)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, "dynamic"),
        ({"rope_scaling": {"type": "spiral"}}, "spiral"),
        ({"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"]}, "GptOssForCausalLM"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "awq"),
        ({"quantization_config": {"quant_method": "fp8", "fmt": "e4m3"}}, "fp8"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}}, "FP8"),
        ({"moe_intermediate_size": 24}, "expert width is 24.*16 or 32"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(qwen, no_allocation, changes, named):
    edit_config(qwen, **changes)
    with pytest.raises(UserError, match=named):
        load(qwen)


def test_a_truncated_file_is_refused(qwen, no_allocation):
    weights = qwen / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UserError, match="Download the model again"):
        load(qwen)


def test_a_new_single_file_wins_over_an_old_shard_index_as_in_transformers(tmp_path, capfd):
    model = random_hf_model("qwen")
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    model.lm_head.weight.data.neg_()
    model.save_pretrained(tmp_path / "new")
    (tmp_path / "new/model.safetensors").rename(tmp_path / "model.safetensors")
    expected = AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight
    assert torch.equal(expected, model.lm_head.weight)
    assert torch.equal(load(tmp_path)[0].head_weight[: len(expected)].cpu(), expected)
    assert "Only the first is read" in capfd.readouterr().err


def test_eos_ids_are_inherited_and_sampling_settings_are_not(qwen):
    def sample():
        policy, config = load(qwen)
        sampler = Sampler(policy, config.rollout, find_model(config.model).eos_ids)
        return [
            rollout.response_ids.tolist() for rollout in sampler.generate(random_requests([5], 3))
        ]

    free = sample()
    stops = [free[0][1], free[1][3]]
    settings = {"eos_token_id": stops, "top_k": 1, "top_p": 0.1, "temperature": 0.1}
    (qwen / "generation_config.json").write_text(json.dumps(settings))
    assert find_model(tiny_config(f"model.path={qwen}").model).eos_ids == tuple(stops)
    ends = [next((i + 1 for i, id_ in enumerate(ids) if id_ in stops), None) for ids in free]
    assert sample() == [ids[:end] for ids, end in zip(free, ends, strict=True)]
