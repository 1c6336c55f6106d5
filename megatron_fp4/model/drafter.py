"""The learned drafter's network, in EAGLE-3's shape. Every rank holds all of it.

Position t reads the policy's hidden states at t and the token at t + 1, and predicts the token at
t + 2. To guess further, the drafter's own output takes the place of the policy's states. The
forward comes in parts, since the sampler attends to a paged cache and the trainer to a batch.
"""

import torch
from torch import Tensor

from megatron_fp4.families.drafter import DrafterShape
from megatron_fp4.model.policy import Policy
from megatron_fp4.model.taps import gather_embedding, gather_final_gain, gather_head
from megatron_fp4.parallel import world
from megatron_fp4.seeds import derive_seed
from megatron_fp4_kernels.attention import CacheWrite
from megatron_fp4_kernels.gemm.linear import linear, linear_forward
from megatron_fp4_kernels.moe.dense import dense_swiglu
from megatron_fp4_kernels.rowwise.residual import add_residual
from megatron_fp4_kernels.rowwise.rms_norm import rms_norm
from megatron_fp4_kernels.rowwise.rope import rope, rope_table
from megatron_fp4_kernels.runtime.sizes import VOCABULARY_CHUNK, round_up

# The size of the outputs that a new drafter's matrices give from normalised inputs.
_INITIAL_SCALES = {"fc": 0.1, "qkv": 1.0, "proj": 1.0, "gate_up": 0.5, "down": 0.1}
# The next token reaches the output only through attention. So a new drafter's queries equal its
# keys, which gives a position about this score for itself.
_INITIAL_SELF_SCORE = 10


class DraftModel:
    """The drafter of `policy`. Its tensors change only in place, so CUDA graphs stay valid.

    flat: [trained elements] BF16, of which `weights` has a view for each name.
    token_ids: [draft vocabulary] int64, the tokens that it can guess.
    head: [draft vocabulary, padded, H] BF16, which is not trained.
    has_own_head: whether the head came with a published drafter. If not, it follows the policy's.
    """

    def __init__(self, shape: DrafterShape, policy: Policy) -> None:
        """The weights are zero until they are initialised or loaded. Every rank must call this."""
        self.shape = shape
        self.policy = policy
        self.has_own_head = False
        self.flat = torch.zeros(shape.trained_elements, dtype=torch.bfloat16, device=world.device())
        self.weights = {name: x.detach().requires_grad_() for name, x in self.views(self.flat)}
        self.token_ids = torch.arange(shape.vocab_size, device=world.device())
        rows = round_up(shape.vocab_size, VOCABULARY_CHUNK)
        self.head = self.flat.new_zeros(rows, shape.hidden_size)
        groups = policy.pg_collection
        self._copies_embedding = groups.tp.size() > 1 or not policy.pre_process
        self._embedding = gather_embedding(policy)
        if not self._copies_embedding:
            self._embedding = policy.embedding.word_embeddings.weight

    def views(self, flat: Tensor) -> list[tuple[str, Tensor]]:
        """Split a tensor that is laid out as `self.flat` into a named view for each weight."""
        parts = flat.split(list(self.shape.sizes.values()))
        return [
            (name, part.view(-1, *next(iter(form.shapes.values()))[1:]))
            for (name, form), part in zip(self.shape.weights.items(), parts, strict=True)
        ]

    def initialize(self) -> None:
        """Give a new drafter its weights, the same on every rank. Every rank must call this."""
        generator = torch.Generator().manual_seed(derive_seed("drafter"))
        weights = dict(self.views(self.flat))
        for name, weight in weights.items():
            if weight.dim() == 1:
                weight.fill_(1)
            else:
                values = torch.randn(weight.shape, generator=generator, device="cpu")
                weight.copy_(values * _INITIAL_SCALES[name] * weight.shape[1] ** -0.5)
        attention = self.shape.attention
        heads = weights["qkv"].unflatten(0, (attention.kv_heads, -1, attention.head_dim))
        size = (_INITIAL_SELF_SCORE / (attention.head_dim * attention.scale)) ** 0.5
        heads[:, :-1] = heads[:, -2:-1] * size
        weights["final_norm"].copy_(gather_final_gain(self.policy))
        self.has_own_head = False
        self.follow_policy(self.token_ids)

    def follow_policy(self, common_ids: Tensor) -> Tensor:
        """Take the policy's embedding, and its head for `common_ids`. Every rank must call this.

        A drafter with its own head keeps that and its tokens. Returns the policy's head for the
        drafter's tokens, in the shape of `head` and with the model's logit multiplier in it.
        """
        embedding = gather_embedding(self.policy)
        if self._copies_embedding:
            self._embedding.copy_(embedding)
        if not self.has_own_head:
            self.token_ids.copy_(common_ids)
        head = torch.zeros_like(self.head) if self.has_own_head else self.head
        multiplier = self.policy.architecture.logit_multiplier
        head[: len(self.token_ids)] = gather_head(self.policy, self.token_ids) * multiplier
        return head

    def project(self, taps: list[Tensor]) -> Tensor:
        """Reduce the policy's hidden states, each [tokens, H] BF16, to one such tensor."""
        if "tap_norm0" in self.weights:
            taps = [self._norm(tap, f"tap_norm{index}") for index, tap in enumerate(taps)]
        joined = torch.cat(taps, 1)
        if "input_norm" in self.weights:
            joined = self._norm(joined, "input_norm")
        return linear(joined, self.weights["fc"])

    def before_attention(
        self, hidden: Tensor, tokens: Tensor, positions: Tensor, write: CacheWrite | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return `qkv` as the attention kernels take it, and the residual, [tokens, H] BF16.

        hidden: [tokens, H] BF16, from `project` or `after_attention`.
        tokens: [tokens] int64, the token that follows each of the `positions`.
        """
        shape, weights, attention = self.shape, self.weights, self.shape.attention
        embedded = self._norm(self._embedding.detach()[tokens], "token_norm")
        normed = self._norm(hidden, "hidden_norm")
        qkv = linear(torch.cat((embedded, normed), 1), weights["qkv"])
        qkv = qkv.view(len(qkv), attention.kv_heads, -1, attention.head_dim)
        angles = attention.rope
        table = rope_table(
            angles.max_positions,
            angles.dims,
            angles.base,
            qkv.device,
            angles.frequency_scales,
            angles.amplitude,
        )
        gains = weights.get("q_norm"), weights.get("k_norm")
        is_fp8 = self.policy.precision.kv_cache == "fp8"
        qkv = rope(qkv, positions, table, *gains, shape.norm_eps, write, fp8=is_fp8)
        return qkv, normed if shape.config.get("norm_before_residual") else hidden

    def after_attention(self, heads: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next guess's `hidden`, and the head's input. Both are [tokens, H] BF16.

        heads: [tokens, KV heads, q_heads_per_kv, D] BF16, the attention's output.
        """
        weights = self.weights
        x = add_residual(residual, linear(heads.flatten(1), weights["proj"]), 1.0)
        gate_up = linear(self._norm(x, "mlp_norm"), weights["gate_up"])
        x = add_residual(x, linear(dense_swiglu(gate_up), weights["down"]), 1.0)
        normed = self._norm(x, "final_norm")
        return normed if self.shape.config.get("norm_output") else x, normed

    def logits(self, normed: Tensor) -> Tensor:
        """Return [tokens, len(head)] FP32, whose first columns are the logits of `token_ids`."""
        return linear_forward(normed, self.head, torch.float32)

    def _norm(self, x: Tensor, gain: str) -> Tensor:
        return rms_norm(x, self.weights[gain], self.shape.norm_eps)[0]
