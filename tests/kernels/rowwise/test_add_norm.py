import pytest
import torch

from megatron_fp4_kernels.formats.quantize import quantize, unpack
from megatron_fp4_kernels.moe.combine import Uncombined, combine
from megatron_fp4_kernels.rowwise.add_norm import add_and_norm
from megatron_fp4_kernels.rowwise.residual import add_residual
from megatron_fp4_kernels.rowwise.rms_norm import rms_norm
from tests.support.numbers import DEVICE, GPU, randn

TOKENS = 2000 if GPU else 3


@pytest.mark.parametrize("from_experts", [False, True])
@pytest.mark.parametrize("width", [48] + [576, 2048, 5120] * GPU)
def test_the_fused_kernel_gives_the_bits_of_the_separate_operators(path, width, from_experts):
    residual, branch, gain = randn(TOKENS, width), randn(TOKENS, width), randn(width)
    positions = torch.randint(-1, TOKENS, (TOKENS, 3), dtype=torch.int32, device=DEVICE)
    uncombined = Uncombined(branch, positions, randn(TOKENS, 3, dtype=torch.float32))
    total = add_residual(residual, combine(*uncombined) if from_experts else branch, 0.22)
    normed, _ = rms_norm(total, gain, 1e-6, zero_centered=from_experts)

    fused = add_and_norm(
        residual, uncombined if from_experts else branch, 0.22, gain, 1e-6, from_experts, True
    )
    assert torch.equal(fused.residual, total)
    assert torch.equal(fused.normed, normed)
    expected = quantize(normed)
    assert torch.equal(fused.quantized.codes, expected.codes)
    assert torch.equal(fused.quantized.global_scale, expected.global_scale)
    assert torch.equal(unpack(fused.quantized), unpack(expected))
