"""Modules that hold one weight, and tell Megatron how ranks share it."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from torch import Tensor, nn

from megatron_fp4.parallel import world
from megatron_fp4_kernels.rowwise.rms_norm import rms_norm


def empty_parameter(*shape: int, dtype: torch.dtype = torch.bfloat16) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device=world.device()))


def weight_of(module: nn.Module | None) -> Any:
    """The weight of a module that only some families have."""
    return None if module is None else module.weight


class Replicated(nn.Module):
    """A weight that every TP rank holds whole and applies to its own tokens or heads."""

    def __init__(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__()
        self.weight = empty_parameter(*shape, dtype=dtype)
        self.weight.sequence_parallel = True  # type: ignore[attr-defined]  # Sum over TP.


class RowSharded(nn.Module):
    """A matrix or a bias whose rows, the outputs, are divided among the TP ranks."""

    def __init__(self, rows: int, *columns: int, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.weight = empty_parameter(rows // group.size(), *columns)
        set_tensor_model_parallel_attributes(self.weight, is_parallel=True, dim=0, stride=1)


class RMSNorm(Replicated):
    """The final norm. Megatron's refuses sequence parallelism without Transformer Engine."""

    def __init__(self, hidden_size: int, eps: float, zero_centered: bool, **_: Any) -> None:
        super().__init__(hidden_size)
        self.eps = eps
        self.zero_centered = zero_centered

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, self.zero_centered)[0]
