"""Count the activation bytes of a forward and its backward, assuming even routing.

Each term stands for a tensor that model/ allocates.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from megatron_fp4.config.recipes import Recipe
from megatron_fp4.config.recompute import Recompute
from megatron_fp4.families.dtypes import BF16, FP8, FP32, NVFP4
from megatron_fp4.families.layers import Mixer
from megatron_fp4.families.mlp import MLPSizes
from megatron_fp4.plan.sizes import RankSizes
from megatron_fp4_kernels.runtime.sizes import (
    LOGIT_GRADIENTS_AT_ONCE,
    LOGITS_AT_ONCE,
)


class LayerKind(NamedTuple):
    """The properties that decide a layer's activation bytes."""

    mlp: MLPSizes
    recipe: Recipe
    mixer: Mixer


@dataclass(frozen=True)
class Forward:
    """One rank's bytes in a forward over `tokens`, with the experts sharded over `ep` ranks.

    Outside the mixer, the TP ranks split the tokens between them (sequence parallelism).
    """

    rank: RankSizes
    tokens: int
    ep: int

    @property
    def hidden(self) -> float:
        """The bytes of one copy of the residual stream."""
        return BF16 * self._local_tokens * self.rank.architecture.hidden_size

    def saved_by_layer(self, layer: LayerKind, level: Recompute) -> float:
        """Return the bytes that a layer keeps for its backward, if it recomputes `level`."""
        mixer, tp = layer.mixer, self.rank.tp
        if level == Recompute.LAYER:
            return self.hidden
        if level == Recompute.NOTHING:
            # The projections save the input norm's all-gathered output.
            by_mixer = self.hidden * tp + self.tokens * mixer.saved_bytes(tp)
        else:
            projected = mixer.projected_bytes(tp) * (level < Recompute.QKV)
            by_mixer = self.tokens * (projected + mixer.mixed_bytes(tp))
        return self.hidden + by_mixer + self.saved_by_mlp(layer, level)

    def saved_by_mlp(self, layer: LayerKind, level: Recompute = Recompute.NOTHING) -> float:
        """Return the bytes saved from the pre-MLP norm on. A prefill holds as many briefly."""
        mlp, rows, is_packed = layer.mlp, self._expert_rows(layer), self._saves_packed_inputs(layer)
        routed, unrouted = rows * mlp.expert_width, self._local_tokens * mlp.bf16_width
        saved = self.hidden + FP32 * (self._local_tokens * mlp.router_rows + 6 * rows)
        saved += NVFP4 * self._received_elements(layer) * is_packed
        if level < Recompute.GATE_UP:
            saved += BF16 * 2 * (routed + unrouted)
        if level < Recompute.ROWWISE:
            saved += NVFP4 * routed * is_packed + BF16 * unrouted
            # With packed inputs saved, only a router's backward still needs the norm's output.
            saved += self.hidden if mlp.router_rows or not is_packed else 0
        return saved

    def layer_scratch(self, layer: LayerKind) -> float:
        """Return the peak of a layer's forward temporaries, which are the experts' operands."""
        rows, is_remote = self._expert_rows(layer), self.ep > 1
        inputs = BF16 * self._received_elements(layer)
        activation = BF16 * rows * layer.mlp.expert_width
        outputs = BF16 * rows * self.rank.architecture.hidden_size
        unpacked = BF16 * self._down_elements(layer) * layer.recipe.fp4_weights
        # Under EP, the combine holds both a send buffer and a receive buffer of outputs.
        combine = outputs * (2 if is_remote else 1) + self.hidden
        return inputs + max(2 * unpacked, activation + max(outputs + unpacked, combine))

    def backward_scratch(self, layer: LayerKind) -> float:
        """Return the peak of a layer's backward temporaries.

        The experts' part peaks while the input gradient of the gate and up projections is computed.
        """
        width, is_remote = layer.mlp.expert_width, self.ep > 1
        received = BF16 * self._received_elements(layer)
        # Buffers of the received size, for the experts' input and its gradient.
        copies = 2 if is_remote else self._saves_packed_inputs(layer)
        rows = BF16 * self._expert_rows(layer) * (4 * width + self.rank.architecture.hidden_size)
        backward = self.rank.config.precision.backward if layer.recipe.fp4_weights else "original"
        operand = {"dequantized": BF16, "fp8": FP8, "original": 0}[backward]
        unpacked = operand * 2 * self._down_elements(layer)
        if backward == "fp8":
            # The output's gradient gets a copy in FP8, and SwiGLU's results are FP8 and not BF16.
            rows += received * FP8 / BF16 - (BF16 - FP8) * self._expert_rows(layer) * 3 * width
        experts = copies * received + rows + max(unpacked, received)
        mixer = self.tokens * layer.mixer.backward_scratch_bytes(self.rank.tp)
        return self.hidden + max(
            experts, mixer, BF16 * self._local_tokens * 3 * layer.mlp.bf16_width
        )

    def head_scratch(self, max_sampled_tokens: int, reference: "Forward | None" = None) -> float:
        """Return the bytes of the LM head's gathered input, a block of logits, and gradients.

        A `reference` adds its own input and logits, and a KL penalty a second set of gradients.
        """
        logits = min(self.tokens, max_sampled_tokens) * self.rank.vocabulary
        models = [self, reference] if reference else [self]
        gradients = 2 if self.rank.config.algorithm.kl_coef else 1
        block = FP32 * len(models) * min(logits, LOGITS_AT_ONCE["cuda"])
        block += BF16 * gradients * min(logits, LOGIT_GRADIENTS_AT_ONCE["cuda"])
        return 2 * sum(model.hidden for model in models) * self.rank.tp + block

    def embedding_scratch(self) -> float:
        """Return the bytes of the embedding's dense gradient and its inputs.

        Megatron builds that gradient unless its own kernel supports the batch.
        """
        table = BF16 * self.rank.vocabulary * self.rank.architecture.hidden_size
        return table + 3 * self.hidden * self.rank.tp

    @property
    def _local_tokens(self) -> float:
        return self.tokens / self.rank.tp

    def _down_elements(self, layer: LayerKind) -> int:
        """Return the elements of this rank's down projections. Gate and up have twice as many."""
        mlp = layer.mlp
        return mlp.experts // self.ep * self.rank.architecture.hidden_size * mlp.expert_width

    def _expert_rows(self, layer: LayerKind) -> float:
        """Return the (token, expert) pairs that this rank computes."""
        return self._local_tokens * layer.mlp.top_k

    def _received_elements(self, layer: LayerKind) -> float:
        """Return the elements that dispatch delivers: a token once, if it has a local expert."""
        experts, top_k = layer.mlp.experts, layer.mlp.top_k
        elsewhere = math.comb(experts - experts // self.ep, top_k) / math.comb(experts, top_k)
        return self._local_tokens * self.ep * (1 - elsewhere) * self.rank.architecture.hidden_size

    def _saves_packed_inputs(self, layer: LayerKind) -> bool:
        return layer.recipe.fp4_activations and self.rank.config.precision.backward != "original"
