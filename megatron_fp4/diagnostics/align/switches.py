"""Switches, each of which makes one of the sampler's operators differ from the learner's.

No switch synchronises with the host, so CUDA graphs capture them like the real operators.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_fp4.config.model import PrecisionConfig
from megatron_fp4.config.recipes import Recipe
from megatron_fp4.errors import UserError
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.model.forward_context import ForwardContext
from megatron_fp4.model.hooks import before_forward, wrapped
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel.tensor import own_tokens
from megatron_fp4_kernels.formats.nvfp4 import (
    Quantized,
    global_scale_for,
    pack_nibbles,
    scale_blocks,
)
from megatron_fp4_kernels.formats.quantize import quantize
from megatron_fp4_kernels.gemm.grouped import Rows, Weights
from megatron_fp4_kernels.moe.grouping import Grouping

# The operator role that each switch replaces.
SWITCHED_ROLES = {
    "scale-domain": "expert_input",
    "rounding": "expert_input",
    "accumulation": "down",
    "composition": "activation",
}


@dataclass(frozen=True)
class Switch:
    """The switch `name`, applied to the layers from `from_layer` on."""

    name: str
    from_layer: int = 0

    def layers(self, precision: PrecisionConfig, model: Architecture) -> list[int]:
        """Return the layers that the switch changes, or refuse it if it would show nothing."""
        count = model.layers
        if not precision.aligned:
            raise UserError(
                f"Under {precision.recipe} sampler and learner differ already, which would hide "
                "the switch. Use an aligned recipe, such as precision.recipe=nvfp4."
            )
        if not 0 <= self.from_layer < count:
            raise UserError(f"--from-layer is {self.from_layer}. Choose from 0 to {count - 1}.")
        layers = [i for i in range(self.from_layer, count) if model.stack[i].mlp.sizes.experts]
        if not layers:
            raise UserError(f"No layer from {self.from_layer} on has experts. Lower --from-layer.")
        if SWITCHED_ROLES[self.name] == "expert_input":
            layers = [i for i in layers if model.recipe(i, precision).fp4_activations]
        if not layers:
            raise UserError(
                f"The {self.name} switch changes how activations are quantised, and no layer from "
                f"{self.from_layer} on quantises them. Use precision.recipe=nvfp4, and a layer "
                "that is not kept in BF16."
            )
        return layers


@contextmanager
def switched(policy: Policy, switch: Switch | None) -> Iterator[None]:
    """Apply `switch` to the policy's operators within the block.

    A sampler keeps its CUDA graphs, so one that ran inside the block must not be used outside it.
    """
    if switch is None:
        yield
        return
    precision, model = policy.precision, policy.architecture
    batch_scale = _BatchScale(policy)
    with ExitStack() as stack:
        stack.enter_context(before_forward(policy, batch_scale.note_padding))
        for layer in policy.operators.keys() & switch.layers(precision, model):
            replacements: dict[str, Callable[..., Any]] = {
                "scale-domain": batch_scale,
                "rounding": _round_toward_zero,
                "accumulation": _add_halves_in_bf16,
                "composition": partial(_unfused_swiglu, model.recipe(layer, precision)),
            }
            role, replacement = SWITCHED_ROLES[switch.name], replacements[switch.name]
            stack.enter_context(wrapped(policy.operators[layer], role, replacement))
        yield


class _BatchScale:
    """Quantises with one global scale for all of a rank's tokens, in place of one per token."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def note_padding(self, _tokens: Tensor, context: ForwardContext) -> None:
        assert context.padding is not None, "Only the sampler is switched."
        self.is_real = own_tokens(~context.padding, self.policy.pg_collection.tp)

    def __call__(self, _quantize: Callable[..., Rows], x: Tensor) -> Quantized:
        amax = torch.where(self.is_real[:, None], x.abs(), 0).amax()
        return quantize(x, global_scale_for(amax).repeat(len(x)))


def _round_toward_zero(_quantize: Callable[..., Rows], x: Tensor) -> Quantized:
    """Quantise `x` [tokens, hidden] BF16 to NVFP4 by truncation, in place of round-to-nearest."""
    global_scale = global_scale_for(x.abs().amax(-1))
    scales, scaled = scale_blocks(x, global_scale)
    size = scaled.abs()
    # A magnitude's E2M1 code is the number of positive grid points at or below it.
    reached = torch.stack([size >= point for point in (0.5, 1, 1.5, 2, 3, 4, 6)]).sum(0)
    return Quantized(pack_nibbles(reached.byte() | (scaled < 0).byte() << 3), scales, global_scale)


def _add_halves_in_bf16(
    gemm: Callable[..., Tensor], x: Rows, weights: Weights, grouping: Grouping
) -> Tensor:
    """Compute the GEMM as split-K over two halves, with each partial sum rounded to BF16."""
    values = x.codes if isinstance(x, Quantized) else x
    in_first_half = torch.arange(values.shape[1], device=values.device) < values.shape[1] // 2

    def partial_sum(keep: Tensor) -> Tensor:
        half = values * keep
        rows = Quantized(half, x.scales, x.global_scale) if isinstance(x, Quantized) else half
        return gemm(rows, weights, grouping)

    return partial_sum(in_first_half) + partial_sum(~in_first_half)


def _unfused_swiglu(
    recipe: Recipe, _fused: Callable[..., Rows], gate_up: Tensor, _: Grouping
) -> Rows:
    """Compute SiLU and the product as two BF16 operators, which adds one rounding."""
    gate, up = gate_up.chunk(2, -1)
    hidden = F.silu(gate) * up
    return quantize(hidden) if recipe.fp4_activations else hidden
