"""Each token's writing strength and decay, for each value head."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.gradients import accumulate, widen
from ..runtime.kernel_path import uses_reference
from ..runtime.launch import quick_launch
from ..runtime.sizes import cdiv

_TILE = 512


def delta_gates(logits: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
    """From (b, a) in `logits` [tokens, value heads, 2] FP32, (beta, g) in the same form.

    `beta = sigmoid(b)`, and the decay's logarithm is `g = -exp(log_rate) * softplus(a + bias)`.
    `log_rate` and `bias` are [value heads] BF16.
    """
    if uses_reference(logits):
        b, a = logits.double().unbind(-1)
        g = -widen(log_rate).exp() * F.softplus(a + widen(bias))
        return torch.stack((b.sigmoid(), g), -1).float()
    return _Gates.apply(logits.contiguous(), log_rate, bias)


class _Gates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
        out, count = torch.empty_like(logits), logits.numel() // 2
        _gates[(cdiv(count, _TILE),)](
            logits, log_rate, bias, out, count, len(bias), _TILE, enable_fp_fusion=False
        )
        ctx.weights = log_rate, bias
        ctx.save_for_backward(logits, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        (logits, out), (log_rate, bias) = ctx.saved_tensors, ctx.weights
        (beta, g), (beta_grad, g_grad) = out.unbind(-1), grad.unbind(-1)
        a_grad = -g_grad * log_rate.float().exp() * (logits[..., 1] + bias).sigmoid()
        return (
            torch.stack((beta_grad * beta * (1 - beta), a_grad), -1),
            accumulate(log_rate, lambda acc: acc.add_((g_grad * g).sum(0))),
            accumulate(bias, lambda acc: acc.add_(a_grad.sum(0))),
        )


@quick_launch
@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["log_rate", "bias"])
def _gates(
    logits: tl.tensor, log_rate: tl.tensor, bias: tl.tensor, out: tl.tensor, count: tl.int32,
    HEADS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    real = at < count
    a = tl.load(logits + 2 * at + 1, real, 0.0) + tl.load(bias + at % HEADS).to(tl.float32)
    small = tl.exp(-tl.abs(a))
    # The series keeps the digits that 1 + small would lose, in heads that forget slowly.
    log1p = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    rate = tl.exp(tl.load(log_rate + at % HEADS).to(tl.float32))
    tl.store(out + 2 * at, tl.sigmoid(tl.load(logits + 2 * at, real, 0.0)), real)
    tl.store(out + 2 * at + 1, -rate * (tl.maximum(a, 0.0) + log1p), real)
