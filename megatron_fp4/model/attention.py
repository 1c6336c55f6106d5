"""Self-attention. One module serves both packed training batches and the paged KV cache."""

from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor

from megatron_fp4.config.recompute import Recompute
from megatron_fp4.families import attention
from megatron_fp4.model.forward_context import ForwardContext
from megatron_fp4.model.operators import Operators
from megatron_fp4.model.recompute import recomputed
from megatron_fp4.model.weight_modules import Replicated, RowSharded, weight_of
from megatron_fp4.parallel.tensor import gather_columns, gather_tokens, heads_to_tokens
from megatron_fp4_kernels.attention import CacheWrite
from megatron_fp4_kernels.rowwise.rope import rope_table


class Attention(MegatronModule):
    """Grouped-query attention with RoPE, with its heads divided among the TP ranks.

    The output projection is replicated, and each rank applies it to its own tokens. Megatron's
    row-parallel projection would add partial sums, whose bits depend on the TP size.

    `local_index` is this layer's index among the attention layers of its pipeline stage.
    """

    def __init__(
        self,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection,
        description: attention.Attention,
        operators: Operators,
        local_index: int,
        **_: Any,
    ) -> None:
        super().__init__(config)
        self.description = description
        self.operators = operators
        self.local_index = local_index
        self.tp_group = pg_collection.tp
        hidden, rows = config.hidden_size, description.qkv_rows
        q_width, k_width = description.norm_widths
        self.linear_qkv = RowSharded(rows, hidden, group=self.tp_group)
        self.qkv_bias = RowSharded(rows, group=self.tp_group) if description.qkv_bias else None
        self.q_layernorm = Replicated(q_width) if description.qk_norm else None
        self.k_layernorm = Replicated(k_width) if description.qk_norm else None
        self.linear_proj = Replicated(hidden, description.heads * description.head_dim)
        self.proj_bias = Replicated(hidden) if description.output_bias else None

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """`x` is [tokens / TP, H] BF16, and so is the result."""
        ops, rowwise, bias = self.operators, Recompute.ROWWISE, weight_of(self.qkv_bias)
        x = recomputed(rowwise, gather_tokens, x, self.tp_group)
        columns = recomputed(Recompute.QKV, self.linear_qkv.project, ops.qkv, x, bias)
        cache = write = None
        if context.cache is not None:
            cache = context.cache.layers[self.local_index]
            write = CacheWrite(cache, context.cache.pages, context.cache.slots)
        qkv, gate = recomputed(rowwise, self._norm_and_rotate, columns, context.positions, write)
        heads = ops.attention(qkv, context.sequences, self.description.scale, cache)
        heads = recomputed(rowwise, self._gate_and_exchange, heads, gate)
        return self.linear_proj.project(ops.attention_output, heads, weight_of(self.proj_bias))

    def _norm_and_rotate(
        self, columns: Tensor, positions: Tensor, write: CacheWrite | None
    ) -> tuple[Tensor, Tensor | None]:
        """Apply the QK norm and RoPE to this rank's `columns` of QKV, and fill the cache.

        Returns this rank's heads, [tokens, KV heads, q_heads_per_kv + 2, D] BF16, with the key and
        the value last. The second result is the query heads' output gates, or None if the model has
        none.
        """
        description, eps = self.description, self.config.layernorm_epsilon
        q_gain, k_gain = weight_of(self.q_layernorm), weight_of(self.k_layernorm)
        if description.qk_norm == "all_heads":
            # Every rank normalises all heads, since partial sums of squares would depend on TP.
            normed = self.operators.qk_norm(self._gather_heads(columns), q_gain, k_gain, eps)
            qkv, q_gain, k_gain = self._local_heads(normed), None, None
        elif self.tp_group.size() > description.kv_heads:
            qkv = self._local_heads(self._gather_heads(columns))
        else:
            qkv = self._as_heads(columns)
        gate = None
        if description.output_gate:
            queries, key_value = qkv.tensor_split((-2,), 2)
            queries, gate = queries.unflatten(2, (-1, 2)).unbind(3)
            qkv = torch.cat((queries, key_value), 2)
        rope = description.rope
        table = rope_table(
            rope.max_positions,
            rope.dims,
            rope.base,
            qkv.device,
            rope.frequency_scales,
            rope.amplitude,
        )
        return self.operators.rope(qkv, positions, table, q_gain, k_gain, eps, write), gate

    def _gate_and_exchange(self, heads: Tensor, gate: Tensor | None) -> Tensor:
        """Apply any output gate, and return all heads of this rank's tokens: [tokens / TP, W]."""
        if gate is not None:
            heads = self.operators.output_gate(heads, gate, None, 0.0)
        return heads_to_tokens(heads.flatten(1), self.tp_group)

    def _as_heads(self, columns: Tensor) -> Tensor:
        slots = self.description.query_slots + 2
        return columns.view(len(columns), -1, slots, self.description.head_dim)

    def _gather_heads(self, columns: Tensor) -> Tensor:
        return self._as_heads(gather_columns(columns, self.tp_group))

    def _local_heads(self, all_heads: Tensor) -> Tensor:
        """Select this rank's heads from `all_heads` [tokens, all KV heads, query slots + 2, D]."""
        ranks, rank = self.tp_group.size(), self.tp_group.rank()
        ranks_per_kv_head = ranks // self.description.kv_heads
        if ranks_per_kv_head <= 1:
            return all_heads.chunk(ranks, 1)[rank]
        # Several ranks share a KV head. Each takes its key, its value and some of its queries.
        head, query_shard = divmod(rank, ranks_per_kv_head)
        queries, key_value = all_heads[:, head : head + 1].tensor_split((-2,), 2)
        return torch.cat((queries.chunk(ranks_per_kv_head, 2)[query_shard], key_value), 2)
