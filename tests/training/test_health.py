from types import SimpleNamespace

import pytest
import torch

from megatron_fp4.training.health import Health
from tests.support.models import backward, policy_for, same_bits, trainer_for
from tests.support.runs import random_requests, tiny_config


def test_expert_load_and_fp4_range_metrics_match_a_worked_example(monkeypatch):
    policy = policy_for(tiny_config("model.layers=1"))
    health, operators, device = Health(policy), policy.operators[0], policy.head_weight.device
    # The global scale is 1. The second block's scale, 17, rounds down to 16, so 102 saturates.
    x = torch.zeros(1, 64, dtype=torch.bfloat16, device=device)
    x[0, [0, 1, 2, 16, 17]] = torch.tensor([2688, 100, 120, 102, 3]).to(x)
    logits = torch.tensor([[3.0, 2, 1, 0], [3, 1, 2, 0], [0, 1, 2, 3]], device=device)

    def forward(*_):
        operators.top_k(logits, 2, True)
        operators.expert_input(x)

    # The last token is padding, and counts for no expert.
    monkeypatch.setattr(policy, "hidden_states", forward)
    with health.watching():
        policy.hidden_states(None, SimpleNamespace(copies=torch.tensor([1, 1, 0], device=device)))
    assert health.metrics() == {
        "experts/max_load": 2,
        "experts/load_std": pytest.approx(0.5**0.5),
        "experts/idle_share": 0.25,
        "fp4/expert_input_saturation": 1 / 64,
        "fp4/expert_input_underflow": 2 / 64,
    }


def test_health_hooks_change_no_bits_and_ignore_recomputation():
    found = []
    for recompute in (False, True):
        learner, sampler = trainer_for(tiny_config(f"learner.recompute={recompute}"))
        rollouts, health = sampler.generate(random_requests([9, 20])), Health(learner.policy)
        backward(learner, rollouts)
        plain = [weight.main_grad.clone() for weight in learner.policy.parameters()]
        with health.watching():
            assert same_bits(rollouts, backward(learner, rollouts))
        for weight, expected in zip(learner.policy.parameters(), plain, strict=True):
            # A GPU adds the embedding's gradient in no fixed order.
            torch.testing.assert_close(
                weight.main_grad, expected, rtol=1e-2 * weight.is_cuda, atol=1e-4 * weight.is_cuda
            )
        found.append(health.metrics())
    assert found[0] == found[1]
    assert 0 < found[0]["fp4/activation_saturation"] < 1 / 16 < found[0]["fp4/activation_underflow"]
