import torch

from megatron_fp4_kernels.rowwise.bias import add_bias
from megatron_fp4_kernels.rowwise.shared_gate import add_gated
from tests.support.numbers import (
    BF16_ROUNDING,
    assert_gradients_match,
    float64_leaf,
    randn,
    relative_error,
)


def test_a_bias_is_added_with_one_rounding(path):
    inputs = [randn(5, 1040).requires_grad_(), randn(1040).requires_grad_()]
    leaves = [float64_leaf(tensor) for tensor in inputs]
    out, expected = add_bias(*inputs), leaves[0] + leaves[1]
    assert torch.equal(out, expected.bfloat16())
    assert_gradients_match(out, inputs, expected, leaves)


def test_the_shared_gate_and_its_gradients_agree_with_float64(path):
    inputs = [*(randn(19, 80) for _ in range(3)), randn(1, 80, scale=0.1)]
    leaves = routed, shared, x, weight = [
        float64_leaf(tensor.requires_grad_()) for tensor in inputs
    ]
    out, expected = add_gated(*inputs), routed + (x * weight).sum(1, True).sigmoid() * shared
    assert relative_error(out, expected) < BF16_ROUNDING / 2
    assert torch.equal(add_gated(*(rows[3:4] for rows in inputs[:3]), inputs[3]), out[3:4])
    assert_gradients_match(out, inputs, expected, leaves)
