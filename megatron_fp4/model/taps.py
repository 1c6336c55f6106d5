"""Give every rank of a replica what the drafter reads from the policy's shards."""

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world
from megatron_fp4.parallel.tensor import gather_tokens


def gather_taps(
    policy: Policy, own: Mapping[int, Tensor | None], layers: Sequence[int], tokens: int
) -> list[Tensor]:
    """Return the input of each of `layers` in one forward over `tokens` tokens: [tokens, H] BF16.

    `own` is that forward's `ForwardContext.taps`, on the device or the host. The index after the
    last layer stands for the final hidden states. Every rank of the replica must call this.
    """
    architecture, groups = policy.architecture, policy.pg_collection
    stages = groups.pp.size()
    shape = (tokens // groups.tp.size(), architecture.hidden_size)
    gathered = []
    for layer in layers:
        ends = (architecture.stage_layers(stage, stages).stop for stage in range(stages - 1))
        state = _from_stage(policy, sum(end <= layer for end in ends), own.get(layer), shape)
        gathered.append(gather_tokens(state, groups.tp))
    return gathered


def gather_embedding(policy: Policy) -> Tensor:
    """Return a copy of the whole embedding, [vocabulary, H] BF16. A replica's ranks all call."""
    architecture, tp = policy.architecture, policy.pg_collection.tp
    own = policy.embedding.word_embeddings.weight if policy.pre_process else None
    shape = (policy.vocab_size // tp.size(), architecture.hidden_size)
    return gather_tokens(_from_stage(policy, 0, own, shape), tp)[: architecture.vocab_size]


def gather_head(policy: Policy, token_ids: Tensor) -> Tensor:
    """Return the LM head's rows for `token_ids`, [ids, H] BF16. A replica's ranks all call this."""
    groups, rows = policy.pg_collection, None
    if policy.post_process:
        shard = policy.head_weight.detach()
        is_own = token_ids // len(shard) == groups.tp.rank()
        rows = shard[token_ids % len(shard)] * is_own[:, None]
        if groups.tp.size() > 1:
            dist.all_reduce(rows, group=groups.tp)
    shape = (len(token_ids), policy.architecture.hidden_size)
    return _from_stage(policy, groups.pp.size() - 1, rows, shape)


def gather_final_gain(policy: Policy) -> Tensor:
    """Return the gain of the norm before the LM head, [H] BF16. A replica's ranks all call this."""
    architecture, last = policy.architecture, policy.pg_collection.pp.size() - 1
    own = policy.decoder.final_layernorm.weight if policy.post_process else None
    weight = _from_stage(policy, last, own, (architecture.hidden_size,))
    return weight + architecture.zero_centered_norms


def _from_stage(policy: Policy, stage: int, own: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    """Broadcast the BF16 tensor that pipeline stage `stage` has as `own`."""
    pipeline = policy.pg_collection.pp
    if pipeline.rank() == stage:
        assert own is not None
        tensor = own.detach().to(world.device(), torch.bfloat16, non_blocking=True).contiguous()
    else:
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=world.device())
    if pipeline.size() > 1:
        dist.broadcast(tensor, group=pipeline, group_src=stage)
    return tensor
