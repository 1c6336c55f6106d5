"""Refuse the Megatron settings that our experts do not support."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig

from megatron_fp4.errors import UserError
from megatron_fp4_kernels.formats.nvfp4 import BLOCK

_REQUIRED: dict[str, Any] = {
    # Each expert must be a whole, allocated BF16 matrix on one rank.
    "expert_tensor_parallel_size": 1,
    "expert_gtp_weight_remat_size": 1,
    "init_model_with_meta_device": False,
    "params_dtype": torch.bfloat16,
    # The experts compute only plain SwiGLU.
    "add_bias_linear": False,
    "gated_linear_unit": True,
    "activation_func": torch.nn.functional.silu,
    "activation_func_clamp_value": None,
    "activation_func_tanh_clamp_scale": None,
    "glu_linear_offset": 0,
    "moe_apply_probs_on_input": False,
    "moe_mlp_glu_interleave_size": None,
    # These options depend on Transformer Engine's experts, or replace the experts.
    "moe_dispatch_fwd_dtype": "bf16",
    "moe_combine_bwd_dtype": "bf16",
    "moe_megakernel_backend": None,
    "moe_ncclep_zero_copy": False,
    "moe_paged_stash": False,
    "moe_training_matches_inference": False,
    "moe_virtual_expert_load_balance": False,
    "overlap_dispatch_backward_with_experts_wgrad": False,
}


def check_config(config: TransformerConfig) -> None:
    """Raise a `UserError` that lists every unsupported setting in `config`, if there is one."""
    problems = [
        f"{name}={_display(getattr(config, name))} must be {_display(required)}"
        for name, required in _REQUIRED.items()
        if getattr(config, name) != required
    ]
    for name in (input_size_key(config), "moe_ffn_hidden_size"):
        if getattr(config, name) % BLOCK:
            problems.append(f"{name}={getattr(config, name)} must be a multiple of {BLOCK}")
    if config.transformer_impl == "inference_optimized":
        problems.append("transformer_impl=inference_optimized must be local or transformer_engine")
    if problems:
        raise UserError(
            f"NVFP4 experts do not support this TransformerConfig: {'; '.join(problems)}."
        )


def input_size_key(config: TransformerConfig) -> str:
    """Return the name of the setting that holds the width of the experts' inputs and outputs."""
    return "moe_latent_size" if config.moe_latent_size else "hidden_size"


def _display(value: Any) -> str:
    return getattr(value, "__name__", str(value))
