"""Look up the family of a Hugging Face config, and build the config of a random model."""

from megatron_fp4.config.model import ModelConfig
from megatron_fp4.errors import UserError
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.family import Family
from megatron_fp4.families.glm4_moe import GLM4_MOE
from megatron_fp4.families.granite_moe import GRANITE_MOE
from megatron_fp4.families.hf_config import HFConfig, check_counts, text_model
from megatron_fp4.families.llama import LLAMA
from megatron_fp4.families.mixtral import MIXTRAL
from megatron_fp4.families.olmoe import OLMOE
from megatron_fp4.families.qwen2 import QWEN2
from megatron_fp4.families.qwen2_moe import QWEN2_MOE
from megatron_fp4.families.qwen3 import QWEN3
from megatron_fp4.families.qwen3_5_moe import QWEN3_5_MOE, QWEN3_5_MOE_TEXT
from megatron_fp4.families.qwen3_moe import QWEN3_MOE

FAMILIES = {
    family.model_type: family
    for family in (
        QWEN3_MOE,
        QWEN3_5_MOE,
        QWEN3_5_MOE_TEXT,
        GLM4_MOE,
        QWEN2_MOE,
        MIXTRAL,
        OLMOE,
        GRANITE_MOE,
        QWEN3,
        QWEN2,
        LLAMA,
    )
}
_COUNTS = (
    "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim",
    "num_experts_per_tok", "vocab_size", "max_position_embeddings", "n_group", "topk_group",
)  # fmt: skip


def family_of(hf: HFConfig) -> Family:
    if family := FAMILIES.get(str(hf.get("model_type"))):
        return family
    name = ", ".join(hf.get("architectures") or []) or hf.get("model_type")
    supported = ", ".join(dict.fromkeys(family.name for family in FAMILIES.values()))
    raise UserError(f"The architecture {name} is not supported. Use one of: {supported}.")


def architecture_of(hf: HFConfig) -> Architecture:
    """Return the model that `hf`, a parsed `config.json`, describes."""
    family = family_of(hf)
    given = {key: value for key, value in text_model(hf).items() if value is not None}
    check_counts(given, *_COUNTS, family.width_key, family.experts_key)
    try:
        return family.read(family.defaults | given)
    except KeyError as error:
        raise UserError(f"The model's config.json has no {error}. Add it.") from error
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise UserError(
            f"The model's config.json has a value that {family.name} cannot have ({error}). "
            "Compare it with the published one, and check model.hf_overrides."
        ) from error


def without_vision(hf: HFConfig) -> HFConfig:
    """Return the config.json of the text model alone."""
    if "vision_config" not in hf:
        return hf
    family = FAMILIES[f"{hf['model_type']}_text"]
    return text_model(hf) | {"architectures": [family.hf_class], "model_type": family.model_type}


def random_model_config(model: ModelConfig, vocab_size: int) -> HFConfig:
    """Return the `config.json` of the random model that the `model` section describes."""
    family = FAMILIES.get(model.family or QWEN3_MOE.model_type)
    if family is None:
        raise UserError(f"model.family={model.family} is not one of: {', '.join(FAMILIES)}.")
    if family is QWEN3_5_MOE:  # A random model has no vision tower.
        family = QWEN3_5_MOE_TEXT
    routing = {"num_experts_per_tok": model.top_k, "norm_topk_prob": True}
    return {
        "architectures": [family.hf_class],
        "model_type": family.model_type,
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden_size,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_dim,
        **({family.experts_key: model.experts, **routing} if family.experts_key else {}),
        family.width_key: model.expert_width,
        "vocab_size": vocab_size,
        "tie_word_embeddings": model.tie_embeddings,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-6,
        "dtype": "bfloat16",
    }
