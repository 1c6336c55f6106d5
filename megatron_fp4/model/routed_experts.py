"""The experts of a layer: dispatch, two grouped GEMMs and combine, forward and backward."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor
from torch.autograd import Function

from megatron_fp4.config.recipes import Recipe
from megatron_fp4.config.recompute import Recompute
from megatron_fp4.model.adapter import Gradients
from megatron_fp4.model.forward_context import ExpertWeights
from megatron_fp4.model.operators import Operators
from megatron_fp4.model.recompute import is_recomputed
from megatron_fp4.model.weight_modules import ExpertProjection
from megatron_fp4.parallel.exchange import Exchange
from megatron_fp4_kernels.formats.fp8 import Fp8Rows, to_fp8
from megatron_fp4_kernels.formats.nvfp4 import Quantized
from megatron_fp4_kernels.formats.quantize import dequantize
from megatron_fp4_kernels.gemm.grouped import Rows, input_gradient, weight_gradient
from megatron_fp4_kernels.moe.combine import combine
from megatron_fp4_kernels.moe.grouping import Grouping
from megatron_fp4_kernels.moe.swiglu import swiglu_backward
from megatron_fp4_kernels.runtime.gradients import accumulate, has_main_grad


class RoutedExperts(MegatronModule):
    """This rank's SwiGLU experts. A subclass decides which tokens go to which expert.

    shape: (local experts, hidden size H, expert width I).
    backward: the value of `precision.backward`.
    """

    def __init__(
        self,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection,
        shape: tuple[int, int, int],
        recipe: Recipe,
        backward: str,
        operators: Operators,
        **_: Any,
    ) -> None:
        super().__init__(config)
        self.operators = operators
        self.tp_group = pg_collection.tp
        self.backward = backward
        self.fp4_activations = recipe.fp4_activations
        experts, hidden, width = shape
        # A dense reference model beside an MoE policy has an EP size of 1, in a larger EP group.
        ep_rank = pg_collection.ep.rank() % config.expert_model_parallel_size
        self.gate_up = ExpertProjection((experts, 2 * width, hidden), recipe, ep_rank)
        self.down = ExpertProjection((experts, hidden, width), recipe, ep_rank)

    @property
    def operands(self) -> ExpertWeights:
        """This module's own experts, in the format that the forward multiplies by."""
        return ExpertWeights(self.gate_up.operand, self.down.operand)

    def run_experts(
        self, x: Tensor, probs: Tensor, ids: Tensor, operands: ExpertWeights, exchange: Exchange
    ) -> Tensor:
        """Return each token's weighted sum of its experts' outputs, [tokens, H] BF16.

        x: [tokens, H] BF16.
        probs: [tokens, top_k] FP32, the routing weights.
        ids: [tokens, top_k] int32, the chosen experts, or -1 for none.
        operands: the experts that this rank computes. A backward needs them to be its own.
        """
        learned = *self.gate_up.learned, *self.down.learned
        return _Experts.apply(x, probs, ids, self, operands, exchange, *learned)

    def apply_experts(
        self, x: Rows, operands: ExpertWeights, grouping: Grouping
    ) -> tuple[Tensor, Rows, Tensor]:
        """Return the results of gate_up, SwiGLU and down for the received tokens `x`."""
        gate_up = self.operators.gate_up(x, operands.gate_up, grouping)
        hidden = self.operators.activation(gate_up, grouping)
        return gate_up, hidden, self.operators.down(hidden, operands.down, grouping)


class _Experts(Function):
    """The experts' weighted sum, with a backward that is straight-through for the quantisers.

    The learned parameters are inputs only so that autograd can give them their gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        probs: Tensor,
        ids: Tensor,
        module: RoutedExperts,
        operands: ExpertWeights,
        exchange: Exchange,
        *_learned: Tensor,
    ) -> Tensor:
        ops = module.operators
        received = exchange.dispatch(ops.expert_input(x), ids, operands.experts)
        gate_up, hidden, outputs = module.apply_experts(received, operands, exchange.grouping)

        ctx.module, ctx.exchange = module, exchange
        # Save both GEMMs' inputs in NVFP4 if the backward uses them so. Otherwise save only `x`.
        is_packed = isinstance(received, Quantized) and module.backward != "original"
        inputs = _parts(received) if is_packed else [x]
        if is_packed and not is_recomputed(Recompute.ROWWISE):
            inputs += _parts(hidden)
        ctx.save_for_backward(probs, None if is_recomputed(Recompute.GATE_UP) else gate_up, *inputs)
        # A deferred gradient holds as much as gate_up and its input. If the layer has kept less
        # than that, memory would grow with each layer of the backward.
        ctx.may_queue = not is_recomputed(Recompute.GATE_UP if is_packed else Recompute.QKV)
        return ops.combine(*exchange.combine(outputs), probs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        module, exchange, grouping = ctx.module, ctx.exchange, ctx.exchange.grouping
        ops, (probs, gate_up, *saved) = module.operators, ctx.saved_tensors
        x: Rows
        if len(saved) == 1:  # The BF16 input is dispatched again, and SwiGLU is recomputed.
            grad, probs, x = exchange.start_combine_backward(grad.contiguous(), probs, saved[0])()
            if gate_up is None:
                gate_up = ops.gate_up(ops.expert_input(x), module.gate_up.operand, grouping)
            hidden = None
        else:
            wait_for_grad = exchange.start_combine_backward(grad.contiguous(), probs)
            x = Quantized(*saved[:3])
            if gate_up is None:
                gate_up = ops.gate_up(x, module.gate_up.operand, grouping)
            hidden = Quantized(*(saved[3:] or _parts(ops.activation(gate_up, grouping))))
            grad, probs = wait_for_grad()
        w_gate_up, w_down = (
            projection.weight if module.backward == "original" else projection.operand
            for projection in (module.gate_up, module.down)
        )
        fp8 = module.backward == "fp8" and module.down.packed is not None

        rounded = to_fp8(grad) if fp8 else grad
        hidden_grad = input_gradient(rounded, w_down, grouping, gather=True)
        inner = swiglu_backward(hidden_grad, gate_up, hidden, probs, grouping, fp8=fp8)
        x_grad = combine(input_gradient(inner.gate_up, w_gate_up, grouping), grouping.positions)
        # The gradients of `x` and `probs` travel while the weight gradients are computed.
        wait_for_input_grads = exchange.start_dispatch_backward(x_grad, inner.weights)
        of_gate_up = _WeightGradient(module.gate_up, x, inner.gate_up, grouping, reads_tokens=True)
        of_down = _WeightGradient(
            module.down, rounded, inner.weighted_hidden, grouping, reads_tokens=False
        )
        gate_up_grads, down_grads = of_gate_up.deferred(exchange, ctx.may_queue), of_down()
        return *wait_for_input_grads(), None, None, None, None, *gate_up_grads, *down_grads


def _parts(rows: Rows) -> list[Tensor]:
    assert isinstance(rows, Quantized)
    return [rows.codes, rows.scales, rows.global_scale]


@dataclass
class _WeightGradient:
    """Computes the gradients of `projection.learned`, with None for any that go to `main_grad`.

    `tokens` is [tokens, H] and `rows` is [rows, M]. If the projection `reads_tokens`, they are its
    input and its output's gradient, and otherwise the reverse.
    """

    projection: ExpertProjection
    tokens: Rows | Fp8Rows
    rows: Tensor | Fp8Rows
    grouping: Grouping
    reads_tokens: bool

    def __call__(self, experts: range | None = None) -> Gradients:
        """Compute the gradients of `experts`, or of all experts.

        An adapter's gradients cannot be split, so the call that has the last expert computes them.
        """
        projection = self.projection
        if projection.lora is None:
            return (accumulate(projection.weight, partial(self._add_to, experts)),)
        if experts is not None and experts.stop < projection.shape[0]:
            return ()
        return projection.lora.expert_gradients(
            _bfloat16(self.tokens), self.rows.bfloat16(), self.grouping
        )

    def deferred(self, exchange: Exchange, may_queue: bool) -> Gradients:
        """Return the gradients. If they go to `main_grad`, `exchange` may compute them later."""
        learned = self.projection.learned
        if not (learned[0].requires_grad and has_main_grad(learned[0])):
            return self()
        exchange.defer(self, self.projection.shape[0], may_queue=may_queue)
        return (None,) * len(learned)

    def _add_to(self, experts: range | None, acc: Tensor) -> None:
        # Both operands need one format. The converted tokens are kept for a second range.
        if not isinstance(self.tokens, type(self.rows)):
            values = _bfloat16(self.tokens)
            self.tokens = to_fp8(values) if isinstance(self.rows, Fp8Rows) else values
        operands: Any = self.rows, self.tokens
        grad, x = operands if self.reads_tokens else operands[::-1]
        weight_gradient(acc, grad, x, self.grouping, gather_x=self.reads_tokens, experts=experts)


def _bfloat16(tokens: Rows | Fp8Rows) -> Tensor:
    return dequantize(tokens) if isinstance(tokens, Quantized) else tokens.bfloat16()
