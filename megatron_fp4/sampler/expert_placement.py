"""Where the experts are during a rollout. No result depends on it, so it may suit decode."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_fp4.model.policy import Policy
from megatron_fp4.model.routed_experts import ExpertShard
from megatron_fp4.parallel import world
from megatron_fp4.parallel.experts import ExpertNetwork
from megatron_fp4.parallel.transport import Transport
from megatron_fp4_kernels.gemm.grouped import Weights


class ExpertPlacement:
    """The experts at the sampler's own EP size, which divides the learner's.

    Neighbouring ranks of the learner's EP group pool their experts, and each keeps a copy of the
    pool for the rollout. At size 1 that is all of them, and replicas decode with no collective.
    """

    def __init__(self, policy: Policy, size: int) -> None:
        self.policy = policy
        self.gathered_bytes = 0
        learner = policy.network.transport
        self.pool, sampler = _split(learner, size)
        self.network = policy.network if sampler is learner else ExpertNetwork(sampler)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Gather the experts as they are now, and free the copies at the end."""
        blocks = self.policy.moe_blocks.values()
        before = [block.borrowed for block in blocks]
        self.gathered_bytes = 0
        try:
            for block in blocks:
                own = block.shard
                block.borrowed = ExpertShard(
                    self.place(own.gate_up), self.place(own.down), self.network
                )
            yield
        finally:
            for block, shard in zip(blocks, before, strict=True):
                block.borrowed = shard
            self._hand_over_traffic()

    def place(self, own: Weights) -> Weights:
        """The pool's experts, in the format of this rank's `own`."""
        if self.pool.size == 1:
            return own
        pooled = empty_like_experts(own, own.shape[0] * self.pool.size)
        for part, whole in zip(weight_tensors(own), weight_tensors(pooled), strict=True):
            self.pool.all_gather(_as_bytes(part), _as_bytes(whole))
            self.gathered_bytes += whole.nbytes - part.nbytes
        return pooled

    def _hand_over_traffic(self) -> None:
        """A step's metrics read the policy's network."""
        if (learner := self.policy.network) is not self.network:
            learner.dispatch_bytes += self.network.dispatch_bytes
            learner.return_bytes += self.network.return_bytes
            self.network.dispatch_bytes = self.network.return_bytes = 0


def empty_like_experts(weights: Weights, experts: int) -> Weights:
    """Room for so many experts in the format of `weights`."""
    shape = (experts, weights.shape[1], weights.shape[2])
    return (
        weights.new_empty(shape)
        if isinstance(weights, Tensor)
        else type(weights)(shape, world.device())
    )


def weight_tensors(weights: Weights) -> tuple[Tensor, ...]:
    return (weights.detach(),) if isinstance(weights, Tensor) else weights.tensors()


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(len(tensor), -1).view(torch.uint8)


def _split(learner: Transport, size: int) -> tuple[Transport, Transport]:
    """The ranks that pool their experts, and the `size` ranks that then exchange tokens."""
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
