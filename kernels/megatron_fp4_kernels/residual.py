"""The residual connection."""

import torch
from torch import Tensor

from .backend import uses_reference


def add_residual(residual: Tensor, branch: Tensor, multiplier: float) -> Tensor:
    """`residual + multiplier * branch` for BF16 tensors, rounded once."""
    if uses_reference(residual):
        return (residual.double() + branch.double() * multiplier).to(residual.dtype)
    return torch.add(residual, branch, alpha=multiplier)
