"""GLM-4.5 and Air: a sigmoid router, a shared expert, dense first layers and partial RoPE."""

from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.attention import Attention
from megatron_fp4.families.family import Family
from megatron_fp4.families.hf_config import HFConfig, require
from megatron_fp4.families.layers import moe_layers
from megatron_fp4.families.mlp import BF16MLP, MixtureOfExperts, SigmoidScores

_MTP_KEYS = ("num_nextn_predict_layers", "num_mtp_layers")


def read(hf: HFConfig) -> Architecture:
    require(hf, scoring_func="sigmoid", topk_method="noaux_tc")
    width = hf["moe_intermediate_size"]
    shared_width = width * hf["n_shared_experts"]
    moe = MixtureOfExperts(
        hf["n_routed_experts"],
        hf["num_experts_per_tok"],
        width,
        renormalize=hf["norm_topk_prob"],
        sigmoid=SigmoidScores(hf["n_group"], hf["topk_group"], hf["routed_scaling_factor"]),
        shared=BF16MLP(shared_width, "mlp.shared_experts"),
    )
    attention = Attention.from_hf(
        hf,
        partial_rope=True,
        qk_norm="each_head" if hf.get("use_qk_norm") else None,
        qkv_bias=bool(hf.get("attention_bias")),
    )
    stack = moe_layers(hf, attention, moe, range(hf["first_k_dense_replace"]))
    # Checkpoints store the MTP layers as extra decoder layers, numbered after the last real one.
    mtp_layers = next((hf[key] for key in _MTP_KEYS if key in hf), 1)
    prefixes = tuple(f"model.layers.{len(stack) + index}." for index in range(mtp_layers))
    return Architecture.from_hf(hf, stack, mtp_prefixes=prefixes)


GLM4_MOE = Family(
    "GLM-4.5",
    "glm4_moe",
    "Glm4MoeForCausalLM",
    read,
    defaults={
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "intermediate_size": 10944,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
    },
    experts_key="n_routed_experts",
    width_key="moe_intermediate_size",
    mtp_keys=_MTP_KEYS,
)
