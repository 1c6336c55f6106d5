"""Qwen3.5-MoE's text model: gated delta-nets, gated attention and zero-centred norms."""

from dataclasses import replace
from functools import partial

from megatron_fp4.errors import UserError
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.attention import Attention, biases
from megatron_fp4.families.delta_net import DeltaNet
from megatron_fp4.families.family import Family
from megatron_fp4.families.hf_config import HFConfig, check_counts, require
from megatron_fp4.families.layers import Layer
from megatron_fp4.families.mlp import BF16MLP, HFExpertNames, MixtureOfExperts

_DELTA_NET = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_ROOTS = ("model", "model.language_model")


def read(hf: HFConfig, *, with_vision: bool) -> Architecture:
    check_counts(hf, *_DELTA_NET, "full_attention_interval")
    require(hf, linear_value_head_dim=hf["linear_key_head_dim"], mlp_only_layers=[])
    if not hf.get("attn_output_gate", True):
        raise UserError("The model has attn_output_gate=False. Only True is supported.")
    stacks = ("experts.gate_up_proj", "experts.down_proj") if with_vision else None
    moe = MixtureOfExperts(
        hf["num_experts"],
        hf["num_experts_per_tok"],
        hf["moe_intermediate_size"],
        renormalize=True,
        shared=BF16MLP(hf["shared_expert_intermediate_size"], "mlp.shared_expert"),
        gated_shared=True,
        hf=HFExpertNames(stacks=stacks),
    )
    attention = Attention.from_hf(
        _for_attention(hf), partial_rope=True, qk_norm="each_head", output_gate=True, **biases(hf)
    )
    delta_net = DeltaNet(*(hf[key] for key in _DELTA_NET))
    return Architecture.from_hf(
        hf,
        [Layer(attention if is_full else delta_net, moe) for is_full in _full_attention_mask(hf)],
        zero_centered_norms=True,
        hf_roots=_ROOTS[::-1] if with_vision else _ROOTS,
        mtp_prefixes=("mtp.",),
        vision_prefixes=("model.visual.",),
    )


def _for_attention(hf: HFConfig) -> HFConfig:
    """Return `hf` without the keys that `Attention.from_hf` would refuse.

    A text token has the same position on every axis of multimodal RoPE, so that is plain RoPE.
    """
    ropes = {key: hf.get(key) or {} for key in ("rope_parameters", "rope_scaling")}
    plain = {key: rope and rope | {"mrope_section": None} for key, rope in ropes.items()}
    return hf | plain | {"layer_types": None}


def _full_attention_mask(hf: HFConfig) -> list[bool]:
    """Return, for each layer, whether it has full attention rather than a delta-net."""
    count, interval = hf["num_hidden_layers"], hf["full_attention_interval"]
    kinds = hf.get("layer_types") or [
        "linear_attention" if (index + 1) % interval else "full_attention" for index in range(count)
    ]
    if len(kinds) != count or set(kinds) - {"linear_attention"} != {"full_attention"}:
        raise UserError(
            f"The model's layer_types are {kinds}. Give each of its {count} layers "
            "linear_attention or full_attention, with at least one full_attention."
        )
    return [kind == "full_attention" for kind in kinds]


QWEN3_5_MOE_TEXT = Family(
    "Qwen3.5-MoE",
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    partial(read, with_vision=False),
    defaults={
        **_DELTA_NET,
        "linear_value_head_dim": 128,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "shared_expert_intermediate_size": 512,
    },
    experts_key="num_experts",
    width_key="moe_intermediate_size",
    mtp_keys=("mtp_num_hidden_layers",),
)
QWEN3_5_MOE = replace(
    QWEN3_5_MOE_TEXT,
    model_type="qwen3_5_moe",
    hf_class="Qwen3_5MoeForConditionalGeneration",
    read=partial(read, with_vision=True),
)
