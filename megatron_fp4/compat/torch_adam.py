"""Make Megatron's optimizer use torch's AdamW or `HostAdam`, whatever else is installed.

Megatron uses Transformer Engine's or apex's Adam and gradient norm whenever it can import them.
Those round differently and need a GPU. An upstream option for that choice would make this
unnecessary.
"""

from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from megatron.core.optimizer import OptimizerConfig, clip_grads, get_megatron_optimizer
from megatron.core.utils import local_multi_tensor_applier

from megatron_fp4.compat.host_adam import HostAdam, HostAdamConfig
from megatron_fp4.compat.torch_names import foreach_norm
from megatron_fp4.config.learner import OptimConfig


def build_optimizer(wrapped: torch.nn.Module, optim: OptimConfig) -> Any:
    """Build Megatron's distributed optimizer for the DDP model `wrapped`, with state allocated."""
    settings = (HostAdamConfig if optim.offload else OptimizerConfig)(
        optimizer="adam",
        lr=optim.lr,
        weight_decay=optim.weight_decay,
        adam_beta1=optim.beta1,
        adam_beta2=optim.beta2,
        adam_eps=optim.eps,
        bf16=True,
        params_dtype=torch.bfloat16,
        use_distributed_optimizer=True,
    )
    optimizer = get_megatron_optimizer(settings, [wrapped])
    for part in _active_optimizers(optimizer):
        part.optimizer = (HostAdam if optim.offload else _fused_adam)(part.optimizer.param_groups)
    return optimizer


def gradient_norm(optimizer: Any) -> float:
    """Return the gradient's L2 norm over all ranks. Call `optimizer.prepare_grads` first."""
    with patch.multiple(
        clip_grads,
        multi_tensor_applier=local_multi_tensor_applier,
        l2_norm_impl=_l2_norm,
        multi_tensor_scale_tensor_impl=None,  # Otherwise Megatron takes the root in FP32.
    ):
        return float(optimizer.get_grad_norm())


def local_gradients(optimizer: Any) -> list[torch.Tensor]:
    """Return the FP32 gradients of this rank's optimizer shard, after `prepare_grads`."""
    found = (getattr(p, "decoupled_grad", p.grad) for p in optimizer.get_parameters())
    return [gradient for gradient in found if gradient is not None]


def adam_steps(optimizer: Any) -> int:
    """Return the number of updates that this rank's Adam has made, or 0 if it trains nothing."""
    return max((int(counter.get("step", 0)) for counter in _step_counters(optimizer)), default=0)


def set_adam_steps(optimizer: Any, steps: int) -> None:
    """Set the number of updates that Adam has made.

    Megatron's `load_state_dict` would make all of torch's step counters share one host tensor. Each
    update would then be counted once for every parameter, and the fused step needs the counters on
    the device.
    """
    for counter in _step_counters(optimizer):
        if isinstance(counter.get("step"), torch.Tensor):
            counter["step"].fill_(steps)
        else:
            counter["step"] = steps


def adam_shards(optimizer: Any) -> Iterator[tuple[torch.Tensor, int, dict[str, torch.Tensor]]]:
    """Yield (parameter, offset, state) for each parameter in this rank's optimizer shard.

    `state` holds the flat FP32 master weights and moments, which start at element `offset` of the
    parameter. Megatron's reshardable format would first gather all ranks' state on each host.
    """
    for part in _active_optimizers(optimizer):
        for parameter in part.model_param_gbuf_map:
            state = part._get_main_param_and_optimizer_states(parameter)
            first = part._get_model_param_range_map(parameter)["param"].start
            yield parameter, first, {key: state[key] for key in ("param", "exp_avg", "exp_avg_sq")}


def _l2_norm(
    _chunk: int, _flag: torch.Tensor, tensors: list[list[torch.Tensor]], _per_tensor: bool
) -> tuple[torch.Tensor, None]:
    """Replace apex's multi-tensor norm. Megatron's fallback syncs once for each tensor."""
    return torch.stack(foreach_norm(tensors[0])).norm()[None], None


def _fused_adam(param_groups: list[dict[str, Any]]) -> torch.optim.AdamW:
    """Build a fused AdamW whose state is allocated now, and not at its first step.

    The state must exist early because the KV cache is sized by the free memory, and because a
    checkpoint is loaded into it in place. Megatron leaves `fused` off, and the unfused step
    allocates another copy of every parameter.
    """
    adam = torch.optim.AdamW(param_groups)
    for group in adam.param_groups:
        group["fused"] = True
        for parameter in group["params"]:
            adam.state[parameter] = {
                "step": parameter.new_zeros(()),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
    return adam


def _active_optimizers(optimizer: Any) -> list[Any]:
    """Return the chained optimizers that have an Adam. One with only frozen parameters has none."""
    return [part for part in optimizer.chained_optimizers if part.optimizer is not None]


def _step_counters(optimizer: Any) -> Iterator[dict[str, Any]]:
    """Yield the dicts with a step count: torch has one per parameter, `HostAdam` per group."""
    for part in _active_optimizers(optimizer):
        adam = part.optimizer
        yield from adam.state.values() if isinstance(adam, torch.optim.AdamW) else adam.param_groups
