"""One decoder layer: a mixer and an MLP, each between a norm and the residual connection."""

from typing import Any

from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from megatron_fp4.model.operators import Operators
from megatron_fp4.model.token_layout import TokenLayout


class DecoderLayer(TransformerLayer):
    """Megatron builds the modules of its spec, and this runs them.

    Megatron's own forward tests for many options that no family has. That adds a sixth to the
    host's time in a forward, for which the device waits under expert parallelism.
    """

    def __init__(self, operators: Operators, residual_multiplier: float, **options: Any) -> None:
        super().__init__(**options)
        self.operators = operators
        self.residual_multiplier = residual_multiplier

    def forward(
        self,
        hidden_states: Tensor,
        *,
        packed_seq_params: TokenLayout,
        padding_mask: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        """`hidden_states` is [tokens / TP, 1, H] BF16, and so is the result."""
        ops = self.operators
        eps, multiplier = self.config.layernorm_epsilon, self.residual_multiplier
        x, residual = ops.attention_norm(hidden_states.squeeze(1), self.input_layernorm.weight, eps)
        x = ops.attention_residual(residual, self.self_attention(x, packed_seq_params), multiplier)
        x, residual = ops.moe_norm(x, self.pre_mlp_layernorm.weight, eps)
        x = ops.moe_residual(residual, self.mlp(x, padding_mask), multiplier)
        return x.unsqueeze(1), None
