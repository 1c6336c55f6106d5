"""One decoder layer: a mixer (attention or a delta-net) and an MLP, each with a pre-norm."""

from typing import Any

from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron_fp4.config.recompute import Recompute
from megatron_fp4.model.forward_context import ForwardContext
from megatron_fp4.model.moe import MoE
from megatron_fp4.model.operators import Operators
from megatron_fp4.model.recompute import recomputed, recomputing
from megatron_fp4_kernels.moe.combine import Uncombined, combine
from megatron_fp4_kernels.rowwise.add_norm import Normed, add_and_norm

# An MLP's output that has yet to be added to the residual stream.
Branch = Tensor | Uncombined


class DecoderLayer(TransformerLayer):
    """Megatron's `TransformerLayer` builds the submodules, and this class replaces its forward.

    Megatron's forward checks many options that none of our families uses. That adds a sixth to the
    host time of a forward, and under expert parallelism the device waits for the host.

    index: the layer's index in the whole model.
    ends_stage: whether this is the last layer of its pipeline stage.
    """

    def __init__(
        self,
        operators: Operators,
        residual_multiplier: float,
        zero_centered_norms: bool,
        index: int,
        ends_stage: bool,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.operators = operators
        self.residual_multiplier = residual_multiplier
        self.zero_centered_norms = zero_centered_norms
        self.index = index
        self.ends_stage = ends_stage

    def forward(
        self,
        hidden_states: Tensor,
        *,
        packed_seq_params: ForwardContext,
        padding_mask: Tensor | None = None,
        context: Branch | None = None,
        **_: Any,
    ) -> tuple[Tensor, Branch | None]:
        """`hidden_states` is [tokens / TP, 1, H] BF16, and so is the first result.

        Megatron passes the second result to the next layer as `context`.
        """
        x, branch = hidden_states.squeeze(1), None
        level = packed_seq_params.recompute.get(self.index, Recompute.NOTHING)
        if packed_seq_params.fused:
            x, branch = self._fused_forward(x, context, packed_seq_params, padding_mask)
        elif level == Recompute.NOTHING:
            x = self._plain_forward(x, packed_seq_params, padding_mask)
        elif level < Recompute.LAYER:
            with recomputing(level):
                x = self._plain_forward(x, packed_seq_params, padding_mask)
        else:
            # The backward would be skipped if `x` needed no gradient, as after a frozen embedding.
            inputs = x.requires_grad_(), packed_seq_params, padding_mask
            x = checkpoint(
                self._plain_forward, *inputs, use_reentrant=True, preserve_rng_state=False
            )
        return x.unsqueeze(1), branch

    def _plain_forward(self, x: Tensor, context: ForwardContext, padding: Tensor | None) -> Tensor:
        ops, rowwise = self.operators, Recompute.ROWWISE
        eps, multiplier = self.config.layernorm_epsilon, self.residual_multiplier
        self._tap(x, context)
        x, residual = recomputed(rowwise, ops.attention_norm, x, self.input_layernorm.weight, eps)
        x = ops.attention_residual(residual, self.self_attention(x, context), multiplier)
        x, residual = recomputed(rowwise, ops.moe_norm, x, self.pre_mlp_layernorm.weight, eps)
        return ops.moe_residual(residual, self.mlp(x, context.moe, padding), multiplier)

    def _fused_forward(
        self, x: Tensor, branch: Branch | None, context: ForwardContext, padding: Tensor | None
    ) -> tuple[Tensor, Branch | None]:
        """Give the plain forward's bits in fewer launches, for the sampler.

        Each branch is added in the kernel of the norm that follows it. So this takes the previous
        layer's `branch`, and returns its own beside the residual stream.
        """
        ops, gain, is_moe = self.operators, self.input_layernorm.weight, isinstance(self.mlp, MoE)
        if branch is None:
            normed = Normed(*ops.attention_norm(x, gain, self.config.layernorm_epsilon))
        else:
            normed = self._add_and_norm(x, branch, gain, quantized=False)
        self._tap(normed.residual, context)
        x, residual, quantized = self._add_and_norm(
            normed.residual,
            self.self_attention(normed.normed, context),
            self.pre_mlp_layernorm.weight,
            quantized=is_moe and self.mlp.fp4_activations,
        )
        out = self.mlp.fused_forward(x, quantized, context.moe, padding) if is_moe else self.mlp(x)
        if not self.ends_stage:
            return residual, out
        out = combine(*out) if isinstance(out, Uncombined) else out
        return ops.moe_residual(residual, out, self.residual_multiplier), None

    def _tap(self, x: Tensor, context: ForwardContext) -> None:
        if context.taps is not None and self.index in context.taps:
            context.taps[self.index] = x

    def _add_and_norm(self, x: Tensor, branch: Branch, gain: Tensor, quantized: bool) -> Normed:
        eps, multiplier = self.config.layernorm_epsilon, self.residual_multiplier
        return add_and_norm(x, branch, multiplier, gain, eps, self.zero_centered_norms, quantized)
