import pytest
import torch

from megatron_fp4.learner import master_weights
from tests.support.models import backward, trainer_for
from tests.support.runs import random_requests, tiny_config


@pytest.mark.parametrize(("is_dithered", "least", "most"), [(False, 0, 0), (True, 0.9, 1.1)])
def test_bf16_weights_follow_a_small_update_on_average_only_from_dithered_masters(
    monkeypatch, is_dithered, least, most
):
    def weights():
        return torch.cat(
            [p.detach().flatten().float() for p in learner.policy.decoder.parameters()]
        )

    monkeypatch.setattr(master_weights, "_BLOCK", 1000)
    learner, sampler = trainer_for(tiny_config("optim.eps=1e-20"))
    before, rollouts = weights(), sampler.generate(random_requests([9, 20]))
    if is_dithered:
        master_weights.dither_master_weights(learner, seed=0)
    backward(learner, rollouts)
    learner.step(0.0)
    assert torch.equal(weights(), before)

    # With a constant gradient, Adam moves each weight by the rate. Half a BF16 step is 2.4e-4.
    backward(learner, rollouts)
    signs = torch.cat([p.main_grad.flatten().sign() for p in learner.policy.decoder.parameters()])
    learner.step(1e-4)
    counted = (signs != 0) & (before.abs() > 1 / 16) & (before.abs() < 1)
    moved = ((before - weights()) * signs)[counted].mean() / 1e-4
    assert least <= moved <= most
