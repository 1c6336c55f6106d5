"""Where weight gradients go.

A weight may carry an FP32 tensor `main_grad`. The operators then add to it directly, which saves
a pass over the gradient and a rounding to BF16, and hand autograd nothing.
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
    """Whether the operators add to `weight.main_grad`. One in BF16 is left to its owner."""
    return hasattr(weight, "main_grad") and weight.main_grad.dtype == torch.float32


def accumulate(weight: Tensor, add_to: Callable[[Tensor], object]) -> Tensor | None:
    """Let `add_to` add the gradient of `weight` to an FP32 buffer; return autograd's share."""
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
    row, column = tl.arange(0, PADDED)[:, None], tl.program_id(0) * 8 + tl.arange(0, 8)
    inside = column < WIDTH
    terms = tl.load(partials + row * STRIDE + column[None, :], (row < ROWS) & inside[None, :], 0.0)
    tl.store(acc + column, tl.load(acc + column, inside) + tl.sum(terms, 0), inside)


class _Widen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return weight.to(torch.float64, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor | None:
        return accumulate(ctx.weight, lambda buffer: buffer.add_(grad))


def widen(weight: Tensor) -> Tensor:
    """`weight` in float64, for the references, with its gradient going where the kernels' goes."""
    return _Widen.apply(weight)
