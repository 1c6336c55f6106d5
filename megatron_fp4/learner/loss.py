"""Build a minibatch's loss from per-token losses, so that micro-batches only have to add up."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from megatron_fp4.config.training import AlgorithmConfig
from megatron_fp4.learner.packing import LossInputs
from megatron_fp4.learner.plugin import Plugin
from megatron_fp4.learner.policy_losses import POLICY_LOSSES, TokenLosses
from megatron_fp4.model.head import HeadOutput, Objective
from megatron_fp4.rollouts.record import Rollout


@dataclass(frozen=True)
class Loss:
    """A loss function, with the inputs that it needs for a whole minibatch.

    Each micro-batch calls `function(output, lengths, **inputs)` with its `HeadOutput` and its own
    slice of `inputs`. All tensors are [sampled tokens] FP32, and `lengths` splits them into
    sequences. The function returns the micro-batch's term of the loss, and named statistics that
    are summed and logged.

    objective: what the function needs from the head, if there is a reference model.
    label: what error messages call the function.
    skips_zero_advantage: whether a rollout with an advantage of zero is sure to add no gradient.
    """

    function: Callable[..., tuple[Tensor, dict[str, Tensor]]]
    inputs: LossInputs
    objective: Objective = Objective()  # noqa: RUF009  # It is immutable.
    label: str = "The loss"
    skips_zero_advantage: bool = False


@dataclass(frozen=True)
class Example:
    """A rollout to train on.

    masked: whether the rollout is left out of the loss and its normalisation.
    old: the learner's log-prob of each response token before the update, for recipes whose
        sampler gives others.
    response: a key that the several sequences of one episode share, so that they count as one
        response in the loss's average.
    """

    rollout: Rollout
    advantage: float
    masked: bool = False
    old: ArrayLike | None = None
    response: Hashable | None = None


def token_weights(examples: Sequence[Example], average: str, max_new_tokens: int) -> list[float]:
    """Return, for each example, the weight of one of its tokens in the minibatch's loss.

    The weights are computed before the minibatch is split, so micro-batches and ranks only have to
    add up their losses and gradients.
    """
    keys = [object() if example.response is None else example.response for example in examples]
    tokens: Counter[Hashable] = Counter()
    for key, example in zip(keys, examples, strict=True):
        tokens[key] += 0 if example.masked else example.rollout.sampled_tokens
    responses = sum(map(bool, tokens.values()))
    total = tokens.total() if average == "token" else responses * max_new_tokens
    return [
        1 / (responses * tokens[key] if average == "sequence" else total)
        if example.rollout.sampled_tokens and not example.masked
        else 0.0
        for key, example in zip(keys, examples, strict=True)
    ]


def loss_function(config: AlgorithmConfig) -> Plugin:
    """Load `algorithm.loss`, and refuse it if it takes arguments that it cannot be given."""
    offered = ("old_logprobs", "advantages", "lengths", "reference_logprobs")
    return Plugin(config, "loss", POLICY_LOSSES, "logprobs", offered)


def policy_loss(examples: Sequence[Example], config: AlgorithmConfig, max_new_tokens: int) -> Loss:
    """Build the RL loss that `config` selects, for the minibatch `examples`."""
    inputs: dict[str, Sequence[ArrayLike]] = {
        "weight": token_weights(examples, config.average, max_new_tokens),
        "advantage": [example.advantage for example in examples],
        "sampled": [example.rollout.logprobs for example in examples],
    }
    if config.tis_cap is not None:
        inputs["old"] = [np.asarray(example.old) for example in examples]
    function = loss_function(config)
    follows_reference = bool(config.kl_coef or config.distill_coef)
    skips = getattr(function.function, "skip_zero_advantage", False) and not follows_reference
    objective = Objective(reverse_weight=1.0, trains_kl=config.kl_coef > 0)
    return Loss(partial(_policy_loss, function, config), inputs, objective, function.label, skips)


def _policy_loss(
    function: Plugin,
    config: AlgorithmConfig,
    output: HeadOutput,
    lengths: list[int],
    weight: Tensor,
    advantage: Tensor,
    sampled: Tensor,
    old: Tensor | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Compute a micro-batch's term of the RL loss. Every tensor is [sampled tokens] FP32.

    `sampled` holds the sampler's log-probs. If `old` is given too, the advantage is multiplied by
    their truncated importance ratio (TIS).
    """
    logprobs, old_logprobs = output.logprobs, sampled if old is None else old
    # The function gets copies, so that changing one in place cannot reach the averaging.
    arguments: dict[str, Callable[[], Any]] = {
        "old_logprobs": old_logprobs.clone,
        "lengths": lengths.copy,
    }
    if output.teacher_logprobs is not None:
        arguments["reference_logprobs"] = output.teacher_logprobs.clone
        if config.distill_coef:
            advantage = advantage + config.distill_coef * (output.teacher_logprobs - old_logprobs)
    if old is not None:
        advantage = advantage * (old - sampled).exp().clamp(max=config.tis_cap)
    arguments["advantages"] = advantage.clone
    terms, statistics = _read_losses(function, function(logprobs.clone(), arguments), logprobs)
    sums = {}
    if (clipped := statistics.pop("clipped", None)) is not None:
        sums["clipped"] = (clipped.bool() & (weight > 0) & (advantage != 0)).sum()
    sums |= {f"loss/{name}": (x.detach() * weight).sum() for name, x in statistics.items()}
    if output.kl is not None:
        divergence = output.kl if config.kl_max is None else output.kl.clamp(max=config.kl_max)
        terms = terms + config.kl_coef * divergence
        sums["kl"] = (divergence.detach() * weight).sum()
    value = (terms * weight).sum()
    return value, {"loss": value.detach(), **sums}


def _read_losses(function: Plugin, result: Any, logprobs: Tensor) -> TokenLosses:
    """Split what a loss function returned into its losses and its statistics, and check both."""
    has_statistics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
    losses, statistics = result if has_statistics else (result, {})
    named = {f"the statistic {name!r}": values for name, values in statistics.items()}
    for what, values in {"its losses": losses, **named}.items():
        is_tensor = isinstance(values, Tensor)
        if not is_tensor or values.shape != logprobs.shape:
            found = f"shape {list(values.shape)}" if is_tensor else f"type {type(values).__name__}"
            raise function.error(
                f"returned {what} with {found}, for {len(logprobs)} tokens. Return a tensor with "
                "one value for each token; algorithm.average does the averaging"
            )
    if logprobs.requires_grad and not losses.requires_grad:
        raise function.error("returned losses that have no gradient. Compute them from logprobs")
    return losses, dict(statistics)


def likelihood_loss(rollouts: Sequence[Rollout]) -> Loss:
    """Build the SFT loss: the mean negative log-prob of the tokens in the response masks."""
    tokens = sum(rollout.sampled_tokens for rollout in rollouts)
    return Loss(partial(_likelihood_loss, tokens), {})


def _likelihood_loss(
    tokens: int, output: HeadOutput, _lengths: list[int]
) -> tuple[Tensor, dict[str, Tensor]]:
    value = -output.logprobs.sum() / tokens
    return value, {"loss": value.detach()}


def distillation_loss(rollouts: Sequence[Rollout], reverse_weight: float) -> Loss:
    """Build the mean divergence from the reference, at the tokens in the response masks."""
    tokens = sum(rollout.sampled_tokens for rollout in rollouts)
    objective = Objective(reverse_weight, trains_logprobs=False, trains_kl=True)
    return Loss(partial(_distillation_loss, tokens), {}, objective)


def _distillation_loss(
    tokens: int, output: HeadOutput, _lengths: list[int]
) -> tuple[Tensor, dict[str, Tensor]]:
    assert output.kl is not None
    value = output.kl.sum() / tokens
    return value, {"loss": value.detach(), "kl": value.detach()}
