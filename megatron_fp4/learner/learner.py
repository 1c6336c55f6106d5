"""Compute gradients and take optimizer steps, with Megatron's DDP and distributed optimizer."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)

from megatron_fp4.compat.torch_adam import build_optimizer, gradient_norm, local_gradients
from megatron_fp4.compat.torch_names import foreach_mul_
from megatron_fp4.config.schema import Config
from megatron_fp4.learner.forward import Scores, run_schedule
from megatron_fp4.learner.loss import Loss
from megatron_fp4.learner.recompute import RecomputeChooser
from megatron_fp4.learner.reference import Reference
from megatron_fp4.learner.schedule import Schedule
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel.dispatcher import TokenDispatcher
from megatron_fp4.plan.advice import explaining_out_of_memory
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.terminal import warn


@dataclass(frozen=True)
class Update:
    """The outcome of an optimizer step. `grad_norm` is the norm before clipping."""

    grad_norm: float
    requantize_seconds: float = 0.0

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


class Learner:
    """Trains a policy. An update is a call of `backward` and then one of `step`.

    The gradient buffers are allocated only between those two calls, so that a rollout's KV cache
    can use their memory. At any other time, reading a `main_grad` reads freed memory.
    """

    def __init__(self, policy: Policy, config: Config) -> None:
        self.policy = policy
        self.config = config
        self.recompute = RecomputeChooser(policy, config)
        reduction = DistributedDataParallelConfig(
            use_distributed_optimizer=True, grad_reduce_in_fp32=True
        )
        with explaining_out_of_memory("loading", config):
            self.wrapped = DistributedDataParallel(policy.config, reduction, policy)
            self.optimizer = build_optimizer(self.wrapped, config.optim)
        self._free_gradients()
        policy.config.finalize_model_grads_func = partial(_reduce_gradients, policy.dispatcher)

    def backward(
        self,
        rollouts: Sequence[Rollout],
        temperature: float,
        loss: Loss,
        reference: Reference | None = None,
    ) -> Scores:
        """Compute the gradient of `loss`, and return the scores of the same forward.

        A `reference` runs first, in the memory that the gradient buffers then take.
        """
        self.policy.train()
        models = [self.policy, reference.model] if reference else [self.policy]
        schedule = Schedule(rollouts, self.config.learner.micro_batch_tokens, *models)
        schedule.recompute = self.recompute.choose(schedule.largest_tokens, *models[1:])
        with explaining_out_of_memory("update", self.config), ExitStack() as stack:
            taught = None
            if reference:
                with explaining_out_of_memory("reference", self.config):
                    taught = stack.enter_context(reference.run(schedule, loss.objective))
            self.wrapped.restore_grad_buffers(synchronize=False)
            self.wrapped.zero_grad_buffer()
            self.optimizer.zero_grad()
            try:
                return run_schedule(self.policy, self.wrapped, schedule, temperature, loss, taught)
            finally:
                # After an error, a later forward must not compute these into freed buffers.
                self.policy.dispatcher.deferred.clear()

    @torch.no_grad()
    def forward(self, rollouts: Sequence[Rollout], temperature: float) -> Scores:
        """Return the scores that `backward` would, without computing a gradient."""
        self.policy.eval()
        schedule = Schedule(rollouts, self.config.learner.micro_batch_tokens, self.policy)
        return run_schedule(self.policy, self.policy, schedule, temperature, None)

    @torch.no_grad()
    def step(self, learning_rate: float) -> Update:
        """Apply the gradient and requantise. A non-finite gradient changes nothing."""
        with explaining_out_of_memory("update", self.config):
            # Megatron's own `step` would apply a NaN gradient under BF16.
            self.optimizer.prepare_grads()
            norm = gradient_norm(self.optimizer)
            if not math.isfinite(norm):
                self._free_gradients()
                warn(f"The gradient norm is {norm}, so this update is skipped.")
                return Update(norm)
            self._clip_and_update(norm, learning_rate)
            self._free_gradients()

            # Timing with events lets the host queue the requantisation while Adam still runs.
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            self.policy.requantize()
            end.record()
            end.synchronize()
            return Update(norm, start.elapsed_time(end) / 1e3)

    def _clip_and_update(self, grad_norm: float, learning_rate: float) -> None:
        optim = self.config.optim
        if 0 < optim.clip_grad < grad_norm and (gradients := local_gradients(self.optimizer)):
            foreach_mul_(gradients, optim.clip_grad / grad_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
            group["weight_decay"] = optim.weight_decay * group["wd_mult"]
        self.optimizer.step_with_ready_grads()

    def _free_gradients(self) -> None:
        """Return the buffers to torch's allocator. It reuses them in stream order, so no sync."""
        self.wrapped.offload_grad_buffers(synchronize=False, empty_cache=False)


def _reduce_gradients(
    dispatcher: TokenDispatcher, model: list[Any], _tokens: Any, **options: Any
) -> None:
    dispatcher.deferred.run_all()
    # The loss is already normalised. Given a token count, Megatron would divide by it again.
    finalize_model_grads(model, None, **options)
