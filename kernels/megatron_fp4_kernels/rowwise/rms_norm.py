"""RMSNorm, computed in FP32 and rounded once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.gradients import accumulate_rows, float64_weight
from ..runtime.kernel_path import multiprocessors, uses_reference
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs
from ..runtime.reductions import pairwise_sum
from ..runtime.sizes import next_power_of_2
from ..runtime.tiles import row_warps


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, zero_centered: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the normalised `x`, and `x` itself for use as the residual.

    x: [..., H] BF16.
    weight: [H] BF16, the gain. If it is `zero_centered`, the gain is `1 + weight`.

    Using the returned residual lets the backward add both gradients of `x` in one pass. Reduction
    order: a row's squares are summed pairwise.
    """
    if uses_reference(x):
        return rms_norm_reference(x.double(), weight, eps, zero_centered).to(x.dtype), x
    return _RMSNorm.apply(x.contiguous(), weight, eps, zero_centered)


def rms_norm_reference(
    x: Tensor, weight: Tensor, eps: float, zero_centered: bool = False
) -> Tensor:
    gain = float64_weight(weight) + 1 if zero_centered else float64_weight(weight)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * gain


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, eps: float, zero_centered: bool
    ) -> tuple[Tensor, Tensor]:
        width, out = len(weight), torch.empty_like(x)
        _rms_norm_forward[(x.numel() // width,)](
            x,
            weight,
            out,
            eps,
            width,
            next_power_of_2(width),
            zero_centered,
            num_warps=row_warps(width),
            enable_fp_fusion=False,
            launch_pdl=True,
        )
        ctx.weight, ctx.eps, ctx.zero_centered = weight, eps, zero_centered
        ctx.save_for_backward(x)
        ctx.set_materialize_grads(False)
        return out, x

    @staticmethod
    def backward(
        ctx: Any, grad: Tensor | None, residual_grad: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None, None, None]:
        if grad is None:
            return residual_grad, None, None, None
        (x,), width = ctx.saved_tensors, len(ctx.weight)
        programs = 4 * multiprocessors(x.device)
        x_grad, partials = torch.empty_like(x), x.new_empty(programs, width, dtype=torch.float32)
        _rms_norm_backward[(programs,)](
            x, ctx.weight, grad.contiguous(),
            None if residual_grad is None else residual_grad.contiguous(),
            x_grad, partials, x.numel() // width, ctx.eps, width, next_power_of_2(width),
            ctx.zero_centered, num_warps=2 * row_warps(width),
        )  # fmt: skip
        return x_grad, accumulate_rows(ctx.weight, partials), None, None


@triton.jit
def as_gain(weight: tl.tensor, ZERO_CENTERED: tl.constexpr) -> tl.tensor:
    gain = weight.to(tl.float32)
    if ZERO_CENTERED:
        gain += 1.0
    return gain


@triton.jit
def normalize(row: tl.tensor, gain: tl.tensor, EPS: tl.constexpr, H: tl.constexpr) -> tl.tensor:
    """Return the RMSNorm of a BF16 `row` in FP32. Its columns from H on must be zero."""
    values = row.to(tl.float32)
    squares = tl.reshape(pairwise_sum(tl.reshape(values * values, (1, row.shape[0]))), row.shape)
    return values * tl.rsqrt(squares / H + EPS) * gain


@quick_launch
@triton.jit
def _rms_norm_forward(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor,
    EPS: tl.constexpr, H: tl.constexpr, PADDED: tl.constexpr, ZERO_CENTERED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    column = tl.arange(0, PADDED)
    offset = tl.program_id(0).to(tl.int64) * H + column
    values = tl.load(x + offset, column < H, 0.0)
    gain = as_gain(tl.load(weight + column, column < H, 0.0), ZERO_CENTERED)
    tl.store(out + offset, normalize(values, gain, EPS, H), column < H)


@quick_launch
@triton.jit(do_not_specialize=["rows"])
def _rms_norm_backward(
    x: tl.tensor, weight: tl.tensor, grad: tl.tensor, residual_grad: tl.tensor,
    x_grad: tl.tensor, partials: tl.tensor, rows: tl.int32,
    EPS: tl.constexpr, H: tl.constexpr, PADDED: tl.constexpr, ZERO_CENTERED: tl.constexpr,
) -> None:  # fmt: skip
    """Each program sums the gain's gradient over its rows, ascending, into its `partials`."""
    column = tl.arange(0, PADDED)
    gain = as_gain(tl.load(weight + column, column < H, 0.0), ZERO_CENTERED)
    gain_grad = tl.zeros((PADDED,), tl.float32)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=3):
        offset = tl.cast(row, tl.int64) * H + column
        values = tl.load(x + offset, column < H, 0.0).to(tl.float32)
        dy = tl.load(grad + offset, column < H, 0.0).to(tl.float32)
        rstd = tl.rsqrt(tl.sum(values * values) / H + EPS)
        normed = values * rstd
        gain_grad += dy * normed
        dy *= gain
        result = (dy - normed * (tl.sum(dy * normed) / H)) * rstd
        if residual_grad is not None:
            result += tl.load(residual_grad + offset, column < H, 0.0).to(tl.float32)
        tl.store(x_grad + offset, result, column < H)
    tl.store(partials + tl.program_id(0) * H + column, gain_grad, column < H)
