"""Megatron's optimizer round torch's Adam or `HostAdam`, whatever else is installed.

Upstream takes Transformer Engine's or apex's Adam and gradient norm wherever they can be imported.
Those round differently and need a GPU. A setting for that choice would make this unnecessary.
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
    """Megatron's chained distributed optimizer over the DDP model `wrapped`, with all its state."""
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
    for part in _working_parts(optimizer):
        part.optimizer = (HostAdam if optim.offload else _fused_adam)(part.optimizer.param_groups)
    return optimizer


def gradient_norm(optimizer: Any) -> float:
    """The norm of the prepared gradient, over all ranks."""
    with patch.multiple(
        clip_grads,
        multi_tensor_applier=local_multi_tensor_applier,
        l2_norm_impl=_l2_norm,
        multi_tensor_scale_tensor_impl=None,  # Else the root is taken in FP32.
    ):
        return float(optimizer.get_grad_norm())


def own_gradients(optimizer: Any) -> list[torch.Tensor]:
    """The FP32 gradients of this rank's ranges, once the optimizer has prepared them."""
    found = (getattr(p, "decoupled_grad", p.grad) for p in optimizer.get_parameters())
    return [gradient for gradient in found if gradient is not None]


def adam_steps(optimizer: Any) -> int:
    """How many updates this rank's Adam has made; 0 if it has nothing to train."""
    return max((int(counter.get("step", 0)) for counter in _step_counters(optimizer)), default=0)


def set_adam_steps(optimizer: Any, steps: int) -> None:
    """Set the number of updates that Adam has made.

    Megatron's `load_state_dict` would give torch's Adam one host tensor for all its counters.
    That counts each update once for every parameter, and the fused step needs them on the device.
    """
    for counter in _step_counters(optimizer):
        if isinstance(counter.get("step"), torch.Tensor):
            counter["step"].fill_(steps)
        else:
            counter["step"] = steps


def adam_shards(optimizer: Any) -> Iterator[tuple[torch.Tensor, int, dict[str, torch.Tensor]]]:
    """This rank's flat FP32 state: its parameter, its first element there, and its tensors.

    Upstream offers it for resharding only after gathering every rank's share on each host.
    """
    for part in _working_parts(optimizer):
        for parameter in part.model_param_gbuf_map:
            state = part._get_main_param_and_optimizer_states(parameter)
            first = part._get_model_param_range_map(parameter)["param"].start
            yield parameter, first, {key: state[key] for key in ("param", "exp_avg", "exp_avg_sq")}


def _l2_norm(
    _chunk: int, _flag: torch.Tensor, tensors: list[list[torch.Tensor]], _each: bool
) -> tuple[torch.Tensor, None]:
    """Upstream's own stand-in for apex's waits for the device once for each tensor."""
    return torch.stack(foreach_norm(tensors[0])).norm()[None], None


def _fused_adam(param_groups: list[dict[str, Any]]) -> torch.optim.AdamW:
    """torch's AdamW, with its state created now and not at its first step.

    The KV cache is sized by the memory that is left, and a checkpoint is loaded into the state
    in place. Upstream also leaves `fused` off, and the unfused step allocates a further copy of
    every parameter.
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


def _working_parts(optimizer: Any) -> list[Any]:
    """A part whose parameters are all frozen has no Adam."""
    return [part for part in optimizer.chained_optimizers if part.optimizer is not None]


def _step_counters(optimizer: Any) -> Iterator[dict[str, Any]]:
    """torch counts steps in each parameter's state, and `HostAdam` in each group."""
    for part in _working_parts(optimizer):
        adam = part.optimizer
        yield from adam.state.values() if isinstance(adam, torch.optim.AdamW) else adam.param_groups
