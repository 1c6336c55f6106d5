"""A projection's bias. The GEMMs have no bias epilogue, so it is added to their rounded output."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.gradients import accumulate, float64_weight
from ..runtime.kernel_path import uses_reference
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs
from ..runtime.sizes import cdiv

_COLUMNS = 1024


def add_bias(x: Tensor, bias: Tensor) -> Tensor:
    """Return `x` [rows, N] BF16 plus `bias` [N] BF16, added in FP32 and rounded once."""
    if uses_reference(x):
        return (x.double() + float64_weight(bias)).to(x.dtype)
    return _AddBias.apply(x.contiguous(), bias)


class _AddBias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        out, ctx.bias = torch.empty_like(x), bias
        grid = (len(x), cdiv(len(bias), _COLUMNS))
        _add_bias[grid](x, bias, out, len(bias), _COLUMNS, launch_pdl=True)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        return grad, accumulate(ctx.bias, lambda acc: acc.add_(grad.sum(0, dtype=torch.float32)))


@quick_launch
@triton.jit
def _add_bias(
    x: tl.tensor, bias: tl.tensor, out: tl.tensor, N: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    await_inputs()
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    offset, in_bounds = tl.program_id(0).to(tl.int64) * N + column, column < N
    total = tl.load(x + offset, in_bounds).to(tl.float32) + tl.load(bias + column, in_bounds).to(
        tl.float32
    )
    tl.store(out + offset, total, in_bounds)
