"""Check that each key of a `config.json` means to us what it means to transformers."""

import pytest
import torch
from transformers import AutoConfig, LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megatron_fp4 import UserError
from megatron_fp4.config.model import ModelConfig, PrecisionConfig
from megatron_fp4.families.hf_config import config_warnings
from megatron_fp4.families.mlp import BF16MLP, DenseMLP, MixtureOfExperts
from megatron_fp4.families.registry import FAMILIES, architecture_of, random_model_config
from megatron_fp4.weights.source import find_model
from megatron_fp4_kernels.rowwise.rope import rope_table

QWEN3_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LLAMA_3_1 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def config_of(family, **changes):
    return random_model_config(ModelConfig(family=family, layers=4), 256) | changes


@pytest.mark.parametrize("family", FAMILIES)
def test_a_key_that_is_left_out_has_the_default_of_transformers(family):
    optional = ("rope_theta", "rms_norm_eps", "norm_topk_prob", "tie_word_embeddings", "head_dim")
    minimal = {key: value for key, value in config_of(family).items() if key not in optional}
    complete = AutoConfig.for_model(**minimal).to_dict()
    assert architecture_of(minimal) == architecture_of(complete)


@pytest.mark.parametrize(
    ("scaling", "positions"),
    [
        ({"type": "linear", "factor": 2.0}, 81920),
        (LLAMA_3_1, 40960),
        (QWEN3_YARN, 131072),
        (QWEN3_YARN | {"factor": None}, 40960),
        (QWEN3_YARN | {"truncate": False, "beta_fast": 16, "beta_slow": 2}, 131072),
        (QWEN3_YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}, 131072),
        (QWEN3_YARN | {"attention_factor": 0.9}, 131072),
        ({"rope_type": "yarn", "factor": 2.0}, 81920),
    ],
)
def test_scaled_rope_has_the_frequencies_of_transformers(scaling, positions):
    hf = config_of("llama", head_dim=128, rope_scaling=scaling)
    rope = architecture_of(hf).attention.rope
    theirs = LlamaConfig(**hf | {"rope_scaling": dict(scaling)})
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[theirs.rope_parameters["rope_type"]](theirs)
    cpu = torch.device("cpu")
    table = rope_table(2, rope.dims, rope.base, cpu, rope.frequency_scales, rope.amplitude)
    expected = amplitude * torch.cat((frequencies.cos(), frequencies.sin()))
    torch.testing.assert_close(table[1], expected, rtol=1e-5, atol=0)
    assert rope.max_positions == positions


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' .* length"),
        ("qwen3", {"rope_parameters": {"rope_type": "longrope"}}, "'longrope' .* length"),
        ("qwen2", {"rope_scaling": {"type": "default", "mrope_section": [8]}}, "mrope_section"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("glm4_moe", {"partial_rotary_factor": 0.1}, "partial_rotary_factor=0.1 rotates 3"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"intermediate_size": 100}, "MLP width is 100"),
        ("llama", {"num_attention_heads": None}, "has no 'num_attention_heads'"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers=0"),
        ("llama", {"rope_scaling": "yarn"}, "a value that Llama cannot have"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ("mixtral", {"sliding_window": 4096}, "sliding_window=4096"),
        ("mixtral", {"router_jitter_noise": 0.01}, "router_jitter_noise"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("glm4_moe", {"n_group": 3}, "n_group=3"),
        ("glm4_moe", {"n_group": 4, "num_experts_per_tok": 3}, "topk_group=1"),
        ("glm4_moe", {"n_shared_experts": 0}, "shared expert's width is 0"),
    ],
)
def test_an_unsupported_config_option_is_refused_by_name(family, changes, named):
    with pytest.raises(UserError, match=named):
        architecture_of(config_of(family, **changes)).check(PrecisionConfig())


def test_a_sliding_window_as_long_as_the_context_is_accepted():
    plain = architecture_of(config_of("mixtral"))
    assert architecture_of(config_of("mixtral", sliding_window=40960)) == plain


@pytest.mark.parametrize(
    ("family", "changes", "kinds"),
    [
        ("glm4_moe", {"first_k_dense_replace": 3}, [BF16MLP] * 3 + [MixtureOfExperts]),
        ("glm4_moe", {"first_k_dense_replace": 4}, [DenseMLP] * 4),
        (
            "qwen3_moe",
            {"decoder_sparse_step": 2, "mlp_only_layers": [3], "intermediate_size": 32},
            [BF16MLP, MixtureOfExperts, BF16MLP, BF16MLP],
        ),
    ],
)
def test_dense_layers_follow_the_recipe_only_in_a_dense_model(family, changes, kinds):
    model = architecture_of(config_of(family, **changes))
    assert [type(layer.mlp) for layer in model.stack] == kinds
    in_fp4 = [model.recipe(index, PrecisionConfig()).fp4_weights for index in range(4)]
    assert in_fp4 == [kind is not BF16MLP for kind in kinds]


def test_overrides_replace_the_keys_of_the_config():
    model = find_model(ModelConfig(hf_overrides={"rope_scaling": QWEN3_YARN}))
    assert model.architecture.max_positions == 131072
    assert list(config_warnings(model.hf_config)) == []


def test_ignored_dropout_and_a_lost_rope_theta_give_warnings():
    newer = {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": QWEN3_YARN}
    dropout, base = config_warnings({"attention_dropout": 0.1, **newer})
    assert "attention_dropout=0.1" in dropout and "rope_theta=1000000.0" in base


def test_an_unknown_family_is_refused_with_the_known_ones():
    with pytest.raises(UserError, match=r"model.family=gpt2 .* glm4_moe"):
        config_of("gpt2")
