"""Calibrate the static activation scales that a server needs, from the experts' largest inputs."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_fp4.errors import UserError
from megatron_fp4.learner.forward import score
from megatron_fp4.model.hooks import observed
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4_kernels.formats.nvfp4 import global_scale_for
from megatron_fp4_kernels.gemm.grouped import Rows
from megatron_fp4_kernels.moe.grouping import Grouping
from megatron_fp4_kernels.moe.swiglu import swiglu


@dataclass(frozen=True)
class Calibration:
    """The result of calibration.

    input_scales: a static input scale for each quantised parameter, by name. As in ModelOpt, all
        experts of a layer share it, so an expert that got no token has a scale too.
    unreached: the number of experts that got no token.
    """

    input_scales: dict[str, float]
    unreached: int


def calibrate(
    policy: Policy, layers: Iterable[int], texts: Sequence[list[int]], micro_batch_tokens: int
) -> Calibration:
    """Run a forward over `texts` and calibrate `layers`. Every rank calls this for the result."""
    architecture = policy.architecture
    # TP and DP pad batches with runs of token 0. Including one here gives every layout the same
    # maxima.
    padding = [0] * min(architecture.heads, architecture.max_positions)
    rollouts = [Rollout(ids, [0], []) for ids in (*texts, padding)]
    observers = {index: _LayerObserver(architecture.experts) for index in policy.operators}
    with ExitStack() as stack:
        for index, operators in policy.operators.items():
            for role in ("top_k", "expert_input", "activation"):
                stack.enter_context(observed(operators, role, getattr(observers[index], role)))
        score(policy, rollouts, 1.0, micro_batch_tokens)

    by_rank = world.gather({i: (w.amax.cpu(), w.reached.cpu()) for i, w in observers.items()})
    quantized = [parameter for parameter in architecture.parameters.values() if parameter.quantized]
    scales = {}
    unreached = 0
    for layer in layers:
        amax, reached = zip(*(rank[layer] for rank in by_rank if layer in rank), strict=True)
        unreached += int((~torch.stack(reached).any(0)).sum())
        pair = global_scale_for(torch.stack(amax).amax(0)).tolist()
        projections = [parameter for parameter in quantized if parameter.layer == layer]
        for parameter, scale in zip(projections, pair, strict=True):
            if not 0 < scale < math.inf:
                raise UserError(
                    f"The experts' inputs in layer {layer} give the scale {scale}, so the "
                    "model has diverged. Export an earlier checkpoint."
                )
            scales[parameter.name] = scale
    return Calibration(scales, unreached)


class _LayerObserver:
    """Records which of a layer's experts get a token, and the amax of both GEMMs' inputs.

    Each public method observes the operator role of the same name.
    """

    def __init__(self, experts: int) -> None:
        self.amax = torch.zeros(2, device=world.device())
        self.reached = torch.zeros(experts, dtype=torch.bool, device=world.device())

    def top_k(self, chosen: tuple[Tensor, Tensor], *_: object) -> None:
        self.reached[chosen[1].flatten().long()] = True

    def expert_input(self, _output: Rows, x: Tensor) -> None:
        self._update_amax(0, x)

    def activation(self, _output: Rows, gate_up: Tensor, grouping: Grouping) -> None:
        if rows := int(grouping.offsets[-1]):
            self._update_amax(1, swiglu(gate_up[:rows]))

    def _update_amax(self, gemm: int, inputs: Tensor) -> None:
        self.amax[gemm] = self.amax[gemm].maximum(inputs.abs().amax())
