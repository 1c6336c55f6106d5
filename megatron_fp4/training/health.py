"""Measure expert load and FP4 saturation and underflow in the learner, without a host sync."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_fp4.learner.schedule import MicroBatchContext
from megatron_fp4.model.hooks import observed, wrapped
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world
from megatron_fp4.parallel.tensor import own_tokens
from megatron_fp4_kernels.formats.nvfp4 import BLOCK, CODE_MAX, Quantized
from megatron_fp4_kernels.moe.grouping import Grouping
from megatron_fp4_kernels.moe.swiglu import swiglu
from megatron_fp4_kernels.runtime.sizes import cdiv

# Each rank looks at this many evenly spaced rows of each quantiser's input, at most.
_MAX_ROWS = 512
# Half of FP4's smallest non-zero magnitude.
_ROUNDS_TO_ZERO = 0.25


class Health:
    """Collects the `experts/` and `fp4/` metrics from the forwards that run under `watching`.

    Expert load counts every token of every rollout once, however the rollouts are packed. The FP4
    shares cost more to count, so they are estimated from rows of the first micro-batch.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._counts: dict[tuple[str, int], Tensor] = {}

    def watching(self) -> AbstractContextManager[None]:
        return wrapped(self.policy, "hidden_states", self._watch_forward)

    def metrics(self) -> dict[str, float]:
        """Combine all ranks' counts. An expert's load is its tokens divided by its layer's mean."""
        totals: dict[str, dict[int, Any]] = {}
        for part in world.gather(self._on_host()):
            for (role, layer), counts in part.items():
                layers = totals.setdefault(role, {})
                layers[layer] = layers.get(layer, 0) + counts
        metrics = {}
        if routed := totals.pop("top_k", None):  # A dense model routes nothing.
            tokens = np.stack(list(routed.values()))
            loads = tokens / tokens.mean(1, keepdims=True)
            metrics = {
                "experts/max_load": float(loads.max()),
                "experts/load_std": float(loads.std(1).mean()),
                "experts/idle_share": float((tokens == 0).mean()),
            }
        for role, layers in totals.items():
            saturated, underflowed, values = np.sum(list(layers.values()), 0).tolist()
            metrics[f"fp4/{role}_saturation"] = saturated / max(values, 1)
            metrics[f"fp4/{role}_underflow"] = underflowed / max(values, 1)
        return metrics

    def _watch_forward(
        self, forward: Callable[..., Tensor], tokens: Tensor, context: MicroBatchContext
    ) -> Tensor:
        """Observe the operators during one forward, and so not during its recomputation."""
        copies = own_tokens(context.copies, self.policy.pg_collection.tp)
        with ExitStack() as stack:
            for layer, operators in self.policy.operators.items():
                count = partial(self._count_routes, layer, copies)
                stack.enter_context(observed(operators, "top_k", count))
                for role in ("expert_input", "activation"):
                    count = partial(self._count_range, role, layer)
                    stack.enter_context(observed(operators, role, count))
            return forward(tokens, context)

    @torch.no_grad()
    def _count_routes(
        self, layer: int, copies: Tensor, routes: tuple[Tensor, Tensor], logits: Tensor, *_: Any
    ) -> None:
        """Add `copies` [tokens] int64 to the counts of the experts that each token is routed to."""
        ids = routes[1].long()
        counts = self._counts.setdefault(("top_k", layer), ids.new_zeros(logits.shape[1]))
        # `bincount` would synchronise with the device to size its result.
        counts.index_add_(0, ids.flatten(), copies[:, None].expand_as(ids).flatten())

    @torch.no_grad()
    def _count_range(self, role: str, layer: int, output: Any, *arguments: Any) -> None:
        if isinstance(output, Quantized) and (role, layer) not in self._counts:
            self._counts[role, layer] = _range_counts(output, *arguments)

    def _on_host(self) -> dict[tuple[str, int], Any]:
        """Copy all counts to the host in one transfer."""
        counts = list(self._counts.values())
        if not counts:
            return {}
        parts = torch.cat(counts).cpu().split([len(count) for count in counts])
        return {key: part.numpy() for key, part in zip(self._counts, parts, strict=True)}


def _range_counts(output: Quantized, x: Tensor, grouping: Grouping | None = None) -> Tensor:
    """Count saturated values, non-zero values that round to zero, and all values: [3] int64.

    x: [rows, width] BF16, which was quantised to `output`. With `grouping`, it is instead the input
        of the fused SwiGLU, [rows, 2 * width], and its padding rows do not count.
    """
    if not len(x):
        return x.new_zeros(3, dtype=torch.int64)
    stride = cdiv(len(x), _MAX_ROWS)
    rows = torch.arange(0, len(x), stride, device=x.device)
    is_real = rows < (len(x) if grouping is None else grouping.offsets[-1])
    x = x[::stride] if grouping is None else swiglu(x[::stride].contiguous())
    units = output.scales[::stride].float() * output.global_scale[::stride, None]
    magnitudes = (x.float().unflatten(1, (-1, BLOCK)).abs() / units[..., None]).flatten(1)
    # A row's maximum maps to the largest code by construction, so allow for FP32 rounding there.
    events = (magnitudes > CODE_MAX * 1.000001, (magnitudes > 0) & (magnitudes <= _ROUNDS_TO_ZERO))
    by_row = [*(event.sum(1) for event in events), torch.full_like(rows, magnitudes.shape[1])]
    return (torch.stack(by_row) * is_real).sum(1)
