"""Where weight gradients go.

A weight may carry an FP32 tensor `main_grad`. The operators then add to it directly, which saves
a pass over the gradient and a rounding to BF16, and hand autograd nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def accumulate(weight: Tensor, add_to: Callable[[Tensor], object]) -> Tensor | None:
    """Let `add_to` add the gradient of `weight` to an FP32 buffer; return autograd's share."""
    if not weight.requires_grad:
        return None
    if hasattr(weight, "main_grad"):
        add_to(weight.main_grad)
        return None
    buffer = torch.zeros_like(weight, dtype=torch.float32)
    add_to(buffer)
    return buffer.to(weight.dtype)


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
