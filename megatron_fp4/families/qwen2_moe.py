"""Qwen2-MoE: Qwen2's attention, a gated shared expert, and optional dense layers."""

from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.attention import Attention
from megatron_fp4.families.family import Family
from megatron_fp4.families.hf_config import HFConfig
from megatron_fp4.families.layers import moe_layers
from megatron_fp4.families.mlp import BF16MLP, MixtureOfExperts


def read(hf: HFConfig) -> Architecture:
    moe = MixtureOfExperts(
        hf["num_experts"],
        hf["num_experts_per_tok"],
        hf["moe_intermediate_size"],
        renormalize=hf.get("norm_topk_prob", False),
        shared=BF16MLP(hf["shared_expert_intermediate_size"], "mlp.shared_expert"),
        gated_shared=True,
    )
    attention = Attention.from_hf(hf, qkv_bias=hf["qkv_bias"])
    return Architecture.from_hf(hf, moe_layers(hf, attention, moe, dense_indices(hf)))


def dense_indices(hf: HFConfig) -> set[int]:
    """Return the layers in `mlp_only_layers`, and those that `decoder_sparse_step` skips."""
    step = hf.get("decoder_sparse_step", 1)
    between = {index for index in range(hf["num_hidden_layers"]) if (index + 1) % step}
    return between | set(hf.get("mlp_only_layers") or ())


QWEN2_MOE = Family(
    "Qwen2-MoE",
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    read,
    defaults={"qkv_bias": True, "intermediate_size": 5632, "shared_expert_intermediate_size": 5632},
    experts_key="num_experts",
    width_key="moe_intermediate_size",
)
