"""Decode as one rank of EP 8 on a free network, where each collective is a local copy.

The other seven ranks are assumed to send what this one sends. Their experts compute nothing, so the
sampled tokens are meaningless and no mismatch is checked. The benchmark also times the local work
of `rollout.ep=1`, which gathers all experts.
"""

from argparse import Namespace
from collections.abc import Iterator

from megatron_fp4.config.sampling import RolloutConfig
from megatron_fp4.parallel.dispatcher import TokenDispatcher
from megatron_fp4.sampler import Sampler
from megatron_fp4.sampler.expert_placement import (
    ExpertPlacement,
    empty_like_experts,
    weight_tensors,
)
from megatron_fp4_kernels.gemm.grouped import Weights
from tools.benchmarks import measure
from tools.benchmarks.decode import Workload, describe, time_decode
from tools.benchmarks.measure import Row
from tools.benchmarks.networks import RANKS, FreeNetwork


class _FirstEighth(ExpertPlacement):
    """Serves a copy of the first eighth of a whole model's experts."""

    def place(self, own: Weights) -> Weights:
        share = empty_like_experts(own, own.shape[0] // RANKS)
        for part, whole in zip(weight_tensors(share), weight_tensors(own), strict=True):
            part.copy_(whole[: len(part)])
        return share


def run(arguments: Namespace) -> Iterator[Row]:
    policy, config = measure.sampling_model(*arguments.overrides)
    placement = _FirstEighth(policy, 1)
    placement.dispatcher = TokenDispatcher(FreeNetwork(), policy.traffic)
    samplers: list[Sampler] = []

    def new_sampler(settings: RolloutConfig) -> Sampler:
        samplers[:] = [Sampler(policy, settings, ())]
        samplers[0].experts = placement
        return samplers[0]

    for workload in map(Workload.parse, arguments.sizes or ("64",)):
        requests = workload.requests(policy.architecture.vocab_size)
        decode = time_decode(new_sampler, config.rollout, requests, arguments.profile)
        yield {
            "network": "free",
            **describe(policy, workload, decode, arguments.bandwidth),
            "MB out a step": decode.sent_bytes[0] / 1e6,
            "MB back a step": decode.sent_bytes[1] / 1e6,
            "overflows": samplers[0].counts.overflows,
        }
    yield _time_gathering(placement)


def _time_gathering(eighth: ExpertPlacement) -> Row:
    gathering = ExpertPlacement(eighth.policy, 1)
    gathering.pool = FreeNetwork()

    with eighth.serving():
        seconds = [measure.seconds(lambda: gathering.gather(eighth.weights)) for _ in range(3)]
    return {
        "network": "free",
        "workload": "gathering all experts",
        "step ms": 1e3 * max(seconds[1:]),
        "GB received": gathering.gathered_bytes / 1e9,
    }
