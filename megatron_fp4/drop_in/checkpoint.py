"""Store stacked experts under the checkpoint keys of Megatron's experts, one module each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing.mapping import (
    ShardedObject,
    ShardedTensor,
    ShardedTensorFactory,
)
from megatron.core.transformer.utils import make_sharded_object_for_checkpoint
from torch import Tensor

# Megatron's rank offsets: (axis, index of this shard along it, number of shards).
Offsets = Sequence[tuple[int, int, int]]


class ExpertKeys(NamedTuple):
    """Maps one layer's local experts to keys and offsets in a Megatron checkpoint.

    `total` is the layer's number of experts on all ranks. With `key_per_expert`, which is
    Megatron's `singleton_local_shards`, an expert's index is part of its key. Otherwise the index
    is one more axis after those of `layer_offsets`.
    """

    prefix: str
    layer_offsets: Offsets
    local_experts: range
    total: int
    replica_id: tuple[int, ...]
    key_per_expert: bool

    def weight(self, name: str, stack: Tensor, *, gated: bool) -> ShardedTensorFactory:
        """Return a factory that splits `stack` [local experts, N, K] into one tensor per expert.

        The optimizer reuses the factory for its state.
        """
        key_suffix = f"{name}.weight"
        suffixes = ("_w", "_v") if gated and self.key_per_expert else ("",)

        @torch.no_grad()
        def split(key: str, data: Tensor, replica_id: Any, _range: None) -> list[ShardedTensor]:
            pieces = []
            for expert, matrix in zip(self.local_experts, data, strict=True):
                key_prefix, offsets = self._key_and_offsets(key.removesuffix(key_suffix), expert)
                pieces += [
                    ShardedTensor.from_rank_offsets(
                        key_prefix + key_suffix + suffix, part, *offsets,
                        replica_id=replica_id, prepend_axis_num=len(offsets),
                    )
                    for suffix, part in zip(suffixes, matrix.chunk(len(suffixes)), strict=True)
                ]  # fmt: skip
            return pieces

        @torch.no_grad()
        def join(pieces: list[Tensor]) -> Tensor:
            return torch.cat(pieces).view(stack.shape)

        key = f"{self.prefix}experts.{key_suffix}"
        return ShardedTensorFactory(key, stack, split, join, self.replica_id)

    def extra_states(self, name: str) -> list[ShardedObject]:
        """Return the empty `_extra_state` entries that a stock model expects when it loads."""
        places = (
            self._key_and_offsets(f"{self.prefix}experts.", expert) for expert in self.local_experts
        )
        return [
            make_sharded_object_for_checkpoint(
                None, f"{key_prefix}{name}._extra_state", offsets, self.replica_id
            )
            for key_prefix, offsets in places
        ]

    def _key_and_offsets(self, key_prefix: str, expert: int) -> tuple[str, Offsets]:
        if self.key_per_expert:
            return f"{key_prefix}{expert}.", self.layer_offsets
        return key_prefix, (*self.layer_offsets, (len(self.layer_offsets), expert, self.total))
