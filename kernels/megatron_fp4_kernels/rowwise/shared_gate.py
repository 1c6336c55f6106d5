"""Add a shared expert's output to the routed experts', scaled by a per-token sigmoid gate."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.gradients import accumulate_rows, float64_weight
from ..runtime.kernel_path import multiprocessors, uses_reference
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs
from ..runtime.sizes import next_power_of_2
from ..runtime.tiles import row_warps


def add_gated(routed: Tensor, shared: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Return `routed + sigmoid(x @ weight.T) * shared`, computed in FP32 and rounded once.

    routed, shared, x: [tokens, H] BF16.
    weight: [1, H] BF16.

    Reduction order: one program sums a token's products, in a tree that H fixes.
    """
    if uses_reference(x):
        gate = (x.double() @ float64_weight(weight).T).sigmoid()
        return (routed.double() + gate * shared.double()).to(x.dtype)
    return _AddGated.apply(routed.contiguous(), shared.contiguous(), x.contiguous(), weight)


class _AddGated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, routed: Tensor, shared: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        out, width = torch.empty_like(x), x.shape[1]
        _add_gated_forward[(len(x),)](
            routed, shared, x, weight, out, width, next_power_of_2(width),
            num_warps=row_warps(width), launch_pdl=True,
        )  # fmt: skip
        ctx.weight = weight
        ctx.save_for_backward(shared, x)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        shared, x = ctx.saved_tensors
        programs, width = 4 * multiprocessors(x.device), x.shape[1]
        shared_grad, x_grad = torch.empty_like(x), torch.empty_like(x)
        partials = x.new_empty(programs, width, dtype=torch.float32)
        _add_gated_backward[(programs,)](
            grad.contiguous(), shared, x, ctx.weight, shared_grad, x_grad, partials, len(x), width,
            next_power_of_2(width), num_warps=2 * row_warps(width),
        )  # fmt: skip
        return grad, shared_grad, x_grad, accumulate_rows(ctx.weight, partials)


@triton.jit
def _load_row(row: tl.tensor, H: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, PADDED)
    return tl.load(row + column, column < H, 0.0).to(tl.float32)


@quick_launch
@triton.jit
def _add_gated_forward(
    routed: tl.tensor, shared: tl.tensor, x: tl.tensor, weight: tl.tensor, out: tl.tensor,
    H: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row, column = tl.program_id(0).to(tl.int64) * H, tl.arange(0, PADDED)
    gate = tl.sigmoid(tl.sum(_load_row(x + row, H, PADDED) * _load_row(weight, H, PADDED)))
    total = tl.fma(_load_row(shared + row, H, PADDED), gate, _load_row(routed + row, H, PADDED))
    tl.store(out + row + column, total, column < H)


@quick_launch
@triton.jit(do_not_specialize=["rows"])
def _add_gated_backward(
    grad: tl.tensor, shared: tl.tensor, x: tl.tensor, weight: tl.tensor,
    shared_grad: tl.tensor, x_grad: tl.tensor, partials: tl.tensor, rows: tl.int32,
    H: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """Each program sums the weight's gradient over its rows, ascending, into its `partials`."""
    column, gate_weight = tl.arange(0, PADDED), _load_row(weight, H, PADDED)
    weight_grad = tl.zeros((PADDED,), tl.float32)
    for token in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(token, tl.int64) * H
        values, dy = _load_row(x + row, H, PADDED), _load_row(grad + row, H, PADDED)
        gate = tl.sigmoid(tl.sum(values * gate_weight))
        logit_grad = tl.sum(dy * _load_row(shared + row, H, PADDED)) * gate * (1 - gate)
        tl.store(shared_grad + row + column, dy * gate, column < H)
        tl.store(x_grad + row + column, gate_weight * logit_grad, column < H)
        weight_grad += values * logit_grad
    tl.store(partials + tl.program_id(0) * H + column, weight_grad, column < H)
