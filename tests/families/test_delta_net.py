"""Qwen3.5's delta-nets, whose chunks are 16 tokens long, and its multimodal checkpoints."""

from dataclasses import replace
from unittest import mock

import pytest

from megatron_fp4 import UserError, train
from megatron_fp4.families.registry import architecture_of
from megatron_fp4.sampler import Sampler
from megatron_fp4.sampler.drafters.budget import DraftBudget
from tests.support.exports import export
from tests.support.hf_models import (
    QWEN3_5,
    load,
    logprobs_of,
    read_json,
    save_hf_model,
    save_multimodal_model,
)
from tests.support.models import admit_everything, backward, same_bits, trainer_for
from tests.support.numbers import GPU, assert_same_tensors
from tests.support.runs import random_requests, tiny_config

NEW_TOKENS = "rollout.max_new_tokens=6"
# Prompts, and then responses, that end before, on and after a chunk boundary.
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


def test_the_learner_matches_the_sampler_around_chunk_boundaries(sampled):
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
def test_accepted_and_rejected_drafts_across_a_chunk_boundary_change_no_bit(tmp_path, drafts):
    model = save_hf_model(tmp_path, "qwen3.5", vocab_size=8)
    policy, config = load(model, "rollout.max_new_tokens=16", f"rollout.draft_tokens={drafts}")
    requests = random_requests([54, 55, 56, 57, 58, 59], vocabulary=8)
    plain = Sampler(policy, config.rollout.model_copy(update={"draft_tokens": 0}), ())
    drafting = Sampler(policy, config.rollout, ())
    with mock.patch.object(DraftBudget, "choose", lambda budget, _: budget.max_drafts):
        rollouts = drafting.generate(requests)
    assert rollouts == plain.generate(requests)
    steps = drafting.counts.decode_steps
    assert steps < drafting.counts.decoded_tokens < 2 * steps


def test_a_second_turn_matches_the_same_tokens_in_one_long_response(sampled):
    learner, rollouts = sampled
    request, whole = REQUESTS[4], rollouts[4]
    turn = replace(request, earlier_ids=whole.response_ids[:4].tolist())
    (rest,) = Sampler(learner.policy, learner.config.rollout, (), 128).generate([turn])
    assert rest.logprobs.tolist() == whole.logprobs[4:].tolist()


def test_a_multimodal_checkpoint_trains_as_text_and_its_export_keeps_the_vision_tower(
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


def test_the_run_says_once_that_no_prefix_is_shared(model, capfd):
    policy, config = load(model)
    Sampler(policy, config.rollout, ())
    assert capfd.readouterr().err.count("cannot share a prefix") == 1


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
def test_an_unsupported_delta_net_option_is_refused_by_name(change, message):
    hf = QWEN3_5 | {"model_type": "qwen3_5_moe_text", "max_position_embeddings": 64} | change
    with pytest.raises(UserError, match=message):
        architecture_of(hf).check(tiny_config().precision)
