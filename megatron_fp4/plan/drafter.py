"""Count the bytes of the learned drafter, which every rank holds whole."""

from dataclasses import dataclass

from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.drafter import BATCH_TOKENS, MAX_DEPTH, DrafterShape
from megatron_fp4.families.dtypes import BF16, FP32
from megatron_fp4.parallel.downloads import drafter_folder
from megatron_fp4.plan.sizes import RankSizes


def drafter_shape(setting: str, policy: Architecture) -> DrafterShape:
    """Return the shape that `rollout.drafter` names: a new drafter's, or a published one's."""
    if setting == "learned":
        return DrafterShape.new(policy)
    return DrafterShape.read(drafter_folder(setting, with_weights=False), policy)


@dataclass(frozen=True)
class DrafterMemory:
    """The drafter's bytes on a rank of pipeline stage `stage`."""

    shape: DrafterShape
    sizes: RankSizes
    stage: int

    @property
    def resident(self) -> float:
        """Its weights, master weights, momentum and RoPE table, and any embedding copy."""
        shape, policy = self.shape, self.sizes.architecture
        weights = (BF16 + 2 * FP32) * shape.trained_elements + BF16 * shape.head_elements
        rope = shape.attention.rope
        table = FP32 * rope.max_positions * rope.dims * (rope != policy.attention.rope)
        copies_embedding = self.sizes.tp > 1 or self.stage > 0
        return weights + table + BF16 * policy.embedding.size * copies_embedding

    @property
    def page_bytes(self) -> int:
        return self.shape.attention.cache_layout(1, self.sizes.config.precision.kv_cache).page_bytes

    def input_bytes(self, tokens: int) -> float:
        """Estimate the way from the taps to QKV: the states, their norms and their joined copy."""
        shape = self.shape
        states = (3 * len(shape.taps) + 5) * shape.hidden_size
        return BF16 * tokens * (states + 2 * shape.attention.qkv_rows)

    def update_scratch(self, tokens: int) -> float:
        """Estimate the temporaries of its update on a micro-batch of `tokens` tokens.

        That update runs after the policy's backward, in the memory of the freed activations.
        """
        shape, attention = self.shape, self.shape.attention
        rows = min(BATCH_TOKENS, tokens)
        depth = min(self.sizes.config.rollout.draft_tokens, MAX_DEPTH)
        # Each guess saves a mask, and keys and values that are repeated for each query head.
        keys = tokens + depth * rows
        attended = depth * keys * (rows + 2 * attention.heads * attention.head_dim)
        chain = depth * rows * (8 * shape.hidden_size + 3 * shape.width + attention.projected_width)
        logits = 6 * rows * shape.vocab_size
        gradient = FP32 * shape.trained_elements
        return self.input_bytes(tokens) + gradient + FP32 * logits + BF16 * (attended + chain)

    def host_bytes(self, micro_batch_tokens: int) -> float:
        """Return the bytes of the hidden states that a rank records in an update."""
        sizes, layout = self.sizes, self.sizes.config.parallel
        layers = sizes.architecture.stage_layers(self.stage, layout.pp)
        states = sum(tap in layers for tap in self.shape.taps) + (self.stage == layout.pp - 1)
        own = sizes.responses * sizes.sequence_tokens / sizes.replicas
        tokens = min(sizes.config.rollout.drafter_tokens + micro_batch_tokens, own)
        return BF16 * states * tokens * self.shape.hidden_size / sizes.tp
