import pytest
import torch

from megatron_fp4 import UserError
from megatron_fp4.learner import learner as learner_module
from megatron_fp4.plan.advice import explaining_out_of_memory
from megatron_fp4.weights import load
from tests.support.hf_models import random_rollouts
from tests.support.models import trainer_for
from tests.support.numbers import GPU
from tests.support.runs import tiny_config


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has"),
        torch.distributed.DistBackendError(
            "NCCL error\nLast error:\nCuda failure 2 'out of memory'"
        ),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_a_gpu_out_of_memory_error_names_the_phase_and_the_untried_settings(error):
    config = tiny_config("learner.recompute=true")
    with pytest.raises(UserError) as refusal, explaining_out_of_memory("update", config):
        raise error
    message = str(refusal.value)
    assert message.startswith("The GPU ran out of memory in the update")
    assert "optim.offload=true" in message and "recompute" not in message and "\n" not in message


def test_an_error_that_is_not_about_memory_passes_through():
    with (
        pytest.raises(RuntimeError, match="size"),
        explaining_out_of_memory("update", tiny_config()),
    ):
        torch.ones(2) + torch.ones(3)


@pytest.mark.parametrize(
    ("module", "name", "phase"),
    [(load, "Policy", "while loading"), (learner_module, "run_schedule", "in the update")],
)
def test_an_allocation_that_really_fails_is_explained(module, name, phase, monkeypatch):
    monkeypatch.setattr(
        module, name, lambda *_: torch.empty(1 << 50, device="cuda" if GPU else "cpu")
    )
    with pytest.raises(UserError, match=f"{'GPU' if GPU else 'host'} ran out of memory {phase}"):
        learner, _ = trainer_for(tiny_config())
        learner.backward(random_rollouts(), 1.0, None)
