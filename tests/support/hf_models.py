"""Build tiny random transformers models of every family, and save and edit them on disk."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from megatron_fp4.learner.forward import score
from megatron_fp4.rollouts.record import Rollout
from tests.support.models import policy_for
from tests.support.runs import random_requests, tiny_config

_SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "vocab_size": 259,
    "rms_norm_eps": 1e-2,
    "rope_theta": 300.0,
    "initializer_range": 0.1,
}
_QWEN = {**_SHAPE, "num_experts": 4, "moe_intermediate_size": 32, "head_dim": 32}
_DENSE = {key: value for key, value in _SHAPE.items() if key != "num_experts_per_tok"} | {
    "intermediate_size": 80
}
# The context is so short that RoPE scales some frequencies fully, some partly and some not at all.
_SCALED = {"rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", **_SCALED, "beta_fast": 4}
LLAMA3 = {"rope_type": "llama3", **_SCALED, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "rope_theta": 300.0, "factor": 4.0}
_GLM = {
    **_SHAPE,
    "head_dim": 32,
    "n_routed_experts": 4,
    "moe_intermediate_size": 32,
    "intermediate_size": 80,
    "attention_bias": True,
}
QWEN3_5 = {
    **_QWEN,
    "layer_types": ["linear_attention", "full_attention"],
    "num_key_value_heads": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "shared_expert_intermediate_size": 48,
}
FAMILIES = {
    "qwen": ("qwen3_moe", {**_QWEN, "norm_topk_prob": True}),
    "qwen-unnormalised": ("qwen3_moe", {**_QWEN, "norm_topk_prob": False}),
    "qwen-yarn": ("qwen3_moe", {**_QWEN, "rope_parameters": YARN, "max_position_embeddings": 256}),
    "glm-air": ("glm4_moe", {**_GLM, "num_attention_heads": 6, "norm_topk_prob": False}),
    "glm": (
        "glm4_moe",
        {
            **_GLM,
            "num_hidden_layers": 3,
            "n_routed_experts": 12,
            "num_experts_per_tok": 3,
            "n_group": 4,
            "topk_group": 2,
            "n_shared_experts": 2,
            "routed_scaling_factor": 2.5,
            "use_qk_norm": True,
        },
    ),
    "qwen2-moe": (
        "qwen2_moe",
        {
            **_QWEN,
            "head_dim": 16,
            "num_key_value_heads": 4,
            "shared_expert_intermediate_size": 48,
            "intermediate_size": 80,
            "mlp_only_layers": [1],
        },
    ),
    "qwen3.5": ("qwen3_5_moe_text", QWEN3_5),
    "mixtral": ("mixtral", {**_SHAPE, "num_local_experts": 4, "intermediate_size": 32}),
    "olmoe": ("olmoe", {**_SHAPE, "num_experts": 4, "intermediate_size": 32, "pad_token_id": None}),
    "qwen3": ("qwen3", {**_DENSE, "head_dim": 32, "rope_parameters": LINEAR}),
    "qwen2": ("qwen2", {**_DENSE, "num_key_value_heads": 1, "tie_word_embeddings": True}),
    "llama": ("llama", {**_DENSE, "attention_bias": True, "rope_parameters": LLAMA3}),
    "granite": (
        "granitemoe",
        {
            **_SHAPE,
            "num_local_experts": 4,
            "intermediate_size": 48,
            "tie_word_embeddings": True,
            "attention_multiplier": 0.4,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.22,
            "logits_scaling": 1.7,
        },
    ),
}


def random_hf_model(family, **changes):
    """Return a BF16 model whose norms and biases are random too, so a misplaced one shows."""
    model_type, settings = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings | changes))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # Decay rates from several chunks' memory to almost none.
            tensor.copy_(torch.linspace(-6, 0, len(tensor)))
        elif name.endswith("bias"):
            tensor.normal_(std=0.1 if "correction" in name else 0.5)
        elif tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
    return model


def save_hf_model(folder, family, **changes):
    random_hf_model(family, **changes).save_pretrained(folder)
    return folder


def save_multimodal_model(folder, **changes):
    """Save the tiny text model with a vision tower, in the form that Qwen publishes."""
    text = random_hf_model("qwen3.5", **changes)
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    tower |= {"out_hidden_size": 64, "patch_size": 2, "num_position_embeddings": 4}
    settings = text.config.to_dict() | {"mtp_num_hidden_layers": 1, "eos_token_id": 7}
    settings["rope_parameters"] |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    config = transformers.Qwen3_5MoeConfig(text_config=settings, vision_config=tower)
    whole = transformers.Qwen3_5MoeForConditionalGeneration(config).bfloat16()
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(folder, save_original_format=False)
    edit_tensors(folder, {"mtp.fc.weight": torch.zeros(64, 128)})
    return whole


def read_json(path):
    return json.loads(path.read_text())


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(read_json(path) | changes))


def read_tensors(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def edit_tensors(folder, changes):
    """Replace or add tensors in an unsharded model. None removes one."""
    tensors = read_tensors(folder) | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def store_in_fp32(folder):
    """Store any `A_log` and gated norm in FP32, as Qwen3.5 does, with values that BF16 lacks."""
    tensors = read_tensors(folder).items()
    chosen = {n: t for n, t in tensors if n.endswith(("A_log", "linear_attn.norm.weight"))}
    edit_tensors(folder, {name: t.float() * 1.001 + 1e-3 for name, t in chosen.items()})
    return folder


def random_rollouts(count=4, length=24):
    requests = random_requests([length] * count)
    return [Rollout(request.prompt_ids[:1], request.prompt_ids[1:], []) for request in requests]


def load(folder, *overrides, trainable=False):
    """Return the policy of `folder`, and its config."""
    config = tiny_config(f"model.path={folder}", *overrides)
    return policy_for(config, trainable), config


def logprobs_of(folder, *overrides):
    policy, _ = load(folder, *overrides)
    return [row.tolist() for row in score(policy, random_rollouts(), 1.0, 8192).logprobs]
