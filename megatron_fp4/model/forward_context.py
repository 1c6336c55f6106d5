"""Everything that a forward needs besides its token ids."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from megatron_fp4.config.recompute import Recompute
from megatron_fp4.parallel.dispatcher import TokenDispatcher
from megatron_fp4_kernels.attention import PagedCache, Sequences
from megatron_fp4_kernels.delta_net import Placement, StateCache
from megatron_fp4_kernels.gemm.grouped import Weights


class ExpertWeights(NamedTuple):
    """One layer's experts on this rank, in BF16 or packed: [experts, 2 * I, H], [experts, H, I]."""

    gate_up: Weights
    down: Weights

    @property
    def experts(self) -> int:
        return self.gate_up.shape[0]


class MoEContext(NamedTuple):
    """The experts that this rank computes in a forward, and how tokens reach all the experts.

    The learner uses the policy's own shard, from `Policy.moe_context`. The sampler may use copies
    that it has gathered for a smaller EP size, and a padded dispatcher in decode.

    weights: the experts of each local layer, by the layer's index in the whole model.
    """

    weights: Mapping[int, ExpertWeights]
    dispatcher: TokenDispatcher


@dataclass(frozen=True)
class CacheContext:
    """The caches that a sampler's forward reads and writes.

    layers: the paged KV cache of each local attention layer.
    pages, slots: [tokens], the page of each new token, and its offset in that page.
    states: the state cache of each local delta-net.
    state_slots: [sequences] int32, the slot of each sequence in those state caches.
    """

    layers: list[PagedCache]
    pages: Tensor
    slots: Tensor
    states: list[StateCache]
    state_slots: Tensor | None


@dataclass(kw_only=True)
class ForwardContext(PackedSeqParams):
    """The context of one forward. Megatron passes it to each layer as `packed_seq_params`.

    positions: [tokens] int64, each token's position in its sequence.
    sequences: the boundaries and KV lengths of the packed sequences.
    moe: the experts' weights and the token dispatcher.
    cache: the sampler's caches. The learner has none.
    padding: [tokens] bool, the sampler's padding tokens, which are routed to no expert.
    recompute: what the backward recomputes of each local layer, by its index in the whole model.
    fused: whether the layers take their fused forward, which has no backward.
    taps: each local layer whose index in the whole model is a key puts its input there, for the
        drafter: the residual stream, [tokens / TP, H] BF16.
    """

    positions: Tensor
    sequences: Sequences
    moe: MoEContext
    cache: CacheContext | None = None
    padding: Tensor | None = None
    recompute: Mapping[int, Recompute] = field(default_factory=dict)
    fused: bool = False
    taps: dict[int, Tensor | None] | None = None

    @cached_property
    def placement(self) -> Placement:
        """The sequences and their state slots, in the form that the delta-net kernels take."""
        sequences, tokens = self.sequences, len(self.positions)
        assert max(sequences.prefixes or [-1]) < 0, "A delta-net cannot continue a shared prefix."
        longest = tokens // max(len(sequences.kv_lengths), 1)
        longest = max(sequences.lengths or [longest])
        slots = self.cache.state_slots if self.cache else None
        return Placement.of(sequences.cu_seqlens, sequences.kv_lengths, slots, tokens, longest)
