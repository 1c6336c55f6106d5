"""The experts module that Megatron's MoE layer calls, after its dispatcher sorts the tokens."""

from contextlib import nullcontext
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import get_cuda_rng_tracker, get_expert_parallel_rng_tracker_name
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megatron_fp4.config.recipes import RECIPES
from megatron_fp4.drop_in.checkpoint import ExpertKeys, Offsets
from megatron_fp4.drop_in.limits import check_config, input_size_key
from megatron_fp4.model.kernel_choice import choose_expert_kernels
from megatron_fp4.model.operators import operators_for
from megatron_fp4.model.routed_experts import RoutedExperts
from megatron_fp4.parallel.exchange import LocalExchange
from megatron_fp4_kernels.runtime.gradients import has_main_grad

_RECIPE = RECIPES["nvfp4"]


class NVFP4Experts(RoutedExperts):
    """W4A4 SwiGLU experts that implement Megatron's `ExpertsInterface`.

    Every forward requantises the BF16 parameters. Megatron's optimizer updates them through views
    of a flat buffer, so there is no way to detect that a packed copy has gone stale.
    """

    def __init__(
        self,
        num_local_experts: int,
        config: TransformerConfig,
        *,
        pg_collection: ProcessGroupCollection,
        name: str | None = None,
    ) -> None:
        check_config(config)
        hidden, width = getattr(config, input_size_key(config)), config.moe_ffn_hidden_size
        choose_expert_kernels(hidden, width)
        super().__init__(
            config,
            pg_collection,
            (num_local_experts, hidden, width),
            _RECIPE,
            backward="dequantized",
            operators=operators_for(_RECIPE),
        )
        self.pg_collection = pg_collection
        # Set `allreduce` as the stock experts do, so that the optimizer groups parameters alike.
        has_own_groups = max(pg_collection.ep.size(), pg_collection.tp.size()) > 1
        for projection in (self.gate_up, self.down):
            projection.allocate()
            projection.weight.allreduce = not has_own_groups  # type: ignore[attr-defined]
        if config.perform_initialization:
            self._initialize()

    def forward(self, x: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        """Run each row of `x` [rows, H] BF16 through its expert, and scale it by `probs` [rows].

        The rows are sorted by expert, and `tokens_per_expert` [local experts] counts them. Any
        further rows are padding, and give zeros. Returns [rows, H] BF16, and no bias.
        """
        self.gate_up()
        self.down()
        ends = tokens_per_expert.to(x.device, torch.int64, non_blocking=True).cumsum(0)
        ids = torch.bucketize(torch.arange(len(x), device=x.device), ends, right=True).int()
        ids = ids.masked_fill(ids == len(ends), -1)
        x = _SignalGradientsToDDP.apply(x.contiguous(), self.gate_up.weight, self.down.weight)
        probs = probs.float().reshape(-1, 1).contiguous()
        return self.run_experts(x, probs, ids[:, None], self.operands, LocalExchange()), None

    def backward_dw(self) -> None:
        """Do nothing, since the backward has already computed the weight gradients."""

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Offsets = (), metadata: dict | None = None
    ) -> dict[str, Any]:
        rows = self.down.rows
        keys = ExpertKeys(
            prefix,
            sharded_offsets,
            local_experts=range(rows.start, rows.stop),
            total=self.config.num_moe_experts,
            replica_id=(0, 0, self.pg_collection.expt_dp.rank()),
            key_per_expert=(metadata or {}).get("singleton_local_shards", False),
        )
        extra_states = keys.extra_states("linear_fc1") + keys.extra_states("linear_fc2")
        return {
            f"{prefix}gate_up.weight": keys.weight("linear_fc1", self.gate_up.weight, gated=True),
            f"{prefix}down.weight": keys.weight("linear_fc2", self.down.weight, gated=False),
            f"{prefix}_extra_state": extra_states,
        }

    def get_extra_state(self) -> None:
        """Return no state. Defining this makes a strict `load_state_dict` accept the key."""

    def set_extra_state(self, state: Any) -> None:
        """Ignore the extra state that Transformer Engine's experts may have stored."""

    @torch.no_grad()
    def _initialize(self) -> None:
        """Draw the same initial weights as Megatron's local experts: same order, same RNG."""
        config = self.config
        methods = (config.init_method, config.output_layer_init_method)
        on_host, tracker = config.use_cpu_initialization, get_cuda_rng_tracker()
        with nullcontext() if on_host else tracker.fork(get_expert_parallel_rng_tracker_name()):
            for matrices in zip(self.gate_up.weight, self.down.weight, strict=True):
                for matrix, initialize in zip(matrices, methods, strict=True):
                    drawn = torch.empty(matrix.shape) if on_host else matrix
                    initialize(drawn)
                    matrix.copy_(drawn)


class _SignalGradientsToDDP(torch.autograd.Function):
    """The identity on `x`. Its backward tells Megatron's DDP that `weights` have their gradients.

    Our kernels add weight gradients to `main_grad` and return none to autograd, but
    `overlap_grad_reduce` requires one. So it gets a placeholder, and the flag that tells it to
    ignore the placeholder's values.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.weights = weights
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *map(_placeholder, ctx.weights)


def _placeholder(weight: Any) -> Tensor | None:
    if not (has_main_grad(weight) and hasattr(weight, "grad_added_to_main_grad")):
        return None
    weight.grad_added_to_main_grad = True
    return torch.empty_like(weight)
