"""Mixtral: plain attention, and a softmax over the chosen experts."""

from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.attention import Attention
from megatron_fp4.families.family import Family
from megatron_fp4.families.hf_config import HFConfig, require
from megatron_fp4.families.layers import moe_layers
from megatron_fp4.families.mlp import HFExpertNames, MixtureOfExperts

_NAMES = HFExpertNames("block_sparse_moe", projections=("w1", "w3", "w2"), fused_module="mlp")


def read(hf: HFConfig) -> Architecture:
    require(hf, router_jitter_noise=0.0)
    attention = Attention.from_hf(hf)
    # A sliding window at least as long as the context masks nothing, so it is accepted.
    if (hf.get("sliding_window") or 0) < attention.rope.max_positions:
        require(hf, sliding_window=None)
    moe = MixtureOfExperts(
        hf["num_local_experts"],
        hf["num_experts_per_tok"],
        hf["intermediate_size"],
        renormalize=True,
        hf=_NAMES,
    )
    return Architecture.from_hf(hf, moe_layers(hf, attention, moe))


MIXTRAL = Family(
    "Mixtral",
    "mixtral",
    "MixtralForCausalLM",
    read,
    defaults={"rms_norm_eps": 1e-5, "rope_theta": 1e6},
    experts_key="num_local_experts",
    sglang_drops_prefix=True,
)
