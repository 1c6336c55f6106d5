"""One view of the Adam inside Megatron's optimizer: torch's, Transformer Engine's or apex's."""

from collections.abc import Iterator
from typing import Any

import torch


def prepare_adam(optimizer: Any) -> None:
    """Create the Adam state of a chained distributed optimizer now, not at its first step.

    The KV cache is sized by the memory that is left, and a checkpoint is loaded into the state
    in place. Upstream also leaves `fused` off, and the unfused step allocates a
    further copy of every parameter. Passing `fused=True` and a `step` in its `init_state_fn`
    would make this unnecessary. Transformer Engine's and apex's Adam keep their own set-up.
    """
    for part in _working_parts(optimizer):
        adam = part.optimizer
        if not isinstance(adam, torch.optim.AdamW):
            part.init_state_fn(adam, part.config)
            continue
        for group in adam.param_groups:
            group["fused"] = True
            for parameter in group["params"]:
                adam.state[parameter] = {
                    "step": parameter.new_zeros(()),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }


def adam_steps(optimizer: Any) -> int:
    """How many updates this rank's Adam has made; 0 if it has nothing to train."""
    return max((int(counter.get("step", 0)) for counter in _step_counters(optimizer)), default=0)


def set_adam_steps(optimizer: Any, steps: int) -> None:
    """Megatron's `load_state_dict` would give torch's Adam one host tensor for all its counters.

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


def _working_parts(optimizer: Any) -> list[Any]:
    """A part whose parameters are all frozen has no Adam."""
    return [part for part in optimizer.chained_optimizers if part.optimizer is not None]


def _step_counters(optimizer: Any) -> Iterator[dict[str, Any]]:
    """torch counts steps in each parameter's state, Transformer Engine and apex in each group."""
    for part in _working_parts(optimizer):
        adam = part.optimizer
        yield from adam.state.values() if isinstance(adam, torch.optim.AdamW) else adam.param_groups
