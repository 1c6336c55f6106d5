"""The fused forward, and uneven pipeline stages. Two ranks run this file as a module."""

import sys

import pytest
import torch

from megatron_fp4.model import layer
from megatron_fp4.model.hooks import observed
from megatron_fp4.weights.source import find_model
from tests.support import layouts
from tests.support.models import trainer_for
from tests.support.runs import random_requests, run_ranks, tiny_config

FIVE_LAYERS = (*layouts.MODEL, "model.layers=5")


def test_the_sampler_fuses_operators_unless_one_is_observed_and_its_bits_stay(monkeypatch):
    config = tiny_config("model.layers=3", "rollout.max_new_tokens=1")
    (learner, sampler), requests = trainer_for(config), random_requests([5])
    fused, separate, add_and_norm = [], [], layer.add_and_norm
    monkeypatch.setattr(layer, "add_and_norm", lambda *a: fused.append(1) or add_and_norm(*a))
    with observed(learner.policy.operators[1], "moe_norm", lambda *_: separate.append(1)):
        expected = sampler.generate(requests)
    assert (len(fused), len(separate)) == (0, 1)
    assert sampler.generate(requests) == expected
    assert len(fused) == 5  # Every norm of three layers but the first.


@pytest.mark.parametrize(
    ("layers", "lengths"),
    [(4, [2, 2]), (5, [2, 3]), (5, [1, 2, 1, 1]), (94, [23, 24, 24, 23]), (7, [1, 2, 2, 2])],
)
def test_stages_cover_all_layers_and_spare_layers_go_to_inner_stages_first(layers, lengths):
    architecture = find_model(tiny_config(f"model.layers={layers}").model).architecture
    stages = [architecture.stage_layers(stage, len(lengths)) for stage in range(len(lengths))]
    assert [len(stage) for stage in stages] == lengths
    assert [index for stage in stages for index in stage] == list(range(layers))


def test_five_layers_over_two_stages_match_one_rank_bit_for_bit(tmp_path, monkeypatch):
    monkeypatch.setattr(layouts, "MODEL", FIVE_LAYERS)
    torch.save(layouts.results(*trainer_for(layouts.config_for())), tmp_path / "one_rank.pt")
    run_ranks(2, "tests.model.test_policy", tmp_path / "one_rank.pt")


if __name__ == "__main__":
    layouts.MODEL = FIVE_LAYERS
    layouts.check(torch.load(sys.argv[1], weights_only=False), tp=1, ep=1, pp=2)
