"""The delta rule's entry point."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.kernel_path import uses_reference
from .backward import delta_rule_backward
from .reference import delta_rule_reference
from .scan import scan
from .solve import solve
from .state import CHUNK, Placement, StateCache


def delta_rule(
    qkv: Tensor, gates: Tensor, placement: Placement, cache: StateCache | None
) -> Tensor:
    """Apply the gated delta rule of `reference.py`, and return [tokens, value heads, D] BF16.

    qkv: [tokens, key heads, 2 + values_per_key, D] BF16, from `short_convolution`.
    gates: [tokens, value heads, 2] FP32, from `delta_gates`.

    Without a `cache`, whole sequences must cover every token, and the result is differentiable.
    With one, the state at each sequence's last chunk boundary is stored in it, and padding rows are
    zero.
    """
    if uses_reference(qkv):
        return delta_rule_reference(qkv, gates, placement, cache)
    return _DeltaRule.apply(qkv.contiguous(), gates.contiguous(), placement, cache)


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, gates: Tensor, placement: Placement, cache: StateCache | None
    ) -> Tensor:
        ctx.placement = placement
        ctx.save_for_backward(qkv, gates)
        return scan(qkv, placement, cache, solve(qkv, gates, placement, cache, CHUNK))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        qkv, gates = ctx.saved_tensors
        return *delta_rule_backward(grad.contiguous(), qkv, gates, ctx.placement), None, None
