"""The mixture-of-experts block: a router in front of the experts."""

from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megatron_fp4.families.mlp import MixtureOfExperts
from megatron_fp4.model.dense import BF16MLP
from megatron_fp4.model.forward_context import MoEContext
from megatron_fp4.model.routed_experts import RoutedExperts
from megatron_fp4.model.weight_modules import Replicated, weight_of
from megatron_fp4.parallel.exchange import LocalExchange
from megatron_fp4_kernels.formats.nvfp4 import Quantized
from megatron_fp4_kernels.moe.combine import Uncombined, combine
from megatron_fp4_kernels.moe.routing import SigmoidRouting, route_and_group


class MoE(RoutedExperts):
    """A router, this rank's experts, and the shared expert if the model has one.

    Megatron's own MoE layer is not used: its dispatcher syncs with the host, and it combines with
    atomics, whose order is not fixed. `layer` is the layer's index in the whole model.
    """

    def __init__(
        self,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection,
        description: MixtureOfExperts,
        layer: int,
        **options: Any,
    ) -> None:
        experts, hidden, shared = description.experts, config.hidden_size, description.shared
        shape = (experts // pg_collection.ep.size(), hidden, description.width)
        super().__init__(config, pg_collection, shape, **options)
        self.description = description
        self.layer = layer
        self.router = Replicated(experts, hidden)
        self.correction_bias = (
            Replicated(experts, dtype=torch.float32) if description.sigmoid else None
        )
        self.shared = BF16MLP(config, shared.width, self.operators) if shared else None
        self.shared_gate = Replicated(1, hidden) if description.gated_shared else None

    def forward(self, x: Tensor, context: MoEContext, padding: Tensor | None = None) -> Tensor:
        """Map `x` [tokens / TP, H] BF16 to the same shape. `padding` tokens go to no expert."""
        probs, ids = self.route(x, padding)
        exchange = context.dispatcher.new_exchange()
        out = self.run_experts(x, probs, ids, context.weights[self.layer], exchange)
        return out if self.shared is None else self._add_shared(out, x)

    def fused_forward(
        self, x: Tensor, quantized: Quantized | None, context: MoEContext, padding: Tensor | None
    ) -> Tensor | Uncombined:
        """Compute `forward` for `x`, which is already `quantized` if the recipe says so.

        If nothing else must be added to the experts' sum, it is left to the next kernel.
        """
        weights, exchange = context.weights[self.layer], context.dispatcher.new_exchange()
        if isinstance(exchange, LocalExchange):
            probs, ids, grouping = route_and_group(*self._routing_arguments(x, padding))
            exchange = LocalExchange(grouping)
        else:
            probs, ids = self.route(x, padding)
        received = exchange.dispatch(quantized or x, ids, weights.experts)
        *_, outputs = self.apply_experts(received, weights, exchange.grouping)
        out = Uncombined(*exchange.combine(outputs), probs)
        return out if self.shared is None else self._add_shared(combine(*out), x)

    def route(self, x: Tensor, padding: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the routing weights (FP32) and expert ids (int32), [tokens, top_k] each."""
        return self.operators.top_k(*self._routing_arguments(x, padding))

    def _routing_arguments(
        self, x: Tensor, padding: Tensor | None
    ) -> tuple[Tensor, int, bool, Tensor | None, SigmoidRouting | None]:
        moe, sigmoid = self.description, None
        if scores := moe.sigmoid:
            bias = weight_of(self.correction_bias)
            sigmoid = SigmoidRouting(bias, scores.groups, scores.top_groups, scores.scale)
        logits = self.operators.router(x, self.router.weight)
        return logits, moe.top_k, moe.renormalize, padding, sigmoid

    def _add_shared(self, routed: Tensor, x: Tensor) -> Tensor:
        assert self.shared is not None
        return self.operators.add_shared(routed, self.shared(x), x, weight_of(self.shared_gate))
