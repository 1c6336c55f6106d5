"""The BF16 export, and what both formats carry besides weights."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from megatron_fp4.chat import load_tokenizer
from megatron_fp4.export.command import export_model
from megatron_fp4.learner.forward import score
from megatron_fp4.weights.hf import files
from tests.support.exports import SMALL_SHARDS, export
from tests.support.hf_models import (
    random_hf_model,
    random_rollouts,
    read_json,
    read_tensors,
    save_hf_model,
)
from tests.support.models import policy_for
from tests.support.numbers import assert_same_tensors
from tests.support.runs import tiny_config


def load_in_transformers(path):
    model, problems = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    assert not any(problems.values()), problems
    return model


@pytest.mark.parametrize("family", ["qwen", "granite"])
def test_an_export_has_the_tensors_that_transformers_saves(family, tmp_path):
    published = read_tensors(save_hf_model(tmp_path / "published", family))
    random_hf_model(family).float().save_pretrained(tmp_path / "fused", save_original_format=False)
    output = export(tmp_path / "fused", "hf", tmp_path / "export")
    assert_same_tensors(read_tensors(output), published)
    model = load_in_transformers(output)
    assert model.dtype == torch.bfloat16
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family == "granite")


def test_shards_are_bounded_and_load_in_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SHARD_BYTES", 2 * SMALL_SHARDS)
    output = export(save_hf_model(tmp_path / "model", "qwen"), "hf", tmp_path / "export")
    sizes = [path.stat().st_size for path in output.glob("*.safetensors")]
    assert len(sizes) > 3 and max(sizes) < 2 * SMALL_SHARDS + 2000
    expected = random_hf_model("qwen").state_dict()
    assert_same_tensors(load_in_transformers(output).state_dict(), expected)


def test_a_random_model_computes_the_same_in_transformers(tmp_path):
    config, rollouts = tiny_config("precision.recipe=bf16"), random_rollouts()
    export_model(config, "hf", tmp_path, 1)
    ours = [row.tolist() for row in score(policy_for(config), rollouts, 1.0, 8192).logprobs]
    ids = torch.tensor([[*rollout.prompt_ids, *rollout.response_ids] for rollout in rollouts])
    logits = load_in_transformers(tmp_path).float()(ids[:, :-1]).logits
    theirs = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    assert (theirs - torch.tensor(ours)).abs().median() < 0.02
    assert GenerationConfig.from_pretrained(tmp_path).eos_token_id == [256]


@pytest.mark.parametrize("format", ["hf", "nvfp4"])
def test_an_export_keeps_the_tokenizer_chat_template_and_generation_config(format, tmp_path):
    model = save_hf_model(tmp_path / "model", "qwen")
    load_tokenizer("bytes").save(model)
    (model / "chat_template.jinja").write_text("<{{ messages[0].content }}>")
    settings = {"eos_token_id": [256, 10], "do_sample": True, "top_p": 0.9}
    (model / "generation_config.json").write_text(json.dumps(settings))

    output = export(model, format, tmp_path / "export")
    chat = [{"role": "user", "content": "hi"}]
    ids = AutoTokenizer.from_pretrained(output).apply_chat_template(chat)["input_ids"]
    assert ids == list(b"<hi>")
    assert read_json(output / "generation_config.json") == settings
