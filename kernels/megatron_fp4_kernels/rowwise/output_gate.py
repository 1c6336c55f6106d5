"""The output gate on attention's or a delta-net's heads, computed in FP32 and rounded once."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.gradients import accumulate_rows
from ..runtime.kernel_path import multiprocessors, uses_reference
from ..runtime.launch import quick_launch
from ..runtime.sizes import cdiv
from .rms_norm import rms_norm_reference

# The tile is fixed, so that a head's reduction order does not depend on how many heads a rank has.
_HEADS_PER_TILE = 16


def gate_heads(x: Tensor, gate: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """Return `x * sigmoid(gate)`, or with a `weight`, `rms_norm(x, weight) * silu(gate)`.

    x, gate: [..., D] BF16, where D is a power of 2.
    weight: [D] BF16 or FP32.

    Reduction order: a head's squares are summed in a tree that D fixes.
    """
    if not uses_reference(x):
        return _GateHeads.apply(x.contiguous(), gate.contiguous(), weight, eps)
    if weight is None:
        return (x.double() * gate.double().sigmoid()).to(x.dtype)
    return (rms_norm_reference(x.double(), weight, eps) * F.silu(gate.double())).to(x.dtype)


class _GateHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        out, heads = torch.empty_like(x), x.shape[:-1].numel()
        _gate_heads_forward[(cdiv(heads, _HEADS_PER_TILE),)](
            x, gate, weight, out, heads, eps, x.shape[-1], _HEADS_PER_TILE, enable_fp_fusion=False
        )
        ctx.weight, ctx.eps = weight, eps
        ctx.save_for_backward(x, gate)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        (x, gate), weight = ctx.saved_tensors, ctx.weight
        programs = 4 * multiprocessors(x.device)
        x_grad, gate_grad = torch.empty_like(x), torch.empty_like(x)
        partials = x.new_empty(programs, x.shape[-1], dtype=torch.float32)
        _gate_heads_backward[(programs,)](
            x, gate, weight, grad.contiguous(), x_grad, gate_grad, partials, x.shape[:-1].numel(),
            ctx.eps, x.shape[-1], _HEADS_PER_TILE,
        )  # fmt: skip
        weight_grad = None if weight is None else accumulate_rows(weight, partials)
        return x_grad, gate_grad, weight_grad, None


@quick_launch
@triton.jit(do_not_specialize=["heads"], do_not_specialize_on_alignment=["weight"])
def _gate_heads_forward(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, out: tl.tensor, heads: tl.int32,
    EPS: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    head = (tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    d = tl.arange(0, D)[None, :]
    valid, offset = head < heads, head * D + d
    values = tl.load(x + offset, valid, 0.0).to(tl.float32)
    logits = tl.load(gate + offset, valid, 0.0).to(tl.float32)
    if weight is not None:
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / D + EPS)
        values *= tl.load(weight + d).to(tl.float32) * logits
    tl.store(out + offset, values * tl.sigmoid(logits), valid)


@quick_launch
@triton.jit(do_not_specialize=["heads"])
def _gate_heads_backward(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, grad: tl.tensor, x_grad: tl.tensor,
    gate_grad: tl.tensor, partials: tl.tensor, heads: tl.int32,
    EPS: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Each program sums the gain's gradient over its tiles, ascending, into its `partials`."""
    d = tl.arange(0, D)[None, :]
    gain_grad = tl.zeros((TILE, D), tl.float32)
    if weight is not None:
        # Load the gain as a whole tile. Otherwise Triton repeats half of the loop's work in the
        # layout of a single row.
        gain = tl.load(tl.broadcast_to(weight + d, TILE, D)).to(tl.float32)
    for first in tl.range(tl.program_id(0) * TILE, heads, tl.num_programs(0) * TILE, num_stages=3):
        head = (first + tl.arange(0, TILE)).to(tl.int64)[:, None]
        valid, offset = head < heads, head * D + d
        values = tl.load(x + offset, valid, 0.0).to(tl.float32)
        logits = tl.load(gate + offset, valid, 0.0).to(tl.float32)
        sigmoid = tl.sigmoid(logits)
        dy = tl.load(grad + offset, valid, 0.0).to(tl.float32) * sigmoid
        if weight is None:
            tl.store(gate_grad + offset, dy * values * (1 - sigmoid), valid)
        else:
            rstd = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / D + EPS)
            values *= rstd
            tl.store(gate_grad + offset, dy * values * gain * (1 + logits * (1 - sigmoid)), valid)
            gain_grad += dy * logits * values
            dy *= logits * gain
            projection = tl.sum(dy * values, 1, keep_dims=True) / D
            dy = (dy - values * projection) * rstd
        tl.store(x_grad + offset, dy, valid)
    tl.store(partials + tl.program_id(0) * D + d, tl.sum(gain_grad, 0, keep_dims=True))
