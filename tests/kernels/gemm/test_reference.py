import torch

from megatron_fp4_kernels.gemm.reference import add_float64_gradient, float64_linear
from tests.support.numbers import randn


def test_blocked_float64_gemms_equal_unblocked_ones():
    x, matrix, grad = randn(9, 2048), randn(300, 2048), randn(9, 300)
    out = float64_linear(x, matrix, x.new_empty(9, 300, dtype=torch.float32))
    assert torch.equal(out, (x.double() @ matrix.double().T).float())

    acc = randn(300, 2048, dtype=torch.float32)
    expected = (acc + grad.double().T @ x.double()).float()
    add_float64_gradient(acc, grad, x)
    assert torch.equal(acc, expected)
