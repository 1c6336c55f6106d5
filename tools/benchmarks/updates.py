"""What the learner's benchmarks share: a learner with random weights, and random rollouts."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from megatron_fp4 import Config, load_config
from megatron_fp4.learner.forward import Scores
from megatron_fp4.learner.learner import Learner
from megatron_fp4.learner.loss import Example, policy_loss
from megatron_fp4.model.hooks import observed
from megatron_fp4.model.policy import Policy
from megatron_fp4.model.weight_modules import Replicated
from megatron_fp4.rollouts.record import Request, Rollout
from megatron_fp4.sampler import Sampler
from megatron_fp4.weights.load import load_policy
from megatron_fp4.weights.source import find_model
from tools.benchmarks import measure
from tools.benchmarks.measure import QWEN3_30B_A3B, Row
from tools.benchmarks.networks import NETWORKS, RANKS

# A quarter of one EP8 rank's work on Qwen3-30B-A3B.
SHARE = ("model.layers=12", "model.experts=16", "model.vocab_size=38016")
# A clipped token has a zero gradient, and a GPU multiplies zeros faster than real data.
NO_CLIPPING = ("algorithm.clip_low=1", "algorithm.clip_high=1e9")


def learner_config(*overrides: str) -> Config:
    return load_config(None, [*QWEN3_30B_A3B, *SHARE, *NO_CLIPPING, *overrides])


class Updates:
    """A learner to time. On one of the NETWORKS, it holds an eighth of the routed experts."""

    def __init__(self, config: Config, network: str = "") -> None:
        self.config = config
        self.policy = load_policy(find_model(config.model), config, trainable=True)
        if network:
            _become_one_rank_of_eight(self.policy, network)
        self.learner = Learner(self.policy, config)
        self.generator = np.random.default_rng(0)

    def random_ids(self, count: int) -> np.ndarray:
        return self.generator.integers(self.policy.architecture.vocab_size, size=count)

    def examples(self, lengths: Sequence[int], prompt: ArrayLike = (0,)) -> list[Example]:
        """Return random responses of these lengths, with random advantages."""
        uniform_logprob = -math.log(self.policy.architecture.vocab_size)
        rollouts = [Rollout(prompt, self.random_ids(n), [uniform_logprob] * n) for n in lengths]
        return [Example(rollout, self.generator.normal()) for rollout in rollouts]

    def backward(self, examples: list[Example]) -> Scores:
        loss = policy_loss(examples, self.config.algorithm, self.config.rollout.max_new_tokens)
        return self.learner.backward([example.rollout for example in examples], 1.0, loss)

    def seconds(self, examples: list[Example]) -> float:
        """Time a complete update, with the optimizer step and requantisation."""
        lr = self.config.optim.lr
        return measure.seconds(lambda: (self.backward(examples), self.learner.step(lr)))

    def gradients(self, examples: list[Example]) -> list[Tensor]:
        """Return the gradient buffers, which the next backward or step overwrites."""
        self.backward(examples)
        return [p.main_grad for p in self.policy.parameters() if p.requires_grad]

    def routing(self, examples: list[Example]) -> Row:
        """Return the fewest experts that any layer uses, and a token's mean rows in a layer."""
        counts: list[Tensor] = []

        def record_rows(*arguments: Any) -> None:
            counts.append(arguments[-1].offsets.diff())

        with ExitStack() as stack:
            for operators in self.policy.operators.values():
                stack.enter_context(observed(operators, "down", record_rows))
            tokens = self.backward(examples).tokens
        rows = torch.stack(counts)
        return {
            "experts touched": int(rows.count_nonzero(1).min()),
            "rows a token": int(rows.sum()) / tokens / len(self.policy.moe_blocks),
        }

    def mismatch(self) -> float:
        """Sample from the current weights, and return the largest log-prob gap."""
        prompts = [self.random_ids(2000).tolist() for _ in range(2)]
        settings = self.config.rollout.model_copy(update={"max_new_tokens": 32})
        requests = [Request(prompts[seed // 2], seed) for seed in range(4)]
        rollouts = Sampler(self.policy, settings, ()).generate(requests)
        learned = self.backward([Example(rollout, 1.0) for rollout in rollouts]).logprobs
        return measure.checked_mismatch(self.policy, rollouts, learned)


def gradient_errors(actual: list[Tensor], expected: list[Tensor]) -> Row:
    """Return the relative error of the whole gradient, and that of its worst tensor."""
    errors = torch.stack([a.dist(b) for a, b in zip(actual, expected, strict=True)])
    sizes = torch.stack([gradient.norm() for gradient in expected])
    return {
        "gradient error": float(errors.norm() / sizes.norm()),
        "worst tensor": float((errors / sizes).max()),
    }


@torch.no_grad()
def _become_one_rank_of_eight(policy: Policy, network: str) -> None:
    policy.dispatcher.transport = NETWORKS[network]()
    for block in policy.moe_blocks.values():
        router = block.get_parameter("router.weight")
        block.router = Replicated(RANKS * len(router), router.shape[1])
        block.router.weight.normal_(std=float(router.std()))
