"""The MLPs that have no router."""

from typing import Any

from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megatron_fp4.config.recompute import Recompute
from megatron_fp4.model.operators import Operators
from megatron_fp4.model.recompute import recomputed
from megatron_fp4.model.routed_experts import RoutedExperts
from megatron_fp4.model.weight_modules import Replicated
from megatron_fp4.parallel.exchange import LocalExchange
from megatron_fp4_kernels.moe.dense import dense_grouping, dense_routes


class DenseMLP(RoutedExperts):
    """A dense model's MLP. It runs as a single expert, so that it follows the recipe."""

    def __init__(self, config: TransformerConfig, width: int, **options: Any) -> None:
        super().__init__(config, shape=(1, config.hidden_size, width), **options)

    def forward(self, x: Tensor, *_: object) -> Tensor:
        """`x` is [tokens / TP, H] BF16, and so is the result."""
        probs, ids = dense_routes(len(x), x.device)
        exchange = LocalExchange(dense_grouping(len(x), x.device))
        return self.run_experts(x, probs, ids, self.operands, exchange)


class BF16MLP(nn.Module):
    """An MoE model's shared expert or dense layer, which stays in BF16 and is replicated."""

    def __init__(
        self, config: TransformerConfig, width: int, operators: Operators, **_: Any
    ) -> None:
        super().__init__()
        self.operators = operators
        self.gate_up = Replicated(2 * width, config.hidden_size)
        self.down = Replicated(config.hidden_size, width)

    def forward(self, x: Tensor, *_: object) -> Tensor:
        """`x` is [tokens / TP, H] BF16, and so is the result."""
        ops = self.operators
        gate_up = recomputed(Recompute.GATE_UP, self.gate_up.project, ops.bf16_gate_up, x)
        hidden = recomputed(Recompute.ROWWISE, ops.bf16_activation, gate_up)
        return self.down.project(ops.bf16_down, hidden)
