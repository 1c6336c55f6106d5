"""Run the kernels at the layer shapes of published models, with fewer experts and tokens."""

import numpy as np
import pytest

from megatron_fp4 import load_config, train
from megatron_fp4_kernels.runtime.kernel_path import KernelPath, using_path
from tests.support.layouts import whole_gradients
from tests.support.models import backward, same_bits, trainer_for
from tests.support.numbers import relative_error
from tests.support.runs import random_requests, read_rows, tiny_config
from tools.benchmarks.measure import GLM_4_5_AIR, QWEN3_5_35B_A3B

pytestmark = pytest.mark.gpu


def shape(family, *sizes):
    keys = ("hidden_size", "heads", "kv_heads", "head_dim", "expert_width")
    return f"model.family={family}", *(f"model.{k}={n}" for k, n in zip(keys, sizes, strict=True))


SHAPES = {
    "GLM-4.5-Air": GLM_4_5_AIR,
    "Qwen3.5-35B-A3B": (*QWEN3_5_35B_A3B, "model.hf_overrides={full_attention_interval: 2}"),
    "SmolLM2-135M": shape("llama", 576, 9, 3, 64, 1536),
    "Qwen2-7B": shape("qwen2", 3584, 28, 4, 128, 18944),
    "Qwen1.5-MoE-A2.7B": shape("qwen2_moe", 2048, 16, 16, 128, 1408),
    "OLMoE-1B-7B": shape("olmoe", 2048, 16, 16, 128, 1024),
}
# Every token takes every expert, so that no rounding changes a route.
SMALL = ("model.layers=2", "model.experts=8", "model.top_k=8", "model.vocab_size=1024")
REQUESTS = random_requests([600, 70, 5], copies=2)


@pytest.mark.parametrize("name", SHAPES)
def test_sampler_and_learner_are_equal_and_near_the_reference(name):
    settings = [*SHAPES[name], *SMALL, "rollout.max_new_tokens=20"]
    for recipe in ("nvfp4", "bf16"):
        learner, sampler = trainer_for(load_config(None, [*settings, f"precision.recipe={recipe}"]))
        rollouts = sampler.generate(REQUESTS)
        assert sampler.counts.graph_replays > 0
        scores = backward(learner, rollouts)
        assert same_bits(rollouts, scores)

    gradients = whole_gradients(learner)
    with using_path(KernelPath.REFERENCE):
        expected = backward(learner, rollouts)
    gaps = np.concatenate(scores.logprobs) - np.concatenate(expected.logprobs)
    assert np.abs(gaps).mean() < 0.05
    errors = {key: relative_error(gradients[key], g) for key, g in whole_gradients(learner).items()}
    assert max(errors.values()) < 0.1, errors


def test_ten_grpo_steps_at_qwen3_5s_layer_shape_have_no_mismatch(tmp_path):
    sizes = ("model.layers=4", "model.vocab_size=1024", "rollout.max_new_tokens=140")
    train(tiny_config(*QWEN3_5_35B_A3B, *sizes, f"run.dir={tmp_path}", "run.steps=10"))
    rows = read_rows(tmp_path / "metrics.jsonl")
    assert [row["mismatch/max_abs"] for row in rows] == [0.0] * 10
