"""The built-in values of `algorithm.loss`, which have the same form as a user's own.

Every tensor is [sampled tokens] FP32, and `lengths` splits those tokens into sequences. A function
returns each token's loss, and a mask of the tokens that were clipped.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_fp4.config.training import AlgorithmConfig

# Log-ratios are clamped to this, so that one outlier cannot overflow FP32.
_MAX_LOG_RATIO = 20.0

TokenLosses = tuple[Tensor, dict[str, Tensor]]


def grpo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: AlgorithmConfig
) -> TokenLosses:
    """PPO's clipped loss on each token's importance ratio."""
    return _clipped_surrogate(_log_ratio(logprobs, old_logprobs), advantages, config)


def gspo(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    lengths: list[int],
    config: AlgorithmConfig,
) -> TokenLosses:
    """The same, where each token has its sequence's mean log-ratio, and its own gradient."""
    log_ratio = _log_ratio(logprobs, old_logprobs)
    means = [part.mean().expand(len(part)) for part in log_ratio.detach().split(lengths)]
    log_ratio = torch.cat(means) + (log_ratio - log_ratio.detach())
    return _clipped_surrogate(log_ratio, advantages, config)


def cispo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: AlgorithmConfig
) -> TokenLosses:
    """Clip the detached importance weight, so that a clipped token still has a gradient."""
    ratio = _log_ratio(logprobs, old_logprobs).detach().exp()
    weight = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    return -weight * advantages * logprobs, {"clipped": weight != ratio}


POLICY_LOSSES: dict[str, Callable[..., TokenLosses]] = {"grpo": grpo, "gspo": gspo, "cispo": cispo}
for _loss in POLICY_LOSSES.values():
    _loss.skip_zero_advantage = True  # type: ignore[attr-defined]


def _log_ratio(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    return (logprobs - old_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def _clipped_surrogate(
    log_ratio: Tensor, advantages: Tensor, config: AlgorithmConfig
) -> TokenLosses:
    """Clip the ratio to [1 - clip_low, 1 + clip_high], as in DAPO.

    With a negative advantage the loss grows with the ratio without bound, unless `dual_clip` caps
    the ratio.
    """
    ratio = log_ratio.exp()
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    is_clipped = clipped > unclipped
    losses = torch.where(is_clipped, clipped, unclipped)
    if config.dual_clip is not None:
        is_capped = (advantages < 0) & (ratio > config.dual_clip)
        losses = torch.where(is_capped, -advantages * config.dual_clip, losses)
        is_clipped = is_clipped | is_capped
    return losses, {"clipped": is_clipped}
