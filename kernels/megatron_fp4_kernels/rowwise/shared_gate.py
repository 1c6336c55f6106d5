"""Add a shared expert's output to the routed experts', through a gate that the token sets."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.gradients import accumulate_rows, widen
from ..runtime.kernel_path import multiprocessors, uses_reference
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs
from ..runtime.sizes import next_power_of_2
from ..runtime.tiles import row_warps


def add_gated(routed: Tensor, shared: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """`routed + sigmoid(x @ weight.T) * shared`, FP32 inside and rounded once.

    `weight` is [1, H] BF16 and the others are [tokens, H] BF16. One program sums a token's
    products, in a tree that H alone fixes.
    """
    if uses_reference(x):
        gate = (x.double() @ widen(weight).T).sigmoid()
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
    column, direction = tl.arange(0, PADDED), _load_row(weight, H, PADDED)
    weight_grad = tl.zeros((PADDED,), tl.float32)
    for token in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(token, tl.int64) * H
        values, incoming = _load_row(x + row, H, PADDED), _load_row(grad + row, H, PADDED)
        gate = tl.sigmoid(tl.sum(values * direction))
        logit_grad = tl.sum(incoming * _load_row(shared + row, H, PADDED)) * gate * (1 - gate)
        tl.store(shared_grad + row + column, incoming * gate, column < H)
        tl.store(x_grad + row + column, direction * logit_grad, column < H)
        weight_grad += values * logit_grad
    tl.store(partials + tl.program_id(0) * H + column, weight_grad, column < H)
