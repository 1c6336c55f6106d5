"""The NVFP4 export against ModelOpt's own."""

import copy

import modelopt.torch.quantization as mtq
import pytest
import torch
from modelopt.torch.export import export_hf_checkpoint
from transformers import AutoModelForCausalLM

from megatron_fp4.sampler import Sampler
from tests.support.exports import export
from tests.support.hf_models import (
    load,
    logprobs_of,
    read_json,
    read_tensors,
    save_hf_model,
)
from tests.support.numbers import assert_same_tensors
from tests.support.runs import random_requests, write_rows

REQUESTS = random_requests([30] * 8)
GREEDY = ("rollout.temperature=0", "rollout.ignore_eos=true")


def greedy_texts(model_folder, *overrides):
    policy, config = load(model_folder, *GREEDY, *overrides)
    rollouts = Sampler(policy, config.rollout, ()).generate(REQUESTS)
    return torch.tensor([[*r.prompt_ids, *r.response_ids] for r in rollouts], dtype=torch.int64)


def modelopt_export(model_folder, output, recipe, bf16_layers, more_quantizers=()):
    settings = copy.deepcopy(mtq.NVFP4_EXPERTS_ONLY_CFG)
    settings["quant_cfg"] += more_quantizers
    patterns = [f"*layers.{layer}.*" for layer in bf16_layers]
    patterns += ["*input_quantizer"] * (recipe == "nvfp4-w4a16")
    settings["quant_cfg"] += [{"quantizer_name": name, "enable": False} for name in patterns]
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    texts = greedy_texts(model_folder, f"precision.bf16_last_layers={len(bf16_layers)}")
    mtq.quantize(model, settings, lambda model: model(texts))
    export_hf_checkpoint(model, export_dir=output)
    return output


def without(settings, *keys):
    return {
        key: without(value, *keys) if isinstance(value, dict) else value
        for key, value in settings.items()
    } | {key: None for key in keys if key in settings}


def pop_input_scales(tensors):
    return {name: tensors.pop(name) for name in list(tensors) if name.endswith("input_scale")}


@pytest.mark.parametrize(
    ("family", "recipe", "bf16_layers"),
    [
        ("qwen", "nvfp4", []),
        ("granite", "nvfp4", []),
        ("qwen", "nvfp4", [1]),
        ("granite", "nvfp4", [1]),
        ("qwen", "nvfp4-w4a16", []),
    ],
)
def test_an_nvfp4_export_equals_modelopts_own_export(family, recipe, bf16_layers, tmp_path):
    model = save_hf_model(tmp_path / "model", family)
    rows = [{"prompt_ids": request.prompt_ids} for request in REQUESTS]
    prompts = write_rows(tmp_path / "prompts.jsonl", rows)
    precision = (f"precision.recipe={recipe}", f"precision.bf16_last_layers={len(bf16_layers)}")
    ours = export(model, "nvfp4", tmp_path / "ours", f"data.train={prompts}", *GREEDY, *precision)
    theirs = modelopt_export(model, tmp_path / "theirs", recipe, bf16_layers)

    tensors, expected = read_tensors(ours), read_tensors(theirs)
    scales, expected_scales = pop_input_scales(tensors), pop_input_scales(expected)
    assert_same_tensors(tensors, expected)
    # ModelOpt calibrates on the BF16 model, and we calibrate on the quantised one.
    torch.testing.assert_close(scales, expected_scales, rtol=0.25, atol=0)

    # A layer that is wholly in BF16 has different exclusion patterns in the two exports.
    differing = ("version", *["ignore", "exclude_modules"] * len(bf16_layers))
    for file in ("config.json", "hf_quant_config.json"):
        found, wanted = (without(read_json(path / file), *differing) for path in (ours, theirs))
        assert found == wanted
    assert logprobs_of(theirs, *precision) == logprobs_of(model, *precision)


@pytest.mark.parametrize("kv_cache", ["FP8_KV_CFG", "FP8_AFFINE_KV_CFG"])
def test_a_modelopt_export_with_kv_cache_scales_loads(kv_cache, tmp_path):
    model = save_hf_model(tmp_path / "model", "qwen")
    quantizers = getattr(mtq, kv_cache)["quant_cfg"]
    theirs = modelopt_export(model, tmp_path / "theirs", "nvfp4", [], quantizers)
    assert any(name.endswith("k_scale") for name in read_tensors(theirs))
    assert logprobs_of(theirs) == logprobs_of(model)
