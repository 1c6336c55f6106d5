"""A batch-invariant linear layer: a row's output does not depend on the other rows."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats.fp8 import to_fp8
from ..runtime.gradients import accumulate, has_main_grad
from ..runtime.kernel_path import is_hopper, uses_reference
from ..runtime.tiles import hopper_dense_tile, tuning
from .fp8_linear import add_fp8_linear_gradient, fp8_input_gradient, suits_fp8
from .hopper_dense import hopper_dense_gemm
from .reference import add_float64_gradient, float64_linear
from .streamed import streamed_gemm
from .tiled import tiled_gemm


class LinearBackward(NamedTuple):
    """How `linear` computes its gradients.

    fp8: whether both GEMMs round their operands to FP8.
    defer: takes the function that adds to the weight's `main_grad`, and calls it now or later.
    """

    fp8: bool = False
    defer: Callable[[Callable[[], object]], None] | None = None


PLAIN = LinearBackward()


def linear(
    x: Tensor, weight: Tensor, dtype: torch.dtype = torch.bfloat16, backward: LinearBackward = PLAIN
) -> Tensor:
    """Return `x @ weight.T` as [rows, N] in `dtype`, for `x` [rows, K] and `weight` [N, K] BF16.

    Each output is one FP32 sum over K ascending, rounded once. cuBLAS would use split-K for few
    rows, and so change a row's bits with the batch size.
    """
    return _Linear.apply(x, weight, dtype, backward)


def linear_forward(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Compute `linear` without autograd."""
    out = x.new_empty(len(x), len(weight), dtype=dtype)
    if uses_reference(x):
        return float64_linear(x, weight, out)
    x = x.contiguous()
    if is_hopper(x.device) and (tile := hopper_dense_tile(*out.shape)):
        hopper_dense_gemm(x, weight, out, tile)
    elif tile := tuning(x.device).dense_tile(*out.shape):
        streamed_gemm(x, weight[None], out, tile)
    else:
        tiled_gemm(x, weight[None], out)
    return out


def linear_input_gradient(grad: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `grad` [rows, N] times `weight` [N, K], in `dtype`. The backward may use cuBLAS."""
    if uses_reference(grad):
        out = weight.new_empty(len(grad), weight.shape[1], dtype=dtype)
        return float64_linear(grad, weight.T, out)
    return (grad.to(weight.dtype) @ weight).to(dtype)


def add_linear_weight_gradient(acc: Tensor, grad: Tensor, x: Tensor) -> None:
    """Add `grad.T @ x` to `acc` [N, K] FP32, for `grad` [rows, N] and `x` [rows, K]."""
    if acc.is_cuda and not uses_reference(acc):
        torch.addmm(acc, grad.to(x.dtype).T, x, out_dtype=torch.float32, out=acc)
    else:
        add_float64_gradient(acc, grad, x)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, dtype: torch.dtype, options: LinearBackward
    ) -> Tensor:
        ctx.weight, ctx.options = weight, options
        ctx.save_for_backward(x if weight.requires_grad else None)
        return linear_forward(x, weight, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        (x,), weight, options = ctx.saved_tensors, ctx.weight, ctx.options
        if options.fp8 and suits_fp8(weight):
            rounded = to_fp8(grad)
            input_gradient = partial(fp8_input_gradient, rounded, weight)
            add_to = partial(add_fp8_linear_gradient, grad=rounded, x=x)
        else:
            if not uses_reference(grad):
                grad = grad.to(weight.dtype)  # Cast once for both GEMMs.
            input_gradient = partial(linear_input_gradient, grad, weight, weight.dtype)
            add_to = partial(add_linear_weight_gradient, grad=grad, x=x)
        x_grad = input_gradient() if ctx.needs_input_grad[0] else None
        if options.defer and has_main_grad(weight):
            options.defer(partial(accumulate, weight, add_to))
            return x_grad, None, None, None
        return x_grad, accumulate(weight, add_to), None, None
