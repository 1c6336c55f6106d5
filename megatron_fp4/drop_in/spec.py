"""Put our experts into a copy of a stock layer spec."""

from dataclasses import replace
from functools import partial
from typing import Any

from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from megatron_fp4.drop_in.nvfp4_experts import NVFP4Experts
from megatron_fp4.errors import UserError


def replace_experts(spec: Any) -> Any:
    """Return a copy of a layer or block `spec` with NVFP4 experts. Dense layers are unchanged."""
    if isinstance(spec, TransformerBlockSubmodules):
        # A pipeline stage may have no MoE layer, and every stage runs the same script.
        return replace(
            spec, layer_specs=[_replace_in_layer(layer) or layer for layer in spec.layer_specs]
        )
    if (changed := _replace_in_layer(spec)) is None:
        raise UserError(
            "with_nvfp4_experts found no MoE layer in this spec. Give it what "
            "get_gpt_layer_local_spec or get_gpt_layer_with_transformer_engine_spec returns when "
            "num_experts is set, or what get_gpt_decoder_block_spec returns."
        )
    return changed


def _replace_in_layer(layer: Any) -> ModuleSpec | None:
    """Return a copy of one layer's spec with NVFP4 experts, or None if it is not an MoE layer."""
    mlp: Any = getattr(getattr(layer, "submodules", None), "mlp", None)
    is_partial = isinstance(mlp, partial)
    parts = mlp.keywords.get("submodules") if is_partial else getattr(mlp, "submodules", None)
    if not isinstance(parts, MoESubmodules):
        return None
    parts = replace(parts, experts=NVFP4Experts)
    mlp = partial(mlp, submodules=parts) if is_partial else replace(mlp, submodules=parts)
    return replace(layer, submodules=replace(layer.submodules, mlp=mlp))
