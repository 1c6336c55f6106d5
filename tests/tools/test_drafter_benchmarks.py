"""The drafter's GPU benchmarks, at a toy size."""

import numpy as np
import pytest

from megatron_fp4.learner.drafter import DrafterTrainer
from tests.support.runs import TINY, tiny_config
from tools.benchmarks import dapo, drafter_cost, drafter_learning, measure
from tools.benchmarks.updates import Updates

pytestmark = pytest.mark.slow


def test_the_stand_in_replaces_the_drafters_guesses(monkeypatch):
    monkeypatch.setattr(measure, "QWEN3_30B_A3B", TINY)
    monkeypatch.setattr(measure, "release_memory", lambda: None)
    monkeypatch.setattr(dapo, "_PROMPT_TOKENS", 4)
    monkeypatch.setattr(dapo, "LONGEST", 128)
    policy, config = measure.sampling_model("rollout.max_new_tokens=100", "rollout.kv_cache_gb=0.1")
    rows = drafter_cost.compare_rollouts(policy, config.rollout, np.array([[100, 90]]), seed=1)
    plain, free, both, untrained = rows
    assert plain["mismatch"] == 0
    assert both["tokens a step"] == pytest.approx(free["tokens a step"], rel=0.1)
    assert both["tokens a step"] > 1.4 and untrained["tokens a step"] < 1.05


def test_the_drafters_update_counts_in_its_proportion_to_48_layers(monkeypatch):
    """The clock counts the optimizer steps of both models."""
    steps = []

    def count_steps(work):
        steps.clear()
        work()
        return len(steps)

    monkeypatch.setattr(measure, "seconds", count_steps)
    monkeypatch.setattr(measure, "peak_gib", lambda: 0.0)
    monkeypatch.setattr(DrafterTrainer, "_step", lambda *_: steps.append("drafter"))
    updates = Updates(tiny_config())
    monkeypatch.setattr(updates.learner, "step", lambda _: steps.append("policy"))
    row = drafter_cost.compare_updates(updates, updates.examples([9, 7, 8]))
    assert row["time against no drafter"] == pytest.approx(1 + 2 / 48)


def test_the_text_model_is_pretrained_and_then_drafted(tmp_path):
    sizes = drafter_learning.Workload(16, 300, 40, 2, 4, 2, tokens=128)
    shape = ("model.layers=2", "model.hidden_size=64", "model.expert_width=32", "model.head_dim=16")
    rows = list(drafter_learning.pretrain_and_draft(tmp_path, sizes, shape))
    assert [row["tokens before"] for row in rows] == ["0", "64", "128"]
    assert all(row["mismatch"] == 0 and row["tokens a step"] > 1 for row in rows)
