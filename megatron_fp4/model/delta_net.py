"""The gated delta-net. One module serves both packed training batches and cached states."""

from typing import Any

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor

from megatron_fp4.config.recompute import Recompute
from megatron_fp4.families import delta_net
from megatron_fp4.model.forward_context import ForwardContext
from megatron_fp4.model.operators import Operators
from megatron_fp4.model.recompute import recomputed
from megatron_fp4.model.weight_modules import Replicated, RowSharded
from megatron_fp4.parallel.tensor import gather_tokens, heads_to_tokens


class DeltaNet(MegatronModule):
    """A gated delta-net, with its heads divided among the TP ranks as attention's are.

    `local_index` is this layer's index among the delta-nets of its pipeline stage.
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

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """`x` is [tokens / TP, H] BF16, and so is the result."""
        ops, description = self.operators, self.description
        cache = None if context.cache is None else context.cache.states[self.local_index]
        rowwise, taps = Recompute.ROWWISE, self.convolution.weight
        x = recomputed(rowwise, gather_tokens, x, self.tp_group)
        inputs = recomputed(Recompute.QKV, self.linear_qkv.project, ops.qkv, x, None)
        inputs = inputs.view(len(x), -1, 2 + description.values_per_key, description.head_dim)
        qkv = recomputed(rowwise, ops.convolution, inputs, taps, context.placement, cache)
        gates = ops.delta_gates(
            x, self.linear_ba.weight, self.log_rate.weight, self.step_bias.weight
        )
        heads = ops.delta_rule(qkv, gates, context.placement, cache)
        if cache is not None:
            cache.keep(context.placement, inputs, qkv, gates)
        z = recomputed(Recompute.QKV, self.linear_z.project, ops.gate_projection, x)
        heads = recomputed(rowwise, self._gate_and_exchange, heads, z.view(heads.shape))
        return self.linear_proj.project(ops.attention_output, heads, None)

    def _gate_and_exchange(self, heads: Tensor, z: Tensor) -> Tensor:
        """Apply the gated norm, and return all heads of this rank's tokens: [tokens / TP, W]."""
        eps = self.config.layernorm_epsilon
        heads = self.operators.output_gate(heads, z, self.gated_norm.weight, eps)
        return heads_to_tokens(heads.flatten(1), self.tp_group)
