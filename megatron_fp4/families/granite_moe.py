"""GraniteMoE: constant multipliers on the embedding, attention scores, residuals and logits."""

from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.attention import Attention, biases
from megatron_fp4.families.family import Family
from megatron_fp4.families.hf_config import HFConfig
from megatron_fp4.families.layers import moe_layers
from megatron_fp4.families.mlp import HFExpertNames, MixtureOfExperts

_NAMES = HFExpertNames(
    module="block_sparse_moe",
    routers=("router.layer", "router"),
    stacks=("input_linear.weight", "output_linear.weight"),
)


def read(hf: HFConfig) -> Architecture:
    moe = MixtureOfExperts(
        hf.get("num_local_experts") or hf["num_experts"],
        hf["num_experts_per_tok"],
        hf["intermediate_size"],
        renormalize=True,
        hf=_NAMES,
    )
    attention = Attention.from_hf(hf, scale=hf.get("attention_multiplier", 1.0), **biases(hf))
    return Architecture.from_hf(
        hf,
        moe_layers(hf, attention, moe),
        embedding_multiplier=hf.get("embedding_multiplier", 1.0),
        residual_multiplier=hf.get("residual_multiplier", 1.0),
        logit_multiplier=1 / hf.get("logits_scaling", 1.0),
    )


GRANITE_MOE = Family(
    "GraniteMoE", "granitemoe", "GraniteMoeForCausalLM", read, experts_key="num_local_experts"
)
