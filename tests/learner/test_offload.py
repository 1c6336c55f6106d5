"""Offloading of optimizer state and frozen experts. Two ranks run this file as a module."""

import sys
from pathlib import Path

import pytest
import torch

from megatron_fp4.compat import host_adam
from megatron_fp4.compat.torch_adam import adam_shards, adam_steps
from megatron_fp4.model.weight_modules import ExpertProjection
from megatron_fp4.training.algorithms.grpo import train
from tests.support.models import backward, policy_for, projections, same_bits, trainer_for
from tests.support.numbers import assert_same_tensors
from tests.support.resuming import assert_same_run, saved_tensors
from tests.support.runs import random_requests, run_ranks, tiny_config

# Clipping and weight decay are active. A GPU adds the embedding's gradient in no fixed order.
SETTINGS = ("optim.clip_grad=0.05", "optim.weight_decay=0.1", "rollout.max_new_tokens=2")
REPEATABLE = ("learner.freeze=embedding.*",) * torch.cuda.is_available()
FROZEN_EXPERTS = "learner.freeze=[*.gate_up.*,*.down.*]"
# Each run is a list of launches: (the step at which it stops, whether it offloads).
RUNS = {
    "resident": [(3, False)],
    "offloaded": [(3, True)],
    "moved": [(1, True), (2, False), (3, True)],
}
SMALL_CHUNK = 1024


def train_all(root, names, *settings):
    for name in names:
        for steps, offload in RUNS[name]:
            leg = (f"run.dir={root / name}", f"run.steps={steps}", f"optim.offload={offload}")
            train(tiny_config(*SETTINGS, *REPEATABLE, *settings, *leg))


def test_offloading_changes_no_bit_and_can_be_switched_at_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(host_adam, "OFFLOAD_CHUNK", SMALL_CHUNK)
    train_all(tmp_path, RUNS)
    for name in ("offloaded", "moved"):
        assert_same_run(tmp_path / name, tmp_path / "resident", 3)


def test_offloading_changes_no_bit_when_two_ranks_shard_the_optimizer(tmp_path):
    run_ranks(2, "tests.learner.test_offload", tmp_path)
    assert_same_run(tmp_path / "moved", tmp_path / "resident", 3)


def test_an_offloaded_step_that_fails_still_advances_the_step_count(monkeypatch):
    learner, sampler = trainer_for(tiny_config("optim.offload=true"))
    backward(learner, sampler.generate(random_requests([3, 9])))
    monkeypatch.setattr(host_adam, "adamw", lambda **_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        learner.step(1e-2)
    assert adam_steps(learner.optimizer) == 1


def test_gradient_buffers_are_allocated_only_between_backward_and_step():
    learner, sampler = trainer_for(tiny_config())

    def held():
        return {p.main_grad.untyped_storage().nbytes() > 0 for p in learner.policy.parameters()}

    for _ in range(2):
        assert held() == {False}
        rollouts = sampler.generate(random_requests([3, 9]))
        assert same_bits(rollouts, backward(learner, rollouts))
        assert held() == {True}
        assert learner.step(1e-2).grad_norm > 0


@pytest.mark.parametrize(
    ("setting", "moved"),
    [("recipe=nvfp4", 4), ("bf16_first_layers=1", 2), ("backward=original", 0), ("recipe=bf16", 0)],
)
def test_frozen_bf16_experts_move_to_the_host_unless_the_gpu_reads_them(
    setting, moved, monkeypatch
):
    calls = []
    monkeypatch.setattr(ExpertProjection, "move_to_host", lambda module: calls.append(module))
    policy_for(tiny_config(FROZEN_EXPERTS, f"precision.{setting}"), trainable=True)
    assert len(calls) == moved


def test_a_checkpoint_holds_the_bf16_values_of_frozen_experts(tmp_path):
    train(tiny_config(FROZEN_EXPERTS, f"run.dir={tmp_path}", "run.steps=1"))
    start = policy_for(tiny_config(), trainable=True).named_weights()
    expected = {name: module.weight.detach().cpu() for name, module in start if module.packed}
    saved = saved_tensors(tmp_path, 1)
    assert_same_tensors({name: saved[name] for name in expected}, expected)


@pytest.mark.gpu
def test_on_a_gpu_the_state_and_frozen_experts_are_on_the_host_and_no_bit_changes(monkeypatch):
    monkeypatch.setattr(host_adam, "OFFLOAD_CHUNK", SMALL_CHUNK)
    frozen = "learner.freeze=[embedding.*,*.layers.0.mlp.gate_up.*,*.layers.0.mlp.down.*]"
    results = []
    for offload in (False, True):
        learner, sampler = trainer_for(tiny_config(*SETTINGS, frozen, f"optim.offload={offload}"))
        for _ in range(3):
            rollouts = sampler.generate(random_requests([3, 20], copies=2))
            assert same_bits(rollouts, backward(learner, rollouts))
            learner.step(1e-2)
        on_card = [module.weight.is_cuda for module in projections(learner.policy)]
        assert on_card == [False, False, True, True]
        state = [t for *_, shard in adam_shards(learner.optimizer) for t in shard.values()]
        assert {tensor.is_cuda for tensor in state} == {not offload}
        tensors = (*state, *learner.policy.parameters())
        results.append({index: tensor.detach().cpu() for index, tensor in enumerate(tensors)})
    assert_same_tensors(*results)


if __name__ == "__main__":
    host_adam.OFFLOAD_CHUNK = SMALL_CHUNK
    # The two ranks divide the experts, and each keeps half of the other weights' state.
    layout = ("parallel.ep=2", "model.tie_embeddings=true")
    train_all(Path(sys.argv[1]), ("resident", "moved"), *layout)
