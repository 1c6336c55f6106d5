"""Qwen3.5's multimodal checkpoints, and its delta-nets, whose chunks are 16 tokens long."""

import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers

from megatron_fp4 import UserError, train
from megatron_fp4.families.registry import architecture_of
from megatron_fp4.plan.memory import Cluster, plan_memory
from megatron_fp4.sampler import Sampler
from megatron_fp4.sampler.draft_budget import DraftBudget
from megatron_fp4.sampler.engine import Capacity
from tests.support.exports import export
from tests.support.hf_models import (
    QWEN3_5,
    edit_tensors,
    load,
    logprobs_of,
    random_hf_model,
    read_json,
    save_hf_model,
)
from tests.support.models import admit_everything, backward, same_bits, trainer_for
from tests.support.numbers import GPU, assert_same_tensors
from tests.support.runs import random_requests, tiny_config, write_rows

NEW_TOKENS = "rollout.max_new_tokens=6"
# Prompts, and then responses, that end before, on and after a chunk's edge.
REQUESTS = random_requests([1, 57, 58, 59, 60, 63, 64, 65, 126]) + random_requests([130], copies=2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_hf_model(tmp_path_factory.mktemp("model"), "qwen3.5")


@pytest.fixture(scope="module")
def sampled(model):
    config = tiny_config(f"model.path={model}", NEW_TOKENS, "rollout.draft_tokens=0")
    learner, sampler = trainer_for(config)
    rollouts = sampler.generate(REQUESTS)
    assert (sampler.counts.graph_replays > 0) == GPU
    return learner, rollouts


def test_the_learner_has_the_samplers_bits_round_chunk_edges(sampled):
    learner, rollouts = sampled
    assert same_bits(rollouts, backward(learner, rollouts))


def test_chunked_prefill_eviction_and_reused_slots_change_no_bit(sampled):
    learner, expected = sampled
    page_gib = 2 * 64 * 2 * 32 / 2**30
    cramped = ("rollout.max_batch_tokens=48", f"rollout.kv_cache_gb={5 * page_gib}")
    config = tiny_config(NEW_TOKENS, *cramped, "rollout.max_requests=4")
    sampler = Sampler(learner.policy, config.rollout, ())
    admit_everything(sampler)
    assert sampler.generate(REQUESTS) == expected
    assert sampler.counts.evictions > 0
    assert sampler.counts.prefix_tokens == 0


@pytest.mark.parametrize("drafts", [3, 40], ids=["few", "more-than-a-chunk"])
def test_drafts_that_are_kept_or_rejected_across_a_chunk_edge_change_no_bit(tmp_path, drafts):
    model = save_hf_model(tmp_path, "qwen3.5", vocab_size=8)
    policy, config = load(model, "rollout.max_new_tokens=16", f"rollout.draft_tokens={drafts}")
    requests = random_requests([54, 55, 56, 57, 58, 59], vocabulary=8)
    plain = Sampler(policy, config.rollout.model_copy(update={"draft_tokens": 0}), ())
    drafting = Sampler(policy, config.rollout, ())
    with mock.patch.object(DraftBudget, "choose", lambda budget, _: budget.most):
        rollouts = drafting.generate(requests)
    assert rollouts == plain.generate(requests)
    steps = drafting.counts.decode_steps
    assert steps < drafting.counts.decoded_tokens < 2 * steps


def test_a_later_turn_has_the_bits_of_one_long_response(sampled):
    learner, rollouts = sampled
    request, whole = REQUESTS[4], rollouts[4]
    turn = replace(request, earlier_ids=whole.response_ids[:4].tolist())
    (rest,) = Sampler(learner.policy, learner.config.rollout, (), 128).generate([turn])
    assert rest.logprobs.tolist() == whole.logprobs[4:].tolist()


def save_multimodal_model(folder):
    """The tiny text model behind a vision tower, in the form that Qwen publishes."""
    text = random_hf_model("qwen3.5")
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    tower |= {"out_hidden_size": 64, "patch_size": 2, "num_position_embeddings": 4}
    settings = text.config.to_dict() | {"mtp_num_hidden_layers": 1, "eos_token_id": 7}
    settings["rope_parameters"] |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    config = transformers.Qwen3_5MoeConfig(text_config=settings, vision_config=tower)
    whole = transformers.Qwen3_5MoeForConditionalGeneration(config).bfloat16()
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(folder, save_original_format=False)
    edit_tensors(folder, {"mtp.fc.weight": torch.zeros(64, 128)})
    return whole


def test_a_multimodal_checkpoint_gives_its_text_model_and_its_export_loads_whole(
    model, tmp_path, capfd
):
    original = save_multimodal_model(folder := tmp_path / "original")
    assert logprobs_of(folder) == logprobs_of(model)
    said = capfd.readouterr().err
    assert "Skipped the vision tower" in said and "Skipped 1 tensor of multi-token" in said
    overrides = "model.hf_overrides={max_position_embeddings: 512}"
    train(
        tiny_config(f"model.path={folder}", f"run.dir={tmp_path / 'run'}", "run.steps=1", overrides)
    )

    output = export(tmp_path / "run", "hf", tmp_path / "export")
    loaded, problems = type(original).from_pretrained(output, output_loading_info=True)
    assert not any(problems.values()), problems
    assert_same_tensors(loaded.model.visual.state_dict(), original.model.visual.state_dict())
    text = read_json(output / "config.json")["text_config"]
    assert (text["mtp_num_hidden_layers"], text["max_position_embeddings"]) == (0, 512)

    shutil.rmtree(folder)
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Calibrate on this."}])
    packed = export(tmp_path / "run", "nvfp4", tmp_path / "nvfp4", f"data.train={prompts}")
    assert "lacks the vision tower" in capfd.readouterr().err
    assert logprobs_of(packed) == logprobs_of(output)


def test_the_run_says_once_that_no_prefix_is_shared(model, capfd):
    policy, config = load(model)
    Sampler(policy, config.rollout, ())
    assert capfd.readouterr().err.count("cannot share a prefix") == 1


def test_plan_counts_the_states_that_the_sampler_holds(model):
    policy, config = load(model, "rollout.max_requests=3")
    (stage,) = plan_memory(policy.architecture, config, Cluster()).stages
    sampler = Sampler(policy, config.rollout, ())
    with sampler.running(Capacity(3, 64), config.rollout):
        (layer,) = sampler.engine.controller.batch.states.layers
    held = sum(part.nbytes for part in (layer.inputs, layer.qkv, layer.gates, layer.states))
    assert stage.rollout["delta-net states"] == held


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"linear_value_head_dim": 32}, "linear_value_head_dim=32"),
        ({"linear_num_value_heads": 3}, "3 value heads"),
        ({"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim=0"),
        ({"layer_types": ["linear_attention"] * 2}, "at least one"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "sliding_attention"),
    ],
)
def test_what_is_not_built_is_refused_by_name(change, message):
    hf = QWEN3_5 | {"model_type": "qwen3_5_moe_text", "max_position_embeddings": 64} | change
    with pytest.raises(UserError, match=message):
        architecture_of(hf).check(tiny_config().precision)
