"""The bytes of a forward and its backward, counted from the tensors that the code allocates.

Routing is taken to be even.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from megatron_fp4.config.recipes import Recipe
from megatron_fp4.families.delta_net import DeltaNet
from megatron_fp4.families.mlp import MLPSizes
from megatron_fp4.plan.sizes import (
    BF16,
    DELTA_BACKWARD_CHUNK,
    FP8,
    FP32,
    LOGIT_GRADIENTS_AT_ONCE,
    LOGITS_AT_ONCE,
    NVFP4,
    RankSizes,
)


class LayerKind(NamedTuple):
    """All that tells one layer's activations from another's."""

    mlp: MLPSizes
    recipe: Recipe
    delta_net: DeltaNet | None = None


@dataclass(frozen=True)
class Forward:
    """One forward over `tokens`, which the TP ranks share, with the experts on `ep` ranks."""

    rank: RankSizes
    tokens: int
    ep: int

    @property
    def hidden(self) -> float:
        """One copy of the residual stream."""
        return BF16 * self._own_tokens * self.rank.architecture.hidden_size

    def saved_by_layer(self, layer: LayerKind) -> float:
        """What a layer keeps for its backward."""
        if layer.delta_net:
            return self._saved_by_delta_net(layer.delta_net) + self.saved_by_mlp(layer)
        rank = self.rank
        architecture = rank.architecture
        qkv = BF16 * self.tokens * (rank.query_width + rank.kv_width)
        heads = BF16 * self.tokens * rank.query_width
        before_norm = {
            None: 0,
            "each_head": qkv,
            "all_heads": BF16 * self.tokens * sum(architecture.attention.norm_widths),
        }
        attention = (
            self.hidden * (1 + rank.tp)  # The norm's input, and its output gathered.
            + before_norm[architecture.attention.qk_norm]
            + qkv
            + heads * (1 if rank.tp == 1 else 2)  # By heads, and again by tokens.
            + heads * 2 * architecture.attention.output_gate
            + FP32 * self.tokens * architecture.heads / rank.tp
        )
        return attention + self.saved_by_mlp(layer)

    def saved_by_mlp(self, layer: LayerKind) -> float:
        """What is saved from the second norm on. A prefill holds as much for a moment."""
        mlp, rows = layer.mlp, self._rows(layer)
        saved = 2 * self.hidden + FP32 * (self._own_tokens * mlp.router_rows + 6 * rows)
        saved += BF16 * (2 * rows * mlp.expert_width + 3 * self._own_tokens * mlp.bf16_width)
        if self._saves_packed_inputs(layer):
            saved += NVFP4 * (self._arrived_values(layer) + rows * mlp.expert_width)
            # Only a router's backward needs the normed input besides.
            saved -= 0 if mlp.router_rows else self.hidden
        return saved

    def layer_scratch(self, layer: LayerKind) -> float:
        """The most that a layer's forward holds besides what it saves: its experts' operands."""
        rows, is_remote = self._rows(layer), self.ep > 1
        inputs = BF16 * self._arrived_values(layer)
        activation = BF16 * rows * layer.mlp.expert_width
        outputs = BF16 * rows * self.rank.architecture.hidden_size
        unpacked = BF16 * self._down_elements(layer) * layer.recipe.fp4_weights
        # On their way back to other ranks, the outputs are sent and as many received.
        returning = outputs * (2 if is_remote else 1) + self.hidden
        return inputs + max(2 * unpacked, activation + max(outputs + unpacked, returning))

    def backward_scratch(self, layer: LayerKind) -> float:
        """The most that a layer's backward adds, at the input gradient of gate and up."""
        width, is_remote = layer.mlp.expert_width, self.ep > 1
        arrived = BF16 * self._arrived_values(layer)
        copies = 2 if is_remote else self._saves_packed_inputs(layer)  # Of input and gradient.
        rows = BF16 * self._rows(layer) * (4 * width + self.rank.architecture.hidden_size)
        backward = self.rank.config.precision.backward if layer.recipe.fp4_weights else "original"
        operand = {"dequantized": BF16, "fp8": FP8, "original": 0}[backward]
        unpacked = operand * 2 * self._down_elements(layer)
        if backward == "fp8":
            rows += FP8 * self._rows(layer) * 2 * width
        experts = copies * arrived + rows + max(unpacked, arrived)
        mixer = self._delta_net_scratch(layer.delta_net) if layer.delta_net else 0
        return self.hidden + max(experts, mixer, BF16 * self._own_tokens * 3 * layer.mlp.bf16_width)

    def head_scratch(self, most_sampled: int) -> float:
        """The LM head's gathered input and a block of logits, with their gradients."""
        logits = min(self.tokens, most_sampled) * self.rank.vocabulary
        block = FP32 * min(logits, LOGITS_AT_ONCE) + BF16 * min(logits, LOGIT_GRADIENTS_AT_ONCE)
        return 2 * self.hidden * self.rank.tp + block

    def embedding_scratch(self) -> float:
        """The embedding's whole gradient, which Megatron forms unless its kernel fits the batch."""
        table = BF16 * self.rank.vocabulary * self.rank.architecture.hidden_size
        return table + 3 * self.hidden * self.rank.tp

    def _saved_by_delta_net(self, mixer: DeltaNet) -> float:
        # Before and after the convolution; the heads, their gate and the product.
        values = 2 * mixer.qkv_rows + 3 * mixer.value_width
        by_token = BF16 * values + 4 * FP32 * mixer.value_heads
        return self.hidden * (1 + self.rank.tp) + self._own_tokens * by_token

    def _delta_net_scratch(self, mixer: DeltaNet) -> float:
        """Its backward holds each chunk's state, that state's gradient, and two square tables."""
        states = 2 * mixer.value_width * mixer.head_dim / DELTA_BACKWARD_CHUNK
        tables = 2 * mixer.value_heads * DELTA_BACKWARD_CHUNK
        return BF16 * self._own_tokens * (states + tables + 6 * mixer.value_width + mixer.qkv_rows)

    @property
    def _own_tokens(self) -> float:
        return self.tokens / self.rank.tp

    def _down_elements(self, layer: LayerKind) -> int:
        """The size of one layer's down projections. Gate and up together are twice as large."""
        mlp = layer.mlp
        return mlp.experts // self.ep * self.rank.architecture.hidden_size * mlp.expert_width

    def _rows(self, layer: LayerKind) -> float:
        return self._own_tokens * layer.mlp.top_k

    def _arrived_values(self, layer: LayerKind) -> float:
        """Of the tokens that come to this rank: each once, if any of its experts is here."""
        experts, top_k = layer.mlp.experts, layer.mlp.top_k
        elsewhere = math.comb(experts - experts // self.ep, top_k) / math.comb(experts, top_k)
        return self._own_tokens * self.ep * (1 - elsewhere) * self.rank.architecture.hidden_size

    def _saves_packed_inputs(self, layer: LayerKind) -> bool:
        return layer.recipe.fp4_activations and self.rank.config.precision.backward != "original"
