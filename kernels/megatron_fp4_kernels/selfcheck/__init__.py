"""The start-up self-check, which tests every operator on the GPU in use.

The kernels' batch invariance was measured on Hopper only, and a new GPU, driver or compiler could
break it silently.
"""

from itertools import chain

import torch

from .attention import attention_cases
from .cases import DeltaNetShape, Finding, Inputs, OperatorShape, examine
from .delta_net import delta_net_cases
from .dense import dense_cases
from .experts import expert_cases, order_sensitive

__all__ = [
    "DeltaNetShape",
    "Finding",
    "OperatorShape",
    "check_experts",
    "check_operators",
    "order_sensitive",
]

# Enough for three segments of keys, and for the tallest tiles of every GEMM.
ROWS = 1280


def check_operators(shape: OperatorShape, device: torch.device, rows: int = ROWS) -> list[Finding]:
    """Check every operator at the model's `shape`, on the current kernel path."""
    inputs = Inputs(device, rows)
    cases = chain(
        dense_cases(shape, inputs),
        attention_cases(shape, inputs),
        expert_cases(shape.hidden, shape.expert_width, inputs),
        delta_net_cases(shape, shape.delta_net, inputs) if shape.delta_net else (),
    )
    return examine(cases)


def check_experts(hidden: int, width: int, device: torch.device, rows: int = ROWS) -> list[Finding]:
    """Check the experts' operators alone, for a stock Megatron model that uses only those."""
    return examine(expert_cases(hidden, width, Inputs(device, rows)))
