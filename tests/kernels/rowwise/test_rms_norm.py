import pytest
import torch
import torch.nn.functional as F

from megatron_fp4_kernels.rowwise.rms_norm import rms_norm
from tests.support.numbers import (
    BF16_ROUNDING,
    assert_gradients_match,
    float64_leaf,
    randn,
    relative_error,
)


@pytest.mark.parametrize("width", [48, 2048])
def test_rms_norm_and_its_gradients_agree_with_float64(path, width):
    x, weight = randn(19, 1, width).requires_grad_(), randn(width).requires_grad_()
    leaves = float64_leaf(x), float64_leaf(weight)
    out, residual = rms_norm(x, weight, 1e-2)
    expected = F.rms_norm(leaves[0], (width,), leaves[1], 1e-2)
    assert relative_error(out, expected) < BF16_ROUNDING / 2
    assert torch.equal(rms_norm(x[5:6], weight, 1e-2)[0], out[5:6])
    both, expected_both = torch.cat((out, residual)), torch.cat((expected, leaves[0]))
    assert_gradients_match(both, (x, weight), expected_both, leaves)


def test_a_zero_centred_gain_adds_its_1_without_rounding_to_bf16(path):
    x, weight = randn(19, 48).requires_grad_(), randn(48, scale=0.003).requires_grad_()
    leaves = float64_leaf(x), float64_leaf(weight)
    out = rms_norm(x, weight, 1e-2, zero_centered=True)[0]
    expected = F.rms_norm(leaves[0], (48,), 1 + leaves[1], 1e-2)
    assert (out == expected.bfloat16()).float().mean() > 0.99
    assert_gradients_match(out, (x, weight), expected, leaves)
