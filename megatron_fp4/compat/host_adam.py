"""AdamW with its master weights and moments in host memory, for Megatron's optimizer.

Megatron's `optimizer_cpu_offload` computes the step on the CPU, which gives other bits than the
GPU, and keeps a host copy of the gradients. An upstream mode that only stores the state on the host
would make this unnecessary.
"""

from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig
from torch import Tensor
from torch.optim.adamw import adamw

from megatron_fp4.config.learner import OFFLOAD_CHUNK

_STATE = ("master_param", "exp_avg", "exp_avg_sq")


class HostAdamConfig(OptimizerConfig):
    """Makes Megatron leave the master weights to the inner Adam, as with Transformer Engine's.

    The inner Adam's parameters are then this rank's ranges of the model's parameters, and their
    FP32 gradients are in `decoupled_grad`. The public option for this requires Transformer Engine.
    """

    use_precision_aware_optimizer_no_fp8_or_ds_fp8 = True


class HostAdam(torch.optim.Optimizer):
    """Copies its state to the device a chunk at a time, and updates it with torch's fused kernel.

    That kernel is elementwise, so the results equal those of a fused `torch.optim.AdamW`. The host
    memory is not pinned, because torch rounds each pinned allocation up to a power of two.
    """

    def __init__(self, param_groups: list[dict[str, Any]]) -> None:
        super().__init__(param_groups, {"step": 0})
        for group in self.param_groups:
            for parameter in group["params"]:
                master = parameter.detach().to("cpu", torch.float32, copy=True)
                tensors = (master, torch.zeros_like(master), torch.zeros_like(master))
                self.state[parameter] = dict(zip(_STATE, tensors, strict=True))

    def get_unscaled_state(self, parameter: Tensor, name: str) -> Tensor:
        """Return a state tensor. Megatron expects this method of Transformer Engine's Adam."""
        return self.state[parameter][name]

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        # Count the step first, so that after a failure the count shows that the state may differ.
        for group in self.param_groups:
            group["step"] += 1
        for group in self.param_groups:
            for parameter in group["params"]:
                for first in range(0, len(parameter), OFFLOAD_CHUNK):
                    self._step_chunk(group, parameter, slice(first, first + OFFLOAD_CHUNK))

    def _step_chunk(self, group: dict[str, Any], parameter: Any, chunk: slice) -> None:
        stored = [self.state[parameter][name][chunk] for name in _STATE]
        master, exp_avg, exp_avg_sq = (part.to(parameter.device, copy=True) for part in stored)
        adamw(
            params=[master],
            grads=[parameter.decoupled_grad[chunk]],
            exp_avgs=[exp_avg],
            exp_avg_sqs=[exp_avg_sq],
            max_exp_avg_sqs=[],
            state_steps=[master.new_full((), group["step"] - 1)],  # `adamw` increments it.
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
        parameter[chunk].copy_(master)
        for host, updated in zip(stored, (master, exp_avg, exp_avg_sq), strict=True):
            host.copy_(updated)  # A blocking copy, so the state is complete on return.
