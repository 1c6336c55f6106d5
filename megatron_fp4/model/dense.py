"""The MLPs that have no router."""

from typing import Any

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megatron_fp4.config.recipes import Recipe
from megatron_fp4.model.operators import Operators
from megatron_fp4.model.routed_experts import RoutedExperts
from megatron_fp4.model.weight_modules import Replicated
from megatron_fp4.parallel.exchange import Exchange, LocalExchange
from megatron_fp4.parallel.experts import ExpertNetwork
from megatron_fp4_kernels.gemm.grouped import Rows
from megatron_fp4_kernels.moe.dense import dense_grouping, dense_routes


class DenseNetwork(ExpertNetwork):
    """A dense model's network. Every token stays, and its row is known without sorting."""

    def dispatch(self, x: Rows, ids: Tensor, experts: int) -> tuple[Exchange, Rows]:
        exchange = LocalExchange()
        exchange.grouping = dense_grouping(len(ids), ids.device)
        return exchange, x


class DenseMLP(RoutedExperts):
    """A dense model's MLP. It runs on the experts' kernels, and so follows the recipe."""

    def __init__(
        self,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection,
        width: int,
        recipe: Recipe,
        backward: str,
        operators: Operators,
        network: ExpertNetwork,
        **_: Any,
    ) -> None:
        shape = (1, config.hidden_size, width)
        super().__init__(config, pg_collection, shape, recipe, backward, operators, network)

    def forward(self, x: Tensor, _padding: Tensor | None = None) -> Tensor:
        """`x` is [tokens / TP, H] BF16, and so is the result."""
        return self.mix(x, *dense_routes(len(x), x.device))


class BF16MLP(nn.Module):
    """An MoE model's shared expert or dense layer. Each rank holds it whole, for its own tokens."""

    def __init__(
        self, config: TransformerConfig, width: int, operators: Operators, **_: Any
    ) -> None:
        super().__init__()
        self.operators = operators
        self.gate_up = Replicated(2 * width, config.hidden_size)
        self.down = Replicated(config.hidden_size, width)

    def forward(self, x: Tensor, _padding: Tensor | None = None) -> Tensor:
        """`x` is [tokens / TP, H] BF16, and so is the result."""
        ops = self.operators
        hidden = ops.bf16_activation(ops.bf16_gate_up(x, self.gate_up.weight))
        return ops.bf16_down(hidden, self.down.weight)
