"""GRPO's advantage and loss written out, to copy and change. See docs/algorithms.md.

megatron-fp4 train examples/quickstart.yaml run.dir=runs/own \
    algorithm.advantage=examples/own_algorithm.py:advantage \
    algorithm.loss=examples/own_algorithm.py:loss
"""

from statistics import fmean, stdev

import torch
from torch import Tensor


def advantage(rewards: list[float]) -> list[float]:
    """Normalise one group's rewards."""
    if len(set(rewards)) == 1:
        return [0.0] * len(rewards)
    mean, deviation = fmean(rewards), stdev(rewards)
    return [(reward - mean) / (deviation + 1e-6) for reward in rewards]


def loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, low: float = 0.2, high: float = 0.28
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return PPO's clipped loss for each token. `algorithm.kwargs` can set `low` and `high`."""
    ratio = (logprobs - old_logprobs).exp()
    unclipped, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    is_clipped = clipped > unclipped
    return torch.where(is_clipped, clipped, unclipped), {"clipped": is_clipped}


# An advantage of zero gives this loss no gradient, so the learner may skip such responses.
loss.skip_zero_advantage = True
