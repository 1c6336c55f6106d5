import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_fp4_kernels.formats.nvfp4 import quantize_reference, unpack_reference
from megatron_fp4_kernels.formats.quantize import dequantize, quantize, unpack
from megatron_fp4_kernels.gemm.grouped import empty_weights
from tests.support.numbers import DEVICE, GPU, randn


@st.composite
def matrices(draw):
    """Draw BF16 rows that are Gaussian, heavy-tailed, sparse or full of ties, at any magnitude."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    shape = (64 if GPU else 3, draw(st.sampled_from([16, 48, 256, 768])))
    x = torch.randn(shape, generator=generator)
    kind = draw(st.sampled_from(["gaussian", "heavy", "sparse", "ties"]))
    if kind == "heavy":
        x *= (
            (torch.randn(shape[0], shape[1] // 16, generator=generator) * 5)
            .exp()
            .repeat_interleave(16, 1)
        )
    elif kind == "sparse":
        x *= torch.rand(shape, generator=generator) < 0.05
    elif kind == "ties":
        x = (x * 8).round().clamp(-24, 24) / 4
        x[:, ::16], x[:, 0] = 6, 6 * 448
    x[:, 1] = 1
    return (x * 2.0 ** draw(st.sampled_from([-130, -100, -20, 0, 0, 7, 80]))).bfloat16()


def assert_same(actual, codes, scales, global_scale):
    assert torch.equal(actual.codes.cpu(), codes)
    assert torch.equal(actual.scales.view(torch.uint8).cpu(), scales.view(torch.uint8))
    assert torch.equal(actual.global_scale.cpu(), global_scale.expand(len(codes)))


def modelopt_quantize(x):
    quantization = pytest.importorskip("modelopt.torch.quantization.qtensor")
    tensor, scales, global_scale = quantization.NVFP4QTensor.quantize(x, 16)
    return tensor._quantized_data, scales, global_scale


@settings(max_examples=200)
@given(matrices())
def test_each_row_quantises_as_modelopt_does(x):
    rows = [modelopt_quantize(row[None]) for row in x]
    codes, scales, global_scale = zip(*rows, strict=True)
    assert_same(
        quantize_reference(x), torch.cat(codes), torch.cat(scales), torch.stack(global_scale)
    )


@settings(max_examples=20)
@given(matrices())
def test_a_weight_matrix_quantises_as_modelopt_does(fp4_path, x):
    weights = empty_weights((1, *x.shape), DEVICE, fp4_activations=True)
    weights.quantize_from(x[None].to(DEVICE))
    assert_same(weights.load(), *modelopt_quantize(x))


@settings(max_examples=300 if GPU else 40)
@given(matrices())
def test_the_quantiser_kernel_equals_the_reference_bit_for_bit(fp4_path, x):
    expected, actual = quantize_reference(x), quantize(x.to(DEVICE))
    assert_same(actual, expected.codes, expected.scales, expected.global_scale)
    assert torch.equal(unpack(actual).cpu(), unpack_reference(expected))
    assert torch.equal(unpack(actual.packed()).cpu(), unpack_reference(expected))


@pytest.mark.parametrize("shape", [(2, 40, 48), (2, 72, 256)])
def test_packed_weights_load_and_unpack_to_the_reference_quantisation(fp4_path, shape):
    x = randn(*shape) * (randn(*shape[:2], 1) * 4).exp()
    weights = empty_weights(shape, DEVICE, fp4_activations=True)
    weights.quantize_from(x)
    global_scale = (x.cpu().float().abs().amax((1, 2)) / 2688).repeat_interleave(shape[1])
    expected = quantize_reference(x.cpu().flatten(0, 1), global_scale)
    assert_same(weights.load(), expected.codes, expected.scales, global_scale)
    assert torch.equal(weights.unpack().cpu(), unpack_reference(expected).view(shape))


@pytest.mark.parametrize(("first", "second"), [(0.0, 0.1), (1.0, 1e-6), (0.0, 0.0)])
def test_all_zero_and_tiny_blocks_get_positive_scales(fp4_path, first, second):
    x = torch.tensor([[first] * 16 + [second] * 16], device=DEVICE).bfloat16()
    rows = quantize(x)
    assert (rows.scales.float() > 0).all()
    assert (rows.global_scale > 0).all()
    torch.testing.assert_close(dequantize(rows), x, rtol=2**-7, atol=2e-6)
    assert (dequantize(rows)[x == 0] == 0).all()


def test_gate_and_up_share_one_global_scale(fp4_path):
    gate_up = torch.cat((torch.full((16, 32), 0.01), torch.full((16, 32), 0.1))).bfloat16()
    weights = empty_weights((1, 32, 32), DEVICE, fp4_activations=True)
    weights.quantize_from(gate_up[None].to(DEVICE))
    assert weights.load().global_scale.unique().tolist() == [float(gate_up.max().float() / 2688)]


def test_a_rows_codes_do_not_depend_on_a_much_larger_row_in_the_batch(fp4_path):
    row = randn(1, 64)
    alone, batched = quantize(row), quantize(torch.cat((row, row * 1000)))
    assert torch.equal(alone.codes[0], batched.codes[0])
    assert torch.equal(dequantize(alone)[0], dequantize(batched)[0])


def test_a_nan_propagates_to_its_rows_global_scale(fp4_path):
    x = randn(2, 32)
    x[0, 5] = torch.nan
    assert quantize(x).global_scale.isnan().tolist() == [True, False]


def test_a_width_of_24_is_refused_with_the_valid_sizes():
    with pytest.raises(ValueError, match="multiple of 16, such as 16 or 32, not 24"):
        quantize(randn(1, 24))
