"""Place the experts for a rollout. No result depends on the EP size, so it can suit decode."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_fp4.model.forward_context import ExpertWeights, MoEContext
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world
from megatron_fp4.parallel.dispatcher import TokenDispatcher
from megatron_fp4.parallel.transport import Transport
from megatron_fp4_kernels.gemm.grouped import Weights


class ExpertPlacement:
    """Holds the experts at the sampler's EP `size`, which must divide the learner's.

    Neighbouring ranks of the learner's EP group form a pool. They all-gather their experts, and
    each keeps the pool's experts for the rollout. At size 1 every rank has all the experts, so
    replicas decode with no collective. At the learner's size nothing is copied.
    """

    def __init__(self, policy: Policy, size: int) -> None:
        self.policy = policy
        self.gathered_bytes = 0
        self.pool, transport = _split(policy.dispatcher.transport, size)
        self.dispatcher = TokenDispatcher(transport, policy.traffic)
        self.weights: Mapping[int, ExpertWeights] = {}

    @property
    def context(self) -> MoEContext:
        """The context for the sampler's forwards. It has weights only inside `serving`."""
        return MoEContext(self.weights, self.dispatcher)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Gather the policy's current experts for one rollout, and free the copies at its end."""
        self.weights = self.gather(self.policy.moe_context().weights)
        try:
            yield
        finally:
            self.weights = {}

    def gather(self, own: Mapping[int, ExpertWeights]) -> dict[int, ExpertWeights]:
        """Return the pool's experts for each layer, given this rank's `own`."""
        self.gathered_bytes = 0
        return {layer: ExpertWeights(*map(self.place, weights)) for layer, weights in own.items()}

    def place(self, own: Weights) -> Weights:
        """All-gather one projection over the pool, in the format of this rank's `own`."""
        if self.pool.size == 1:
            return own
        pooled = empty_like_experts(own, own.shape[0] * self.pool.size)
        for part, whole in zip(weight_tensors(own), weight_tensors(pooled), strict=True):
            self.pool.all_gather(_as_bytes(part), _as_bytes(whole))
            self.gathered_bytes += whole.nbytes - part.nbytes
        return pooled


def empty_like_experts(weights: Weights, experts: int) -> Weights:
    """Allocate a stack of `experts` matrices with the shape and format of those in `weights`."""
    shape = (experts, weights.shape[1], weights.shape[2])
    return (
        weights.new_empty(shape)
        if isinstance(weights, Tensor)
        else type(weights)(shape, world.device())
    )


def weight_tensors(weights: Weights) -> tuple[Tensor, ...]:
    """Return the tensors that store `weights`, whether BF16 or packed."""
    return (weights.detach(),) if isinstance(weights, Tensor) else weights.tensors()


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(len(tensor), -1).view(torch.uint8)


def _split(learner: Transport, size: int) -> tuple[Transport, Transport]:
    """Split the learner's EP group into this rank's pool, and its EP group of `size` ranks."""
    if size == learner.size:
        return Transport(None), learner
    if size == 1:
        return learner, Transport(None)
    groups = sorted(set(world.gather(tuple(dist.get_process_group_ranks(learner.group)))))
    pool = learner.size // size
    pools = [
        list(ranks[first : first + pool])
        for ranks in groups
        for first in range(0, learner.size, pool)
    ]
    partners = [list(ranks[first::pool]) for ranks in groups for first in range(pool)]
    return Transport(world.subgroup(pools)), Transport(world.subgroup(partners))
