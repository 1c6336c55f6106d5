import torch

from megatron_fp4_kernels.formats.fp8 import to_fp8
from megatron_fp4_kernels.formats.nvfp4 import Quantized
from megatron_fp4_kernels.gemm.grouped import empty_weights
from tests.support.numbers import DEVICE, randn

# The non-negative finite values of both formats by bit pattern, from their definitions.
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = torch.tensor(
    [m / 8 * 2.0**-6 for m in range(8)]
    + [(1 + m / 8) * 2.0 ** (e - 7) for e in range(1, 16) for m in range(8)]
)[:-1]


def test_a_power_of_two_scales_each_row_into_the_top_of_e4m3s_range_and_a_zero_row_stays_zero(path):
    x = randn(3, 48) * torch.tensor([[1e-12], [1e4], [0]], device=DEVICE).bfloat16()
    values, scales = to_fp8(x)
    small, large, zero = values.float().abs().amax(1).tolist()
    assert 224 <= small <= 448 and 224 <= large <= 448 and zero == 0
    assert scales.frexp().mantissa.tolist() == [0.5] * 3
    torch.testing.assert_close(values.float() * scales[:, None], x.float(), rtol=2**-4, atol=0)


def test_nan_and_inf_survive_fp8_quantisation(path):
    x = randn(3, 32)
    x[0, 5], x[1, 7] = torch.nan, torch.inf
    values, scales = to_fp8(x)
    assert (values.float() * scales[:, None]).isfinite().all(1).tolist() == [False, False, True]


def nearest_e4m3(values):
    """Round non-negative `values` by searching E4M3's table. A tie goes to the even bit pattern."""
    even_first = torch.cat((E4M3[0::2], E4M3[1::2]))
    return even_first[(values[..., None] - even_first).abs().argmin(-1)]


def test_transposed_fp8_weights_are_code_times_scale_over_8_rounded_to_e4m3(fp4_path):
    experts, rows, columns = shape = (2, 80, 144)
    codes = torch.randint(16, shape)
    scale_bits = torch.randint(1, len(E4M3), (experts, rows, columns // 16))
    magnitudes = E2M1[codes % 8] * E4M3[scale_bits].repeat_interleave(16, 2)
    expected = nearest_e4m3(magnitudes / 8) * torch.where(codes < 8, 1, -1)

    packed = (codes[..., 0::2] + 16 * codes[..., 1::2]).flatten(0, 1).to(DEVICE, torch.uint8)
    scales = scale_bits.flatten(0, 1).to(DEVICE, torch.uint8).view(torch.float8_e4m3fn)
    weights = empty_weights(shape, DEVICE, fp4_activations=True)
    weights.store(Quantized(packed, scales, torch.full((experts * rows,), 3.0, device=DEVICE)))
    transposed = weights.transposed_fp8()
    assert (transposed.dtype, transposed.is_contiguous()) == (torch.float8_e4m3fn, True)
    assert torch.equal(transposed.float().cpu(), expected.mT)
