"""Make torch's AdamW, Megatron's fallback, behave like the fused Adam that it expects."""

from typing import Any

import torch


def prepare_adam(optimizer: Any) -> None:
    """Create the Adam state of a chained distributed optimizer now, not at its first step.

    The KV cache is sized by the memory that is left, and Megatron cannot save or load torch's
    Adam before it has state. Upstream also leaves `fused` off, and the unfused step allocates a
    further copy of every parameter. Passing `fused=True` and a `step` in its `init_state_fn`
    would make this unnecessary. Transformer Engine's and apex's Adam keep their own set-up.
    """
    for part in optimizer.chained_optimizers:
        adam = part.optimizer
        if adam is None:
            continue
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
