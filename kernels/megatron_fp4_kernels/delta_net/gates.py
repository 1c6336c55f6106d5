"""The delta rule's gates for each token and value head: write strength beta, and log-decay g."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.gradients import accumulate, float64_weight
from ..runtime.kernel_path import uses_reference
from ..runtime.launch import quick_launch
from ..runtime.sizes import cdiv

_TILE = 512


def delta_gates(logits: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
    """Return (beta, g) as [tokens, value heads, 2] FP32.

    logits: [tokens, value heads, 2] FP32, the pairs (b, a).
    log_rate, bias: [value heads] BF16 or FP32, which transformers calls `A_log` and `dt_bias`.

    `beta = sigmoid(b)`, and `g = -exp(log_rate) * softplus(a + bias)`.
    """
    if uses_reference(logits):
        b, a = logits.double().unbind(-1)
        g = -float64_weight(log_rate).exp() * F.softplus(a + float64_weight(bias))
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
    offset = tl.program_id(0) * TILE + tl.arange(0, TILE)
    valid = offset < count
    a = tl.load(logits + 2 * offset + 1, valid, 0.0) + tl.load(bias + offset % HEADS).to(tl.float32)
    small = tl.exp(-tl.abs(a))
    # The series keeps the digits that 1 + small would lose in slowly decaying heads.
    log1p = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    rate = tl.exp(tl.load(log_rate + offset % HEADS).to(tl.float32))
    tl.store(out + 2 * offset, tl.sigmoid(tl.load(logits + 2 * offset, valid, 0.0)), valid)
    tl.store(out + 2 * offset + 1, -rate * (tl.maximum(a, 0.0) + log1p), valid)
