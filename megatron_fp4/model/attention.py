"""Self-attention, the same module for packed training batches and for the paged KV cache."""

from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor

from megatron_fp4.families import attention
from megatron_fp4.model.operators import Operators
from megatron_fp4.model.token_layout import TokenLayout
from megatron_fp4.model.weight_modules import Replicated, RowSharded, weight_of
from megatron_fp4.parallel.tensor import gather_columns, gather_tokens, heads_to_tokens
from megatron_fp4_kernels.attention import append_to_cache
from megatron_fp4_kernels.rowwise.rope import rope_table


class Attention(MegatronModule):
    """Grouped-query attention with RoPE, whose heads TP divides.

    The output projection is whole on each rank, for its own tokens. Megatron's row-parallel one
    adds partial sums, whose bits would follow the TP size.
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

    def forward(self, x: Tensor, layout: TokenLayout) -> Tensor:
        """`x` is [tokens / TP, H] BF16, and so is the result."""
        ops = self.operators
        x = gather_tokens(x, self.tp_group)
        columns = ops.qkv(x, self.linear_qkv.weight, weight_of(self.qkv_bias))
        qkv, gate = self._norm_and_rotate(columns, layout.positions)
        cache = None
        if layout.cache is not None:
            cache = layout.cache.layers[self.local_index]
            append_to_cache(qkv, cache, layout.cache.pages, layout.cache.slots)
        heads = ops.attention(qkv, layout.sequences, self.description.scale, cache)
        if gate is not None:
            heads = ops.output_gate(heads, gate, None, 0.0)
        heads = heads_to_tokens(heads.flatten(1), self.tp_group)
        return ops.attention_output(heads, self.linear_proj.weight, weight_of(self.proj_bias))

    def _norm_and_rotate(self, columns: Tensor, positions: Tensor) -> tuple[Tensor, Tensor | None]:
        """This rank's `columns` to its heads, [tokens, KV heads, q_heads_per_kv + 2, D].

        With them come the gates of their outputs, if there are any.
        """
        description, eps = self.description, self.config.layernorm_epsilon
        q_gain, k_gain = weight_of(self.q_layernorm), weight_of(self.k_layernorm)
        if description.qk_norm == "all_heads":
            # Every rank forms the whole sum of squares, since partial ones would follow TP.
            whole = self.operators.qk_norm(self._all_heads(columns), q_gain, k_gain, eps)
            qkv, q_gain, k_gain = self._own_heads(whole), None, None
        elif self.tp_group.size() > description.kv_heads:
            qkv = self._own_heads(self._all_heads(columns))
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
        return self.operators.rope(qkv, positions, table, q_gain, k_gain, eps), gate

    def _as_heads(self, columns: Tensor) -> Tensor:
        slots = self.description.query_slots + 2
        return columns.view(len(columns), -1, slots, self.description.head_dim)

    def _all_heads(self, columns: Tensor) -> Tensor:
        return self._as_heads(gather_columns(columns, self.tp_group))

    def _own_heads(self, whole: Tensor) -> Tensor:
        ranks, rank = self.tp_group.size(), self.tp_group.rank()
        sharing = ranks // self.description.kv_heads
        if sharing <= 1:
            return whole.chunk(ranks, 1)[rank]
        # Several ranks share a KV head: each takes the key, the value and some of its queries.
        head, share = divmod(rank, sharing)
        queries, key_value = whole[:, head : head + 1].tensor_split((-2,), 2)
        return torch.cat((queries.chunk(sharing, 2)[share], key_value), 2)
