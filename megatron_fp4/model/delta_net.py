"""The gated delta-net, the same module for packed training batches and for requests' states."""

from typing import Any

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor

from megatron_fp4.families import delta_net
from megatron_fp4.model.operators import Operators
from megatron_fp4.model.token_layout import TokenLayout
from megatron_fp4.model.weight_modules import Replicated, RowSharded
from megatron_fp4.parallel.tensor import gather_tokens, heads_to_tokens


class DeltaNet(MegatronModule):
    """A gated delta-net, whose heads TP divides as it does attention's.

    `local_index` counts the delta-nets before it in its pipeline stage.
    """

    def __init__(
        self,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection,
        description: delta_net.DeltaNet,
        operators: Operators,
        local_index: int,
        **_: Any,
    ) -> None:
        super().__init__(config)
        self.description = description
        self.operators = operators
        self.local_index = local_index
        self.tp_group = group = pg_collection.tp
        hidden, heads = config.hidden_size, description.value_heads
        self.linear_qkv = RowSharded(description.qkv_rows, hidden, group=group)
        self.convolution = RowSharded(description.qkv_rows, 1, description.taps, group=group)
        self.linear_ba = RowSharded(2 * heads, hidden, group=group)
        self.log_rate = RowSharded(heads, group=group)
        self.step_bias = RowSharded(heads, group=group)
        self.linear_z = RowSharded(description.value_width, hidden, group=group)
        self.gated_norm = Replicated(description.head_dim)
        self.linear_proj = Replicated(hidden, description.value_width)

    def forward(self, x: Tensor, layout: TokenLayout) -> Tensor:
        """`x` is [tokens / TP, H] BF16, and so is the result."""
        ops, description = self.operators, self.description
        cache = None if layout.cache is None else layout.cache.states[self.local_index]
        x = gather_tokens(x, self.tp_group)
        inputs = ops.qkv(x, self.linear_qkv.weight, None)
        inputs = inputs.view(len(x), -1, 2 + description.values_per_key, description.head_dim)
        qkv = ops.convolution(inputs, self.convolution.weight, layout.placement, cache)
        gates = ops.delta_gates(
            x, self.linear_ba.weight, self.log_rate.weight, self.step_bias.weight
        )
        heads = ops.delta_rule(qkv, gates, layout.placement, cache)
        if cache is not None:
            cache.keep(layout.placement, inputs, qkv, gates)
        z = ops.gate_projection(x, self.linear_z.weight).view(heads.shape)
        heads = ops.output_gate(heads, z, self.gated_norm.weight, self.config.layernorm_epsilon)
        heads = heads_to_tokens(heads.flatten(1), self.tp_group)
        return ops.attention_output(heads, self.linear_proj.weight, None)
