"""A LoRA adapter. No forward reads it, since it is merged into its weight after each step.

The forward therefore has the same kernels and the same speed as without LoRA. The backward passes
straight through the rounding of the merged weight, to the two factors.
"""

from typing import Any

from torch import Tensor, nn
from torch.autograd import Function

from megatron_fp4.model.host_copy import HostCopy
from megatron_fp4_kernels.gemm.low_rank import (
    expert_factor_gradients,
    linear_factor_gradients,
    merge_factors,
)
from megatron_fp4_kernels.moe.grouping import Grouping
from megatron_fp4_kernels.runtime.gradients import accumulate

Gradients = tuple[Tensor | None, ...]


class Adapter(nn.Module):
    """Makes a weight `base + scale * b @ a`. families/lora.py gives the factors' shapes.

    a, b: the modules that hold this rank's shards of the factors.
    base: this rank's shard of the frozen weight, in BF16. Loading sets it.
    is_spread: whether `base` was drawn from the cells of NVFP4 codes, and so is not what the
        starting model computes with.
    """

    base: HostCopy

    def __init__(self, a: nn.Module, b: nn.Module, scale: float) -> None:
        super().__init__()
        self.a: Any = a
        self.b: Any = b
        self.scale = scale
        self.is_spread = False

    @property
    def factors(self) -> tuple[Tensor, Tensor]:
        return self.a.weight, self.b.weight

    def merge_into(self, weight: Tensor) -> None:
        """Overwrite `weight` with the merged values. Starting from the base, no error builds up."""
        self.base.copy_to(weight)
        merge_factors(weight.detach(), self.a.weight.detach(), self.b.weight.detach(), self.scale)

    def attach(self, x: Tensor, output: Tensor) -> Tensor:
        """Return the `output` of the merged projection of `x`, with a backward to the factors."""
        return _ToFactors.apply(output, x, self, *self.factors)

    def linear_gradients(self, x: Tensor, grad: Tensor) -> Gradients:
        return self._accumulate(*linear_factor_gradients(x, grad, *self.factors))

    def expert_gradients(self, tokens: Tensor, rows: Tensor, grouping: Grouping) -> Gradients:
        """`tokens` is [tokens, H] and `rows` is [rows, M]: a GEMM's input and output gradient."""
        a, b = self.factors
        if a.ndim == 2:
            return self._accumulate(*expert_factor_gradients(tokens, rows, a, b, grouping))
        b_grad, a_grad = expert_factor_gradients(tokens, rows, b.T, a.mT, grouping)
        return self._accumulate(a_grad.mT, b_grad.T)

    def _accumulate(self, a_grad: Tensor, b_grad: Tensor) -> Gradients:
        return (
            accumulate(self.a.weight, lambda acc: acc.add_(a_grad * self.scale)),
            accumulate(self.b.weight, lambda acc: acc.add_(b_grad * self.scale)),
        )


class _ToFactors(Function):
    """The identity on a projection's output. The factors are inputs only to get their gradients."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, adapter: Adapter, *_factors: Tensor) -> Tensor:
        ctx.adapter = adapter
        ctx.save_for_backward(x)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return grad, None, None, *ctx.adapter.linear_gradients(*ctx.saved_tensors, grad)
