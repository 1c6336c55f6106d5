"""The mixture-of-experts block: a router in front of the experts."""

from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megatron_fp4.config.recipes import Recipe
from megatron_fp4.families.mlp import MixtureOfExperts
from megatron_fp4.model.dense import BF16MLP
from megatron_fp4.model.operators import Operators
from megatron_fp4.model.routed_experts import RoutedExperts
from megatron_fp4.model.weight_modules import Replicated, weight_of
from megatron_fp4.parallel.experts import ExpertNetwork
from megatron_fp4_kernels.moe.routing import SigmoidRouting


class MoE(RoutedExperts):
    """A router, this rank's experts, and the shared expert if there is one.

    Megatron's own MoE layer waits for the host in its dispatcher, and adds with atomics.
    """

    def __init__(
        self,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection,
        description: MixtureOfExperts,
        recipe: Recipe,
        backward: str,
        operators: Operators,
        network: ExpertNetwork,
        **_: Any,
    ) -> None:
        experts, hidden, shared = description.experts, config.hidden_size, description.shared
        shape = (experts // pg_collection.ep.size(), hidden, description.width)
        super().__init__(config, pg_collection, shape, recipe, backward, operators, network)
        self.description = description
        self.router = Replicated(experts, hidden)
        self.correction_bias = (
            Replicated(experts, dtype=torch.float32) if description.sigmoid else None
        )
        self.shared = BF16MLP(config, shared.width, operators) if shared else None
        self.shared_gate = Replicated(1, hidden) if description.gated_shared else None

    def forward(self, x: Tensor, padding: Tensor | None = None) -> Tensor:
        """`x` is [tokens / TP, H] BF16, and so is the result. `padding` goes to no expert."""
        out = self.mix(x, *self.route(x, padding))
        if self.shared is None:
            return out
        return self.operators.add_shared(out, self.shared(x), x, weight_of(self.shared_gate))

    def route(self, x: Tensor, padding: Tensor | None) -> tuple[Tensor, Tensor]:
        """The weights and ids [tokens, top_k] of the experts for `x` [tokens, H]."""
        moe, sigmoid = self.description, None
        if scores := moe.sigmoid:
            bias = weight_of(self.correction_bias)
            sigmoid = SigmoidRouting(bias, scores.groups, scores.top_groups, scores.scale)
        logits = self.operators.router(x, self.router.weight)
        return self.operators.top_k(logits, moe.top_k, moe.renormalize, padding, sigmoid)
