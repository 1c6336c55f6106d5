import pytest
import torch

from megatron_fp4_kernels.gemm.linear import LinearBackward, linear
from megatron_fp4_kernels.gemm.reference import float64_linear
from megatron_fp4_kernels.gemm.streamed import streamed_gemm
from megatron_fp4_kernels.gemm.tiled import tiled_gemm
from megatron_fp4_kernels.runtime.tiles import tuning
from megatron_fp4_kernels.selfcheck import order_sensitive
from tests.support.numbers import (
    BF16_ROUNDING,
    DEVICE,
    GPU,
    assert_gradients_match,
    float64_leaf,
    randn,
    relative_error,
)

SHAPES = [(6, 48), (272, 80)] + [(5120, 2048), (2048, 4096), (128, 2048), (12288, 2048)] * GPU


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("columns", "depth"), SHAPES)
def test_linear_gives_a_row_the_same_bits_at_any_batch_size(path, columns, depth, dtype):
    x, weight = randn(4100 if GPU else 70, depth), randn(columns, depth)
    full_batch = linear(x, weight, dtype)
    tolerance = BF16_ROUNDING / 2 if dtype == torch.bfloat16 else 1e-5
    assert relative_error(full_batch, x.double() @ weight.double().T) < tolerance
    for rows in (1, 12, 17, 64, 128, 300, 768):
        assert torch.equal(linear(x[-rows:], weight, dtype), full_batch[-rows:])


def run_kernel(kernel, x, weight):
    """Call one GEMM directly, whichever `linear` would choose at this shape."""
    out = torch.full((len(x), len(weight)), torch.nan, device=DEVICE)
    if kernel == "tiled":
        tiled_gemm(x, weight[None], out)
    elif kernel == "streamed":
        streamed_gemm(x, weight[None], out, tuning(DEVICE).dense_tile(1, len(weight)))
    else:
        float64_linear(x, weight, out)
    return out


@pytest.mark.parametrize("kernel", ["reference", "streamed", "tiled"])
def test_each_gemm_equals_integer_arithmetic_where_fp32_is_exact(kernel):
    x, weight = torch.randint(-255, 256, (140, 80)), torch.randint(-255, 256, (272, 80))
    out = run_kernel(kernel, x.to(DEVICE, torch.bfloat16), weight.to(DEVICE, torch.bfloat16))
    assert torch.equal(out.cpu(), (x @ weight.T).float())


def test_the_tiled_and_the_streamed_kernel_sum_in_the_same_order():
    x, weight = order_sensitive(randn(20, 336), randn(272, 336))
    streamed = run_kernel("streamed", x, weight)
    assert torch.equal(run_kernel("tiled", x, weight), streamed)
    # Every other output would be 0 in exact arithmetic, so it holds only this order's rounding.
    assert streamed[:, ::2].count_nonzero() > streamed[:, ::2].numel() / 10


def test_linear_gradients_match_float64(path):
    x, weight = randn(20, 64).requires_grad_(), randn(48, 64).requires_grad_()
    leaves = float64_leaf(x), float64_leaf(weight)
    assert_gradients_match(linear(x, weight), (x, weight), leaves[0] @ leaves[1].T, leaves)


def test_the_weight_gradient_adds_to_main_grad_in_fp32(path):
    x, weight, grad = randn(20, 64), randn(48, 64).requires_grad_(), randn(20, 48)
    weight.main_grad = torch.ones_like(weight, dtype=torch.float32)
    linear(x, weight).backward(grad)
    assert weight.grad is None
    assert relative_error(weight.main_grad, 1 + grad.double().T @ x.double()) < 1e-6


@pytest.mark.parametrize(("columns", "depth"), SHAPES[1:3])
def test_the_fp8_backward_rounds_each_gradient_by_a_few_percent(path, columns, depth):
    rows = 7000 if GPU else 150
    x, weight = randn(rows, depth).requires_grad_(), randn(columns, depth).requires_grad_()
    grad = randn(rows, columns) * (randn(rows, 1) - 15).exp()
    out = linear(x, weight, backward=LinearBackward(fp8=True))
    assert torch.equal(out, linear(x, weight))
    x_grad, weight_grad = torch.autograd.grad(out, (x, weight), grad)
    # Three mantissa bits round by 2.6% on average, and both operands are rounded.
    assert 0.03 < relative_error(x_grad, grad.double() @ weight.double()) < 0.045
    assert 0.03 < relative_error(weight_grad, grad.double().T @ x.double()) < 0.045


def test_a_deferred_weight_gradient_is_added_only_when_it_is_run(path):
    x, weight, deferred = randn(9, 48).requires_grad_(), randn(32, 48).requires_grad_(), []
    weight.main_grad, grad = torch.zeros(32, 48, device=DEVICE), randn(9, 32)
    linear(x, weight, backward=LinearBackward(defer=deferred.append)).backward(grad)
    assert x.grad.any() and not weight.main_grad.any()
    with torch.no_grad():
        deferred.pop()()
    assert relative_error(weight.main_grad, grad.double().T @ x.double()) < 1e-5
