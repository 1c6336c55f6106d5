"""Measure what NVFP4 costs a model: each layer's error, and the whole model's KL from BF16."""

import gc
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from megatron_fp4.config.model import PrecisionConfig
from megatron_fp4.config.recipes import RECIPES
from megatron_fp4.config.schema import Config
from megatron_fp4.diagnostics.align.aligner import Aligner, first_step
from megatron_fp4.diagnostics.text import percent, table
from megatron_fp4.errors import UserError
from megatron_fp4.model.hooks import observed, wrapped
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4.weights.load import load_policy
from megatron_fp4.weights.source import ModelSource, find_model
from megatron_fp4_kernels.formats.nvfp4 import global_scale_for
from megatron_fp4_kernels.formats.quantize import quantize, unpack
from megatron_fp4_kernels.moe.grouping import Grouping

_TENSORS = ("gate_up weight", "down weight", "gate_up input", "down input")
_LOGIT_ROWS_AT_ONCE = 128


@dataclass(frozen=True)
class QuantizationReport:
    """The result of `doctor --quantization`.

    errors: for each layer and tensor, the norm of the NVFP4 error divided by the tensor's norm.
    kl: KL(BF16 ‖ recipe) over the whole vocabulary, in nats, averaged over `tokens` tokens.
    """

    recipe: str
    errors: list[dict[str, float]]
    kl: float
    tokens: int

    def summary(self) -> str:
        rows = [
            [str(layer), *(percent(errors[name]) for name in _TENSORS)]
            for layer, errors in enumerate(self.errors)
        ]
        return (
            f"Relative error of NVFP4 against BF16\n{table(['layer', *_TENSORS], rows)}\n\n"
            f"KL from BF16 under {self.recipe}: {self.kl:.3g} nats, on {self.tokens:,} tokens "
            "that the BF16 model sampled.\nprecision.bf16_first_layers and "
            "precision.bf16_last_layers keep layers in BF16. This KL includes their effect."
        )


def quantization_report(config: Config) -> QuantizationReport:
    """Measure the errors on the BF16 model's own tensors, so that no layer inherits another's."""
    if not RECIPES[config.precision.recipe].fp4_weights:
        raise UserError("The bf16 recipe quantises nothing. Set precision.recipe=nvfp4.")
    source = find_model(config.model)
    source.architecture.check(config.precision)
    rollouts, errors, hidden_states = _run_in_bf16(config, source)
    gc.collect()  # Free the BF16 model, so that only one model is in memory at a time.
    policy = load_policy(source, config, trainable=False)
    total = 0.0

    def add_kl(logprobs: Callable[..., Any], hidden: Tensor, rows: Tensor, *rest: Any) -> Any:
        nonlocal total
        original = hidden_states.pop(0).to(hidden.device)
        total += _summed_kl(policy, original, hidden, rows, config.rollout.temperature)
        return logprobs(hidden, rows, *rest)

    with wrapped(policy, "logprobs", add_kl):
        Aligner(policy, config, source.eos_ids).compare(rollouts)
    tokens = sum(rollout.sampled_tokens for rollout in rollouts)
    kl = sum(world.gather(total if world.is_replica_leader() else 0.0)) / tokens
    return QuantizationReport(config.precision.recipe, errors, kl, tokens)


def _run_in_bf16(
    config: Config, source: ModelSource
) -> tuple[list[Rollout], list[dict[str, float]], list[Tensor]]:
    """Return the BF16 model's rollouts, each layer's errors, and each micro-batch's last states."""
    config = config.model_copy(update={"precision": PrecisionConfig(recipe="bf16")})
    with first_step(config, source) as (requests, play):
        policy = load_policy(source, config, trainable=False)
        aligner = Aligner(policy, config, source.eos_ids, play=play, tokenizer=source.tokenizer)
        rollouts = aligner.sample(requests)
    errors = _Errors()
    hidden_states = []

    def keep(logprobs: Callable[..., Any], hidden: Tensor, *rest: Any) -> Any:
        hidden_states.append(hidden.cpu())
        return logprobs(hidden, *rest)

    with ExitStack() as stack:
        stack.enter_context(wrapped(policy, "logprobs", keep))
        for layer, operators in policy.operators.items():
            for role, add in (
                ("expert_input", errors.add_input),
                ("activation", errors.add_hidden),
            ):
                stack.enter_context(observed(operators, role, partial(add, layer)))
        aligner.compare(rollouts)
    for layer, block in policy.moe_blocks.items():
        errors.add_weights(layer, "gate_up weight", block.gate_up.weight)
        errors.add_weights(layer, "down weight", block.down.weight)
    return rollouts, errors.relative(source.architecture.layers), hidden_states


class _Errors:
    """Accumulates the squared norms of the errors and of the values, by layer and tensor."""

    def __init__(self) -> None:
        self.sums: dict[tuple[int, str], Any] = defaultdict(float)

    def add_input(self, layer: int, rows: Tensor, _x: Tensor) -> None:
        self._add(layer, "gate_up input", rows)

    def add_hidden(self, layer: int, rows: Tensor, _gate_up: Tensor, grouping: Grouping) -> None:
        self._add(layer, "down input", rows[: int(grouping.offsets[-1])])

    def add_weights(self, layer: int, name: str, experts: Tensor) -> None:
        for matrix in experts:
            self._add(
                layer, name, matrix, global_scale_for(matrix.abs().amax()).repeat(len(matrix))
            )

    def relative(self, layers: int) -> list[dict[str, float]]:
        by_rank = world.gather(dict(self.sums))

        def ratio(layer: int, name: str) -> float:
            error, size = np.sum([sums.get((layer, name), (0, 0)) for sums in by_rank], 0)
            return math.sqrt(error / size) if size else 0.0

        return [{name: ratio(layer, name) for name in _TENSORS} for layer in range(layers)]

    def _add(self, layer: int, name: str, x: Tensor, global_scale: Tensor | None = None) -> None:
        if len(x):
            rows = quantize(x, global_scale)
            error = unpack(rows).float() * rows.global_scale[:, None] - x
            self.sums[layer, name] += np.array(
                [float(t.float().square().sum()) for t in (error, x)]
            )


def _summed_kl(
    policy: Policy, original: Tensor, quantized: Tensor, rows: Tensor, temperature: float
) -> float:
    """Sum KL(original ‖ quantized) over `rows` of two final hidden states [tokens, hidden] BF16.

    The LM head is never quantised, so one model's head serves both.
    """
    scale, vocabulary = policy.architecture.logit_scale(temperature), policy.architecture.vocab_size
    total = 0.0
    for block in rows.split(_LOGIT_ROWS_AT_ONCE):
        p, q = (
            (policy.logits(hidden, block)[:, :vocabulary].double() * scale).log_softmax(1)
            for hidden in (original, quantized)
        )
        total += float((p.exp() * (p - q)).sum())
    return total
