"""Run a model over the micro-batches of some rollouts, through Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from megatron_fp4.config.recompute import Levels
from megatron_fp4.learner.batching import packed_tokens, plan_micro_batches
from megatron_fp4.learner.packing import LossInputs, MicroBatch, pack
from megatron_fp4.model.forward_context import ForwardContext
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world
from megatron_fp4.rollouts.record import Rollout


@dataclass(kw_only=True)
class MicroBatchContext(ForwardContext):
    """The context of a learner's forward. `copies` and `rows` are its `MicroBatch`'s."""

    copies: Tensor
    rows: Tensor


class Schedule:
    """This replica's micro-batches of `rollouts`, packed in a way that all the `models` can run.

    largest_tokens: each micro-batch's tokens, on the replica where it has the most.
    recompute: what the layers recompute in each micro-batch, if it is backpropagated.
    """

    def __init__(self, rollouts: Sequence[Rollout], tokens: int, *models: Policy) -> None:
        self.rollouts = rollouts
        self._tokens = tokens
        self._shares = all(model.architecture.shares_prefixes for model in models)
        plan = plan_micro_batches(rollouts, tokens, world.data_parallel_size(), self._shares)
        self._members = plan[world.data_parallel_rank()]
        self.largest_tokens = [
            max(packed_tokens(rollouts, members, self._shares) for members in simultaneous)
            for simultaneous in zip(*plan, strict=True)
        ]
        self.recompute: Sequence[Levels] = ()

    def run[Result](
        self,
        model: Policy,
        head: Callable[[MicroBatch, Tensor], tuple[Tensor, Result]],
        ddp_model: torch.nn.Module | None = None,
        inputs: LossInputs | None = None,
    ) -> list[Result]:
        """Run each micro-batch's forward, and return the results of `head` on the last stage.

        head: takes a micro-batch and its final hidden states, in the micro-batches' order. It
            returns a scalar loss and a result.
        ddp_model: `model` inside Megatron's DDP wrapper. With it, each loss is backpropagated.
        """
        moe = model.moe_context()
        levels = iter(() if ddp_model is None else self.recompute)

        def forward_step(batches: Iterator[MicroBatch], _: Any) -> tuple[Tensor, Any]:
            batch = next(batches)
            context = MicroBatchContext(
                positions=batch.positions,
                sequences=batch.sequences,
                moe=moe,
                recompute=dict(enumerate(next(levels, ()), model.first_layer)),
                copies=batch.copies,
                rows=batch.rows,
            )

            def loss_func(hidden: Tensor) -> tuple[Tensor, int, Result]:
                loss, result = head(batch, hidden)
                return loss, 0, result

            return model.hidden_states(batch.tokens, context), loss_func

        tp = model.config.tensor_model_parallel_size
        return get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=(
                pack(self.rollouts, members, tp, inputs, self._shares) for members in self._members
            ),
            model=[model if ddp_model is None else ddp_model],
            num_microbatches=len(self._members),
            seq_length=self._tokens,
            micro_batch_size=1,
            forward_only=ddp_model is None,
        )
