"""The description of an EAGLE-3 drafter, which is its config.json in the `speculators` format."""

import json
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from megatron_fp4.errors import UserError
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.attention import Attention
from megatron_fp4.families.hf_config import HFConfig, require
from megatron_fp4.families.mlp import check_multiple_of_16
from megatron_fp4.families.parameters import HFParts

_VOCABULARY = 32000
# The most tokens at which one rank computes the drafter's loss in one optimizer step.
BATCH_TOKENS = 2048
# The drafter trains on chains of at most this many guesses.
MAX_DEPTH = 3


@dataclass(frozen=True)
class DrafterShape:
    """One dense decoder layer, which reads the policy's hidden states and the next token.

    taps: the policy's layers whose input, the residual stream, the drafter reads.
    width: the width of its MLP.
    vocab_size: the number of tokens that it can guess.
    """

    config: HFConfig = field(compare=False)
    taps: tuple[int, ...]
    hidden_size: int
    attention: Attention
    width: int
    vocab_size: int
    norm_eps: float

    @classmethod
    def new(cls, policy: Architecture) -> Self:
        """Return the shape of a drafter that starts from random weights."""
        return cls.from_config(_new_config(policy), policy)

    @classmethod
    def read(cls, folder: Path, policy: Architecture) -> Self:
        try:
            return cls.from_config(json.loads((folder / "config.json").read_bytes()), policy)
        except KeyError as error:
            raise UserError(f"The config.json of the drafter in {folder} lacks {error}.") from error
        except (UserError, OSError, ValueError, TypeError, AttributeError) as error:
            raise UserError(f"Cannot use the drafter in {folder}. {error}") from error

    @classmethod
    def from_config(cls, config: HFConfig, policy: Architecture) -> Self:
        """Read a config, and refuse by name whatever does not suit `policy` or our kernels."""
        if (kind := config.get("speculators_model_type")) != "eagle3":
            raise UserError(
                f"It has speculators_model_type={kind!r}. Give an 'eagle3' drafter in the format "
                "of the speculators package, whose `convert` command reads other formats."
            )
        layer = config["transformer_layer_config"]
        if (family := layer.get("model_type", "qwen3")) not in ("llama", "qwen3"):
            raise UserError(f"Its layer has model_type={family!r}, and not 'llama' or 'qwen3'.")
        for key in ("hidden_size", "vocab_size"):
            if layer[key] != (ours := getattr(policy, key)):
                raise UserError(f"It has {key}={layer[key]}, but the policy has {ours}.")
        require(config, embed_requires_grad=False, target_hidden_size=policy.hidden_size)
        require(layer, num_hidden_layers=1, hidden_act="silu", attention_bias=False, mlp_bias=False)
        layers = policy.layers
        taps = tuple(config.get("eagle_aux_hidden_state_layer_ids") or (2, layers // 2, layers - 3))
        if not all(tap in range(layers) for tap in taps):
            raise UserError(
                f"It has eagle_aux_hidden_state_layer_ids={list(taps)}, "
                f"but the policy's layers are 0 to {layers - 1}."
            )
        attention = Attention.from_hf(layer, qk_norm="each_head" if family == "qwen3" else None)
        attention.check()
        attention = replace(
            attention, rope=replace(attention.rope, max_positions=policy.max_positions)
        )
        width = layer["intermediate_size"]
        check_multiple_of_16("intermediate_size", width)
        vocab_size, eps = config.get("draft_vocab_size", _VOCABULARY), layer["rms_norm_eps"]
        return cls(config, taps, policy.hidden_size, attention, width, vocab_size, eps)

    @cached_property
    def weights(self) -> dict[str, HFParts]:
        """The trained weights by our names, each with the stored tensors that make it up."""
        hidden, width, attention = self.hidden_size, self.width, self.attention
        tapped, head_dim = len(self.taps) * hidden, attention.head_dim
        queries, keys = attention.heads * head_dim, attention.kv_heads * head_dim
        table: dict[str, dict[str, tuple[int, ...]]] = {
            "fc": {"fc": (hidden, tapped)},
            "token_norm": {"layers.0.input_layernorm": (hidden,)},
            "hidden_norm": {"layers.0.hidden_norm": (hidden,)},
            "qkv": {
                f"layers.0.self_attn.{part}_proj": (rows, 2 * hidden)
                for part, rows in zip("qkv", (queries, keys, keys), strict=True)
            },
            "proj": {"layers.0.self_attn.o_proj": (hidden, queries)},
            "mlp_norm": {"layers.0.post_attention_layernorm": (hidden,)},
            "gate_up": {f"layers.0.mlp.{part}_proj": (width, hidden) for part in ("gate", "up")},
            "down": {"layers.0.mlp.down_proj": (hidden, width)},
            "final_norm": {"norm": (hidden,)},
        }
        if attention.qk_norm:
            table |= {f"{x}_norm": {f"layers.0.self_attn.{x}_norm": (head_dim,)} for x in "qk"}
        if self.config.get("norm_before_fc"):
            table["input_norm"] = {"input_norm": (tapped,)}
        if self.config.get("fc_norm"):
            table |= {f"tap_norm{i}": {f"fc_norm.{i}": (hidden,)} for i in range(len(self.taps))}
        return {
            name: HFParts(
                {f"{module}.weight": shape for module, shape in parts.items()},
                groups=attention.kv_heads if name == "qkv" else 1,
            )
            for name, parts in table.items()
        }

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The number of elements in each trained weight."""
        return {name: sum(map(math.prod, x.shapes.values())) for name, x in self.weights.items()}

    @property
    def trained_elements(self) -> int:
        return sum(self.sizes.values())

    @property
    def head_elements(self) -> int:
        return self.vocab_size * self.hidden_size


def _new_config(policy: Architecture) -> HFConfig:
    """Describe a Llama layer with the policy's heads, which taps an early, middle and late layer.

    From 12 layers on, those taps are EAGLE-3's own.
    """
    layers, hidden, kv_heads = policy.layers, policy.hidden_size, policy.kv_heads
    # transformers refuses a Llama layer whose number of heads does not divide its hidden size.
    heads = (count for count in range(policy.heads, 0, -kv_heads) if hidden % count == 0)
    taps = {min(2, layers // 4), layers // 2, max(layers - 3, 3 * layers // 4)}
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "dtype": "bfloat16",
        "draft_vocab_size": min(_VOCABULARY, policy.vocab_size),
        "eagle_aux_hidden_state_layer_ids": sorted(taps),
        "fc_norm": True,
        "norm_before_residual": True,
        "tie_word_embeddings": False,
        "transformer_layer_config": {
            "model_type": "llama",
            "num_hidden_layers": 1,
            "hidden_size": hidden,
            "intermediate_size": 3 * hidden,
            "num_attention_heads": next(heads, policy.heads),
            "num_key_value_heads": kv_heads,
            "head_dim": policy.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": policy.norm_eps,
            "vocab_size": policy.vocab_size,
            "max_position_embeddings": policy.max_positions,
            "rope_parameters": {"rope_type": "default", "rope_theta": policy.attention.rope.base},
        },
    }
