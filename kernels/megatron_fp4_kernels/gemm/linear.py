"""A dense GEMM whose rows do not depend on each other or on how many there are."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.gradients import accumulate
from ..runtime.kernel_path import uses_reference
from ..runtime.tiles import tuning
from .reference import add_float64_gradient, float64_linear
from .streamed import streamed_gemm
from .tiled import tiled_gemm


def linear(x: Tensor, weight: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """`x` [rows, K] BF16 times `weight` [N, K] BF16, transposed: [rows, N] in `dtype`.

    Each output is one FP32 sum over K ascending, rounded once. cuBLAS would split K for few rows.
    """
    return _Linear.apply(x, weight, dtype)


def linear_forward(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    out = x.new_empty(len(x), len(weight), dtype=dtype)
    if uses_reference(x):
        return float64_linear(x, weight, out)
    tile = tuning(x.device).dense_tile(*out.shape)
    if tile is None:
        tiled_gemm(x.contiguous(), weight[None], out)
    else:
        streamed_gemm(x.contiguous(), weight[None], out, tile)
    return out


def linear_input_gradient(grad: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    if uses_reference(grad):
        out = weight.new_empty(len(grad), weight.shape[1], dtype=dtype)
        return float64_linear(grad, weight.T, out)
    return (grad.to(weight.dtype) @ weight).to(dtype)


def add_linear_weight_gradient(acc: Tensor, grad: Tensor, x: Tensor) -> None:
    if acc.is_cuda and not uses_reference(acc):
        torch.addmm(acc, grad.to(x.dtype).T, x, out_dtype=torch.float32, out=acc)
    else:
        add_float64_gradient(acc, grad, x)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(x if weight.requires_grad else None)
        return linear_forward(x, weight, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x,), weight = ctx.saved_tensors, ctx.weight
        if not uses_reference(grad):
            grad = grad.to(weight.dtype)  # Once, for both products.
        return (
            linear_input_gradient(grad, weight, weight.dtype) if ctx.needs_input_grad[0] else None,
            accumulate(weight, lambda acc: add_linear_weight_gradient(acc, grad, x)),
            None,
        )
