"""Files that earlier releases wrote on a CPU. They must never be regenerated.

format-1 is from commit 46eec66: a run at step 2, responses of that model, and the run's metrics
after that release had resumed it to step 4.

format-1-qwen3.5 holds the same from commit 7ce955b, for a Qwen3.5 run with a KL penalty. The model
that it started from, in `source/`, has `A_log` and the gated norm in FP32. That release rounded
them to BF16, both in the policy and in the penalty's reference.

format-2 holds the same from the first release with LoRA. Its base, in `source/`, is an NVFP4 model,
so the run also pins how a base is spread inside its cells.
"""

import shutil
from pathlib import Path

import pytest

from megatron_fp4 import load_config
from megatron_fp4.training.algorithms.grpo import train
from tests.support.grading import reward_file
from tests.support.numbers import GPU
from tests.support.resuming import repeatable_metrics
from tests.support.runs import ROOT, read_rows, run_cli

pytestmark = [
    pytest.mark.skipif(GPU, reason="a GPU rounds differently, and so samples other tokens"),
    pytest.mark.parametrize(
        "stored", sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name
    ),
]
K3_LOSS = """
from megatron_fp4.learner.policy_losses import grpo

def score(logprobs, old_logprobs, advantages, reference_logprobs, config):
    losses, statistics = grpo(logprobs, old_logprobs, advantages, config)
    gap = reference_logprobs - logprobs
    k3 = gap.expm1() - gap
    return losses + 0.1 * k3, statistics | {"k3": k3}
"""


def moved_base(stored):
    """Return the override that says where a LoRA run's base now is."""
    is_lora = any(stored.glob("run/checkpoints/*/lora.json"))
    return [f"lora.base={base}" for base in stored.glob("source/*") if is_lora]


def test_a_released_run_resumes_to_the_metrics_that_its_own_release_gave(
    stored, tmp_path, monkeypatch
):
    monkeypatch.chdir(stored)  # A run's model.path is relative to this folder.
    run = shutil.copytree(stored / "run", tmp_path / "run")
    reward = f"reward.function={ROOT}/tests/support/rewards.py:checksum"
    expected = read_rows(stored / "metrics_after_resuming.jsonl")
    penalty = ()
    if "train/kl" in expected[-1]:
        # That release's penalty was the k3 estimate, from a quantised reference. Give the run this
        # loss again, with a built-in penalty that is too small to change a bit.
        loss = reward_file(tmp_path, K3_LOSS)
        penalty = ("reference.recipe=nvfp4", "algorithm.kl_coef=1e-30", f"algorithm.loss={loss}")
        for row in expected[2:]:
            row["loss/k3"] = row.pop("train/kl")
    settings = [f"run.dir={run}", "run.steps=4", reward, *penalty, *moved_base(stored)]
    train(load_config(run / "config.yaml", settings))
    assert read_rows(run / "metrics.jsonl")[-1].keys() >= expected[-1].keys()
    for ours, theirs in zip(repeatable_metrics(run), expected, strict=True):
        names = ours.keys() & theirs.keys()
        assert {n: ours[n] for n in names} == pytest.approx({n: theirs[n] for n in names})


def test_released_rollouts_keep_their_log_probs_under_the_released_checkpoint(stored, tmp_path):
    sampled, scored = stored / "rollouts.jsonl", tmp_path / "scored.jsonl"
    model = [f"model.path={stored / 'run'}", *moved_base(stored)]
    run_cli("score", *model, "--input", sampled, "--output", scored)
    assert read_rows(scored) == read_rows(sampled)
