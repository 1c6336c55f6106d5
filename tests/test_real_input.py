"""GRPO on GSM8K. GSM8K_DIR names a folder with its train.jsonl."""

import os
import re
from pathlib import Path

import pytest
import torch

from megatron_fp4 import load_config
from megatron_fp4.training.algorithms.grpo import GRPO
from megatron_fp4.training.trainer import open_run
from tests.support.models import packed_codes
from tests.support.runs import ROOT, read_rows
from tools.benchmarks.measure import QWEN3_30B_A3B

pytestmark = pytest.mark.slow


@pytest.fixture
def gsm8k(tmp_path):
    if "GSM8K_DIR" not in os.environ:
        pytest.skip("GSM8K_DIR is not set")
    return f"data.train={Path(os.environ['GSM8K_DIR']) / 'train.jsonl'}", f"run.dir={tmp_path}"


def test_granite_takes_a_step_with_readable_answers_and_no_mismatch(gsm8k):
    small = ("rollout.prompts_per_step=1", "rollout.group_size=4", "rollout.max_new_tokens=48")
    frozen = "learner.freeze=[embedding.*, decoder.layers.?.*, decoder.layers.1?.*, *.2[012].*]"
    # No answer is finished in so few tokens, so the maths reward would leave no gradient.
    reward = f"reward.function={ROOT}/tests/support/rewards.py:checksum"
    config = load_config(ROOT / "examples/granite-gsm8k.yaml", [*gsm8k, *small, frozen, reward])
    with open_run(config, GRPO) as run:
        report = GRPO(run).step(1)
    print(report.metrics, report.samples)
    assert report.metrics["mismatch/max_abs"] == 0
    assert report.metrics["mismatch/tokens"] > 100
    assert report.metrics["train/grad_norm"] > 0
    # GSM8K's own file gives the gold answer, after the `####` that ends each solution.
    problems = read_rows(Path(os.environ["GSM8K_DIR"]) / "train.jsonl")
    for sample in report.samples:
        (solution,) = [row["answer"] for row in problems if row["question"] in sample["prompt"]]
        assert solution.endswith(f"\n#### {sample['gold']}")
        asked, answered = (set(re.findall("[a-z]{3,}", sample[k])) for k in ("prompt", "response"))
        assert len(asked & answered) >= 4


@pytest.mark.gpu
def test_ten_steps_at_qwen3_30bs_layer_shape_move_the_weights_with_no_mismatch(gsm8k):
    workload = ("model.layers=4", "rollout.max_new_tokens=512", "optim.lr=1e-4")
    reward = f"reward.function={ROOT}/tests/support/rewards.py:checksum"
    with open_run(load_config(None, [*QWEN3_30B_A3B, *workload, *gsm8k, reward]), GRPO) as run:
        grpo, codes = GRPO(run), packed_codes(run.learner.policy)
        for step in range(1, 11):
            metrics = grpo.step(step).metrics
            print({key: round(value, 4) for key, value in metrics.items() if step in (1, 10)})
            assert (metrics["mismatch/max_abs"], metrics["rollout/tokens"]) == (0, 64 * 512)
            assert metrics["mismatch/tokens"] == 64 * 512
            assert metrics["reward/std"] > 0
            assert 0 < metrics["train/grad_norm"] < float("inf")
            assert run.sampler.counts.graph_replays > 500
        assert not torch.equal(packed_codes(run.learner.policy), codes)
