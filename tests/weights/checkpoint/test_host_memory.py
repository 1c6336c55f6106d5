"""The host memory that a save and `run.rollback` take is what `plan` counts."""

import weakref

import pytest
import torch

from megatron_fp4.learner.learner import Learner
from megatron_fp4.plan.memory import Cluster, plan_memory
from megatron_fp4.run.state import TrainingState
from megatron_fp4.weights.checkpoint.writer import save_tensors
from tests.support.models import policy_for
from tests.support.runs import tiny_config


def learner_and_plan(*settings):
    config = tiny_config("model.vocab_size=512", "model.experts=16", *settings)
    learner = Learner(policy_for(config, trainable=True), config)
    return learner, plan_memory(learner.policy.architecture, config, Cluster()).host


@pytest.mark.parametrize(
    "setting", ["optim.offload=false", "optim.offload=true", "learner.freeze=*.gate_up.*"]
)
def test_a_save_holds_one_tensor_at_a_time_and_none_afterwards(setting, tmp_path, monkeypatch):
    learner, planned = learner_and_plan(setting)
    real_save, copies, held = torch.save, [], []

    def watching_save(value, file):
        if isinstance(value, torch.Tensor):
            assert not value.is_pinned()
            copies.append(weakref.ref(value))
            held.append(sum(c().untyped_storage().nbytes() for c in copies if c() is not None))
        real_save(value, file)

    monkeypatch.setattr(torch, "save", watching_save)
    (tmp_path / "tensors").mkdir()
    save_tensors(tmp_path, learner.policy, learner.optimizer)
    assert max(held) == planned["saving"]
    assert max(held) < (tmp_path / "tensors/__0_0.distcp").stat().st_size / 5
    assert all(copy() is None for copy in copies)


@pytest.mark.parametrize("setting", ["optim.offload=true", "learner.freeze=*.gate_up.*"])
def test_the_plan_counts_the_bytes_of_the_rollback_backup(setting):
    learner, planned = learner_and_plan(setting, "run.rollback=true")
    state = TrainingState(learner)
    state.back_up(0)
    assert sum(copy.nbytes for copy in state._copies) == planned["saving"]
