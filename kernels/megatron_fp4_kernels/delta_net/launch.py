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
    """[tokens, value heads, D] BF16, given `gates` from `delta_gates`. `reference.py` defines it.

    With no `cache`, whole sequences must cover every token, and it is differentiable. With one,
    the state at each new chunk edge goes there, and the rows of padding are zero.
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
