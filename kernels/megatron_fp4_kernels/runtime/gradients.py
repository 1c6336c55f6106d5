"""Gradient accumulation fusion: adding weight gradients straight to Megatron's `main_grad`.

If a weight has an FP32 `main_grad`, an operator's backward adds to it and returns None to autograd.
That saves a pass over the gradient and a rounding to BF16.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import quick_launch
from .sizes import cdiv, next_power_of_2


def has_main_grad(weight: Any) -> bool:
    """Return whether `weight` has an FP32 `main_grad`. A BF16 one is filled through autograd."""
    return hasattr(weight, "main_grad") and weight.main_grad.dtype == torch.float32


def accumulate(weight: Tensor, add_to: Callable[[Tensor], object]) -> Tensor | None:
    """Call `add_to` on an FP32 buffer for the gradient of `weight`.

    Returns what the backward should return to autograd, which is None if `main_grad` took it.
    """
    if not weight.requires_grad:
        return None
    if has_main_grad(weight):
        add_to(weight.main_grad)  # type: ignore[attr-defined]
        return None
    buffer = torch.zeros_like(weight, dtype=torch.float32)
    add_to(buffer)
    return buffer.to(weight.dtype)


def accumulate_rows(weight: Tensor, partials: Tensor) -> Tensor | None:
    """`accumulate` the sum of the rows of `partials` [programs, width] FP32, in one launch."""
    rows, width = partials.shape
    launch = _add_rows[(cdiv(width, 8),)]
    shape = (rows, next_power_of_2(rows), width, partials.stride(0))
    return accumulate(weight, lambda acc: launch(acc, partials, *shape))


@quick_launch
@triton.jit
def _add_rows(
    acc: tl.tensor, partials: tl.tensor,
    ROWS: tl.constexpr, PADDED: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Add 8 columns' sums to `acc`. Reduction order: a tree that the number of rows fixes."""
    row, column = tl.arange(0, PADDED)[:, None], tl.program_id(0) * 8 + tl.arange(0, 8)
    inside = column < WIDTH
    values = tl.load(partials + row * STRIDE + column[None, :], (row < ROWS) & inside[None, :], 0.0)
    tl.store(acc + column, tl.load(acc + column, inside) + tl.sum(values, 0), inside)


class _Float64Weight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return weight.to(torch.float64, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor | None:
        return accumulate(ctx.weight, lambda buffer: buffer.add_(grad))


def float64_weight(weight: Tensor) -> Tensor:
    """Cast `weight` to float64 for a reference operator. Its gradient goes through `accumulate`."""
    return _Float64Weight.apply(weight)
