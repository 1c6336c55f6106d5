"""Compile every kernel for every GPU. `make test-newest-triton` does so on the newest Triton."""

import json

import pytest

from megatron_fp4_kernels.runtime.triton_compat import races_on
from tests.support.runs import run_module

KIB = 1024
# Shared memory that one block may use, and the matrix instruction of the W4A4 GEMM.
TARGETS = {
    90: (227 * KIB, "wgmma"),
    100: (227 * KIB, "kind::mxf4nvf4.block_scale"),
    103: (227 * KIB, "kind::mxf4nvf4.block_scale"),
    120: (99 * KIB, "kind::mxf4nvf4.block_scale"),
}


@pytest.mark.parametrize("architecture", TARGETS)
def test_every_kernel_compiles_once_and_fits_and_the_gemm_uses_tensor_cores(architecture):
    limit, instruction = TARGETS[architecture]
    settings = {"CUDA_VISIBLE_DEVICES": "", "TRITON_DISABLE_LINE_INFO": "1"}
    output = run_module("tests.support.compile_only", architecture, limit, **settings)
    kernels = [json.loads(line) for line in output.stdout.splitlines()]
    assert [kernel for kernel in kernels if kernel["shared"] > limit] == []

    assert [kernel["name"] for kernel in kernels if kernel["recompiled"]] == []
    # A kernel that is launched with PDL must wait before it touches memory.
    assert [kernel["name"] for kernel in kernels if kernel["races"]] == []
    # A thread that holds more than two neighbours along K sums them in another order.
    assert {width for kernel in kernels for width in kernel["k_widths"]} == {"2"}
    # Barriers are missing in exactly those versions of Triton that are refused on this GPU.
    unguarded = [kernel["name"] for kernel in kernels if kernel["unguarded_mmas"]]
    assert bool(unguarded) == races_on(divmod(architecture, 10)), unguarded

    def instructions(name):
        found = [" ".join(kernel["instructions"]) for kernel in kernels if name in kernel["name"]]
        assert found
        return found

    attention = (f"attention.hopper.{name}" for name in ("forward", "gradients", "decode"))
    on_hopper = ("_tiled_gemm", "_hopper_gemm", "_dense_gemm", "_fp8_weight_gradient", *attention)
    for name in on_hopper if architecture == 90 else ("_native_gemm",):
        assert all(instruction in used for used in instructions(name))
    if architecture == 90:
        assert all("mma.sync" in used for used in instructions("_few_rows_gemm"))
    else:
        assert all("e2m1x2" in used for used in instructions("_quantize_rows"))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TARGETS)
def test_the_delta_net_and_attention_at_head_dim_256_compile_and_fit_in_shared_memory(architecture):
    limit, _ = TARGETS[architecture]
    settings = {"CUDA_VISIBLE_DEVICES": "", "TRITON_DISABLE_LINE_INFO": "1"}
    output = run_module("tests.support.compile_delta_net", architecture, limit, **settings)
    kernels = [json.loads(line) for line in output.stdout.splitlines()]
    assert [k for k in kernels if k["shared"] > limit or k["recompiled"] or k["races"]] == []
    assert {width for kernel in kernels for width in kernel["k_widths"]} == {"2"}
    # Training and rollouts share one variant of each of these. The other variant is the backward's.
    names = [kernel["name"].rpartition(".")[2] for kernel in kernels]
    assert [names.count(name) for name in ("_solve", "_scan", "_convolution")] == [2, 2, 2]
