"""The residual connection."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.kernel_path import uses_reference
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs
from ..runtime.sizes import cdiv

_TILE = 2048


def add_residual(residual: Tensor, branch: Tensor, multiplier: float) -> Tensor:
    """Return `residual + multiplier * branch`, rounded once. Both are BF16, of one shape."""
    if uses_reference(residual):
        return (residual.double() + branch.double() * multiplier).to(residual.dtype)
    return _AddResidual.apply(residual.contiguous(), branch.contiguous(), multiplier)


class _AddResidual(torch.autograd.Function):
    """`torch.add` gives the same bits, but would break the chain of PDL launches."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, branch: Tensor, multiplier: float) -> Tensor:
        out, ctx.multiplier = torch.empty_like(residual), multiplier
        _add_residual[(cdiv(out.numel(), _TILE),)](
            residual, branch, out, out.numel(), multiplier, _TILE, launch_pdl=True
        )
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, grad if ctx.multiplier == 1 else grad * ctx.multiplier, None


@triton.jit
def add_scaled(residual: tl.tensor, branch: tl.tensor, MULTIPLIER: tl.constexpr) -> tl.tensor:
    return tl.fma(branch.to(tl.float32), MULTIPLIER, residual.to(tl.float32))


@quick_launch
@triton.jit
def _add_residual(
    residual: tl.tensor, branch: tl.tensor, out: tl.tensor, count: tl.int64,
    MULTIPLIER: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    offset = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    x, y = tl.load(residual + offset, offset < count), tl.load(branch + offset, offset < count)
    tl.store(out + offset, add_scaled(x, y, MULTIPLIER), offset < count)
