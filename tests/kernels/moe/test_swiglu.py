import pytest
import torch

from megatron_fp4_kernels.formats.nvfp4 import quantize_reference, unpack_reference
from megatron_fp4_kernels.formats.quantize import dequantize, unpack
from megatron_fp4_kernels.moe.grouping import group_by_expert
from megatron_fp4_kernels.moe.swiglu import swiglu, swiglu_backward, swiglu_quantized
from tests.support.numbers import BF16_ROUNDING, DEVICE, randn, relative_error, wide


def formula(gate_up):
    gate, up = gate_up.chunk(2, -1)
    return gate / (1 + (-gate).exp()) * up


@pytest.mark.parametrize(("width", "in_pieces"), [(48, False), (768, False), (720, True)])
def test_the_fused_quantiser_sees_the_rounded_swiglu(monkeypatch, fp4_path, width, in_pieces):
    if in_pieces:
        monkeypatch.setattr("megatron_fp4_kernels.moe.swiglu._FEW_ROWS", 0)
    gate_up = randn(7, 2 * width, scale=3)
    hidden, rows = swiglu(gate_up), swiglu_quantized(gate_up)
    assert relative_error(hidden, formula(gate_up.double())) < BF16_ROUNDING / 2
    expected = quantize_reference(hidden.cpu())
    assert torch.equal(rows.codes.cpu(), expected.codes)
    assert torch.equal(unpack(rows).cpu(), unpack_reference(expected))


@pytest.mark.parametrize("quantized", [False, True])
def test_the_backward_agrees_with_float64_and_ignores_spare_rows(path, quantized):
    ids = torch.tensor([[1, 0], [-1, 1], [0, -1]], dtype=torch.int32, device=DEVICE)
    grouping, weights = group_by_expert(ids, 2), torch.rand(3, 2, device=DEVICE)
    gate_up, grad = randn(6, 96), randn(6, 48)
    gate_up[4:], grad[4:] = torch.nan, torch.nan
    rows = swiglu_quantized(gate_up).packed() if quantized else None
    leaves = wide(gate_up[:4]), wide(weights)
    hidden = formula(leaves[0])
    if quantized:
        hidden = hidden + (dequantize(rows)[:4] - hidden).detach()
    expected = hidden * leaves[1].flatten()[grouping.slots[:4], None]
    wanted = torch.autograd.grad(expected, leaves, grad[:4].double())

    found = swiglu_backward(grad, gate_up, rows, weights, grouping, fp8=quantized)
    assert relative_error(found.weighted_hidden[:4], expected) < BF16_ROUNDING
    assert relative_error(found.gate_up[:4], wanted[0]) < BF16_ROUNDING
    assert relative_error(found.weights, wanted[1]) < BF16_ROUNDING
    if quantized:
        values, scales = found.gate_up_fp8
        assert relative_error(values[:4].float() * scales[:4, None], wanted[0]) < 2**-5
