"""A token's log-prob depends only on the weights and on the tokens before it."""

import random

import numpy as np
import pytest

from megatron_fp4.learner.forward import score
from megatron_fp4.sampler import Sampler
from tests.support.models import (
    admit_everything,
    backward,
    packed_codes,
    policy_for,
    same_bits,
    trainer_for,
)
from tests.support.numbers import GPU
from tests.support.runs import TINY, random_requests, read_rows, run_cli, tiny_config, write_rows

LENGTHS = [1, 5, 62, 140]
PAGE_GIB = 2 * 2 * 2 * 64 * 2 * 16 / 2**30
# Too few pages for all requests to grow, and too few tokens for a prompt in one step.
CRAMPED = ("rollout.max_batch_tokens=48", f"rollout.kv_cache_gb={7 * PAGE_GIB}")


@pytest.mark.parametrize(
    "settings",
    [
        (),
        ("rollout.temperature=0.6", "learner.recompute=true", "learner.micro_batch_tokens=100"),
        ("rollout.temperature=1.7", "precision.recipe=nvfp4-w4a16"),
        ("rollout.temperature=0", "precision.recipe=bf16"),
        ("precision.bf16_first_layers=1", "precision.backward=original", "model.tie_embeddings=1"),
        ("rollout.top_k=5", "rollout.top_p=0.9", "rollout.cuda_graphs=false"),
        ("precision.kv_cache=fp8", "learner.recompute=true"),
        ("precision.backward=fp8", "precision.bf16_last_layers=1"),
    ],
    ids=" ".join,
)
def test_the_differentiated_forward_has_the_samplers_bits(settings):
    learner, sampler = trainer_for(tiny_config(*settings))
    rollouts = sampler.generate(random_requests(LENGTHS, copies=2))
    assert same_bits(rollouts, backward(learner, rollouts))


def test_scheduling_changes_no_token_and_no_bit():
    requests = random_requests([140, 60, 61, 62, 63, 59], copies=2)
    plain = tiny_config("rollout.prefix_cache=false", "rollout.cuda_graphs=false")
    policy = policy_for(plain)
    expected = Sampler(policy, plain.rollout, ()).generate(requests)
    sampler = Sampler(policy, tiny_config(*CRAMPED).rollout, ())
    assert sampler.generate(requests) == expected
    assert sampler.counts.evictions == 0
    admit_everything(sampler)
    assert sampler.generate(requests) == expected
    assert sampler.counts.prefix_tokens > 0
    assert sampler.counts.evictions > 0
    assert (sampler.counts.graph_replays > 0) == GPU
    assert sampler.generate(requests[3:4]) == expected[3:4]


def test_bits_stay_equal_after_updates_that_change_codes():
    learner, sampler = trainer_for(tiny_config())
    requests, history = random_requests(LENGTHS, copies=2), []
    for _ in range(3):
        codes, rollouts = packed_codes(learner.policy), sampler.generate(requests)
        # A new engine has no cached prefix and no graph that could be stale.
        assert rollouts == Sampler(learner.policy, learner.config.rollout, ()).generate(requests)
        assert rollouts not in history
        assert same_bits(rollouts, backward(learner, rollouts))
        learner.step(1e-2)
        assert (packed_codes(learner.policy) != codes).float().mean() > 0.05
        history.append(rollouts)


def test_the_naive_recipe_shows_a_mismatch():
    config = tiny_config("precision.recipe=naive-nvfp4", *CRAMPED)
    policy = policy_for(config)
    rollouts = Sampler(policy, config.rollout, ()).generate(random_requests(LENGTHS, copies=2))
    learned = np.concatenate(score(policy, rollouts, 1.0, 512).logprobs)
    assert np.abs(learned - np.concatenate([r.logprobs for r in rollouts])).max() > 0.01


@pytest.mark.parametrize(
    ("recipe", "temperature", "equal"),
    [("nvfp4", 0.8, True), ("nvfp4", 1.5, True), ("naive-nvfp4", 0.8, False)],
)
def test_score_in_another_process_gives_the_bits_of_generate(tmp_path, recipe, temperature, equal):
    requests = random_requests([140, 60, 61, 62, 63, 1], copies=2)
    prompts = write_rows(
        tmp_path / "prompts.jsonl", [{"prompt_ids": r.prompt_ids} for r in requests]
    )
    sampled, scored = tmp_path / "sampled.jsonl", tmp_path / "scored.jsonl"
    model = (*TINY, f"precision.recipe={recipe}", f"rollout.temperature={temperature}")
    run_cli(
        "generate", "--input", prompts, "--output", sampled, *model, *CRAMPED, OMP_NUM_THREADS="1"
    )
    rows = read_rows(sampled)
    assert [row["prompt_ids"] for row in rows] == [request.prompt_ids for request in requests]
    assert rows[0].keys() == {"prompt_ids", "response_ids", "logprobs", "text", "finish_reason"}

    random.Random(0).shuffle(rows)
    write_rows(sampled, [{**row, "logprobs": None} for row in rows])
    packing = ("learner.micro_batch_tokens=200", "learner.recompute=true")
    # The threads may outnumber the free cores, and then must not spin while they wait.
    threads = {"OMP_NUM_THREADS": "3", "OMP_WAIT_POLICY": "PASSIVE"}
    run_cli("score", "--input", sampled, "--output", scored, *model, *packing, **threads)
    assert (read_rows(scored) == rows) == equal
