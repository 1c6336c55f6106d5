import megatron.core.optimizer
import torch

from megatron_fp4.training.algorithms.sft import SFT, sft
from megatron_fp4.training.trainer import open_run
from tests.support.resuming import assert_same_run
from tests.support.runs import tiny_config


def must_not_run(*_):
    raise AssertionError("a helper of Transformer Engine's or apex's was used")


class FusedAdam(torch.optim.Optimizer):
    """Stands in for Transformer Engine's or apex's Adam, and fails if it is stepped."""

    step = must_not_run

    def __init__(self, params, lr, betas, eps, weight_decay, **_):
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings | {"bias_correction": True})


def config_of(run_dir, steps):
    return tiny_config(f"run.dir={run_dir}", f"run.steps={steps}", "optim.weight_decay=0.1")


def test_a_resume_with_transformer_engine_or_apex_installed_keeps_the_bits(tmp_path, monkeypatch):
    sft(config_of(tmp_path / "unbroken", 4))
    sft(config_of(tmp_path / "resumed", 2))
    monkeypatch.setattr(megatron.core.optimizer, "USING_PYTORCH_OPTIMIZER", False)
    monkeypatch.setattr(megatron.core.optimizer, "Adam", FusedAdam)
    for name in ("multi_tensor_applier", "l2_norm_impl", "multi_tensor_scale_tensor_impl"):
        monkeypatch.setattr(megatron.core.optimizer.clip_grads, name, must_not_run)
    for steps in (3, 4):
        sft(config_of(tmp_path / "resumed", steps))
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken", 4)


def test_after_a_resume_each_parameter_has_its_own_adam_step_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(megatron.core.optimizer, "USING_PYTORCH_OPTIMIZER", True)
    sft(config_of(tmp_path, 2))
    with open_run(config_of(tmp_path, 3), SFT) as run:
        parts = run.learner.optimizer.chained_optimizers
        states = {p: state for part in parts for p, state in part.optimizer.state.items()}
    assert len({state["step"].data_ptr() for state in states.values()}) == len(states) > 1
    assert all(s["step"] == 2 and s["step"].device == p.device for p, s in states.items())
