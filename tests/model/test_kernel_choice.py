import itertools
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch

from megatron_fp4.errors import UserError
from megatron_fp4.model import kernel_choice
from megatron_fp4.weights import load
from megatron_fp4.weights.source import find_model
from megatron_fp4_kernels import selfcheck
from megatron_fp4_kernels.runtime import triton_compat
from megatron_fp4_kernels.runtime.kernel_path import KernelPath, kernel_path, using_path
from megatron_fp4_kernels.selfcheck import attention, dense
from megatron_fp4_kernels.selfcheck.cases import Backward, Finding, Inputs, examine
from megatron_fp4_kernels.selfcheck.delta_net import delta_net_cases
from tests.support.models import trainer_for
from tests.support.numbers import DEVICE, GPU
from tests.support.runs import tiny_config

SHAPE = selfcheck.OperatorShape(
    hidden=32, expert_width=16, kv_heads=1, q_heads_per_kv=2, head_dim=16
)
ROWS = 1024 if GPU else 6


@pytest.fixture(autouse=True)
def _quiet_interpreter():
    with np.errstate(all="ignore"):
        yield


def faults(findings):
    return [f"{finding.name} {finding.fault}" for finding in findings if finding.fault]


def test_the_start_up_check_passes_on_correct_kernels():
    with using_path(KernelPath.BF16_CORES):
        assert faults(selfcheck.check_operators(SHAPE, DEVICE, ROWS)) == []


def test_the_delta_net_start_up_check_passes_on_correct_kernels():
    net = selfcheck.DeltaNetShape(*((16, 2, 128) if GPU else (1, 1, 16)), taps=4)
    with using_path(KernelPath.BF16_CORES):
        assert faults(examine(delta_net_cases(SHAPE, net, Inputs(DEVICE, ROWS)))) == []


def test_attention_passes_its_start_up_check_with_heads_of_256():
    cases = attention.attention_cases(replace(SHAPE, head_dim=256), Inputs(DEVICE, ROWS))
    with using_path(KernelPath.BF16_CORES):
        assert faults(examine(case for case in cases if GPU or case.name == "attention")) == []


@pytest.mark.gpu
def test_the_start_up_check_passes_at_a_real_models_shape():
    shape = selfcheck.OperatorShape(2048, 768, kv_heads=4, q_heads_per_kv=8, head_dim=128)
    assert faults(selfcheck.check_operators(shape, DEVICE)) == []


def test_the_start_up_check_decodes_a_shared_prompt_in_one_job_and_crosses_a_segment(monkeypatch):
    plans, plan_jobs = [], attention.plan_jobs
    monkeypatch.setattr(attention, "plan_jobs", lambda *a: plans.append(plan_jobs(*a)) or plans[-1])
    cases = attention.attention_cases(SHAPE, Inputs(DEVICE, selfcheck.ROWS))
    with using_path(KernelPath.REFERENCE):
        next(case for case in cases if "shared prompt" in case.name).run(5)
    (jobs,) = plans
    tokens_by_segments = {
        (first, last, sum(t >= 0 for t in rest)) for first, last, _, *rest in jobs[1:].tolist()
    }
    assert (0, 0, 15) in tokens_by_segments
    assert {last for _, last, _ in tokens_by_segments} == {0, 1, 2}


def on_kernels(fault):
    return lambda out: out if kernel_path(DEVICE) is KernelPath.REFERENCE else fault(out)


def drifting():
    launches = itertools.count()
    return lambda out: out * (1 + 2**-20 * next(launches))


def in_graphs(out):
    return out + torch.cuda.is_current_stream_capturing()


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (lambda out: out * (1 + 2**-20 * len(out)), "linear gives other bits for 1 rows"),
        (on_kernels(torch.neg), "from its reference"),
        (on_kernels(lambda out: out * torch.nan), "nan from its reference"),
        (lambda out: out.view(7, 7), "linear raised RuntimeError"),
        (drifting(), "linear gives other bits when it is launched again"),
        pytest.param(in_graphs, "linear gives other bits in a CUDA graph", marks=pytest.mark.gpu),
    ],
)
def test_the_start_up_check_names_a_faulty_operator(monkeypatch, fault, finding):
    linear = dense.linear
    monkeypatch.setattr(dense, "linear", lambda *arguments: fault(linear(*arguments)))
    with using_path(KernelPath.BF16_CORES):
        (failure,) = faults(examine([next(dense.dense_cases(SHAPE, Inputs(DEVICE, ROWS)))]))
    assert finding in failure


@pytest.mark.parametrize(
    ("fault", "finding"), [(on_kernels(torch.neg), "its reference"), (drifting(), "launched again")]
)
def test_the_start_up_check_finds_a_fault_in_a_small_gradient_beside_a_large_one(fault, finding):
    large, small = torch.full((4,), 1e6, device=DEVICE), torch.ones(4, device=DEVICE)
    with using_path(KernelPath.BF16_CORES):
        (failure,) = faults(examine([Backward("gradients", lambda: [large, fault(small)])]))
    assert finding in failure


def choose(monkeypatch, broken):
    def findings_on(path, _):
        return [Finding("quantiser", fault="is wrong" if path in broken else None)]

    monkeypatch.setattr(kernel_choice, "findings_on", findings_on)
    with using_path(KernelPath.FP4_CORES):
        kernel_choice.choose_kernels.__wrapped__(find_model(tiny_config().model).architecture)
        return kernel_path(DEVICE)


def test_failing_native_kernels_fall_back_to_bf16_cores_with_a_warning(monkeypatch, capsys):
    assert choose(monkeypatch, []) is KernelPath.FP4_CORES
    assert choose(monkeypatch, [KernelPath.FP4_CORES]) is KernelPath.BF16_CORES
    assert "rank 0: quantiser is wrong" in capsys.readouterr().err


def test_when_both_paths_fail_the_run_stops(monkeypatch):
    with pytest.raises(UserError, match="quantiser is wrong"):
        choose(monkeypatch, list(KernelPath))


def test_out_of_memory_in_the_check_is_not_reported_as_a_faulty_kernel(monkeypatch):
    def run():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 40.00 MiB.")

    monkeypatch.setattr(kernel_choice, "findings_on", lambda *_: examine([Backward("any", run)]))
    monkeypatch.setattr(load, "choose_kernels", kernel_choice.choose_kernels.__wrapped__)
    with using_path(KernelPath.BF16_CORES), pytest.raises(UserError, match="out of memory while"):
        trainer_for(tiny_config())


@pytest.mark.parametrize(
    ("version", "refused"),
    [((3, 6), [100, 103]), ((3, 7), [100, 103]), ((3, 8), []), ((3, 10), [])],
)
def test_a_triton_version_with_races_is_refused_only_on_the_affected_gpus(
    monkeypatch, version, refused
):
    monkeypatch.setattr(triton_compat, "TRITON_VERSION", version)
    monkeypatch.setattr(kernel_choice.world, "device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "card")
    for card in (90, 100, 103, 120):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, sm=card: divmod(sm, 10))
        refusal = pytest.raises(UserError, match=r"Use Triton 3\.8 or later")
        with refusal if card in refused else nullcontext():
            choose(monkeypatch, [])
