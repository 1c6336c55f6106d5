"""What a forward needs to know about its tokens, besides their ids."""

from dataclasses import dataclass
from functools import cached_property

from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from megatron_fp4_kernels.attention import PagedCache, Sequences
from megatron_fp4_kernels.delta_net import Placement, StateCache


@dataclass(frozen=True)
class CacheStep:
    """The KV cache of each local attention layer, and each new token's page and slot [tokens].

    Each local delta-net has one of the `states`, and each sequence one of `state_slots` there.
    """

    layers: list[PagedCache]
    pages: Tensor
    slots: Tensor
    states: list[StateCache]
    state_slots: Tensor | None


@dataclass(kw_only=True)
class TokenLayout(PackedSeqParams):
    """Where a forward's tokens stand. Megatron hands it to every layer, also in a recompute.

    `positions` is [tokens] int64. Only the sampler has a `cache`, and `padding` [tokens] bool,
    which marks the tokens that go to no expert.
    """

    positions: Tensor
    sequences: Sequences
    cache: CacheStep | None = None
    padding: Tensor | None = None

    @cached_property
    def placement(self) -> Placement:
        """The same, as delta-nets read it."""
        sequences, tokens = self.sequences, len(self.positions)
        assert max(sequences.prefixes or [-1]) < 0, "A delta-net cannot continue a shared prefix."
        longest = tokens // max(len(sequences.kv_lengths), 1)
        longest = max(sequences.lengths or [longest])
        slots = self.cache.state_slots if self.cache else None
        return Placement.of(sequences.cu_seqlens, sequences.kv_lengths, slots, tokens, longest)
