import numpy as np

from megatron_fp4.sampler import Sampler
from tests.support.runs import TINY
from tools.benchmarks import dapo, measure


def test_the_dynamic_sampling_benchmark_needs_the_groups_up_to_the_last_informative_one(
    monkeypatch,
):
    monkeypatch.setattr(measure, "QWEN3_30B_A3B", TINY)
    monkeypatch.setattr(measure, "release_memory", lambda: None)
    monkeypatch.setattr(dapo, "_PROMPT_TOKENS", 4)
    policy, config = measure.sampling_model()
    lengths = np.random.default_rng(0).integers(1, 4, (9, 2))
    row = dapo.compare_dynamic_sampling(Sampler(policy, config.rollout, ()), lengths, 3, seed=1)
    assert (row["groups needed"], row["tokens needed"]) == (4, lengths[:4].sum())
    assert row["mismatch"] == 0
