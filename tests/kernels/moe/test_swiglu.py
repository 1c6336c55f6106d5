import pytest
import torch

from megatron_fp4_kernels.formats.nvfp4 import quantize_reference, unpack_reference
from megatron_fp4_kernels.formats.quantize import dequantize, unpack
from megatron_fp4_kernels.moe.grouping import group_by_expert
from megatron_fp4_kernels.moe.swiglu import swiglu, swiglu_backward, swiglu_quantized
from tests.support.numbers import BF16_ROUNDING, DEVICE, float64_leaf, randn, relative_error


def formula(gate_up):
    gate, up = gate_up.chunk(2, -1)
    return gate / (1 + (-gate).exp()) * up


@pytest.mark.parametrize(("width", "in_pieces"), [(48, False), (768, False), (720, True)])
def test_fused_swiglu_and_quantise_equals_the_two_in_sequence(
    monkeypatch, fp4_path, width, in_pieces
):
    if in_pieces:
        monkeypatch.setattr("megatron_fp4_kernels.moe.swiglu._FEW_ROWS", 0)
    gate_up = randn(7, 2 * width, scale=3)
    hidden, rows = swiglu(gate_up), swiglu_quantized(gate_up)
    assert relative_error(hidden, formula(gate_up.double())) < BF16_ROUNDING / 2
    expected = quantize_reference(hidden.cpu())
    assert torch.equal(rows.codes.cpu(), expected.codes)
    assert torch.equal(unpack(rows).cpu(), unpack_reference(expected))


@pytest.mark.parametrize(("quantized", "fp8"), [(False, False), (True, False), (True, True)])
def test_swiglu_backward_agrees_with_float64_and_ignores_padding_rows(path, quantized, fp8):
    ids = torch.tensor([[1, 0], [-1, 1], [0, -1]], dtype=torch.int32, device=DEVICE)
    grouping, weights = group_by_expert(ids, 2), torch.rand(3, 2, device=DEVICE)
    gate_up, grad = randn(6, 96), randn(6, 48)
    gate_up[4:], grad[4:] = torch.nan, torch.nan
    rows = swiglu_quantized(gate_up).packed() if quantized else None
    leaves = float64_leaf(gate_up[:4]), float64_leaf(weights)
    hidden = formula(leaves[0])
    if quantized:
        hidden = hidden + (dequantize(rows)[:4] - hidden).detach()
    expected = hidden * leaves[1].flatten()[grouping.slots[:4], None]
    expected_grads = torch.autograd.grad(expected, leaves, grad[:4].double())

    actual = swiglu_backward(grad, gate_up, rows, weights, grouping, fp8=fp8)
    rounding = 0.04 if fp8 else BF16_ROUNDING
    assert relative_error(actual.weighted_hidden.bfloat16()[:4], expected) < rounding
    assert relative_error(actual.gate_up.bfloat16()[:4], expected_grads[0]) < rounding
    assert relative_error(actual.weights, expected_grads[1]) < BF16_ROUNDING
