"""Gather a sharded model's weights into rank 0's host memory, one parameter at a time."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_fp4.families.parameters import Parameter
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world
from megatron_fp4.weights.shards import Shard, shards_of
from megatron_fp4_kernels.formats.nvfp4 import Quantized


def gather_weights(policy: Policy) -> Iterator[tuple[Parameter, Tensor | Quantized]]:
    """Yield every parameter with its unsharded values on rank 0. Other ranks must exhaust this.

    NVFP4 experts come in their packed form, with their matrices concatenated along the rows.
    """
    shards = {shard.parameter.name: shard for shard in shards_of(policy)}
    first_rows = world.gather({name: shard.rows.start for name, shard in shards.items()})
    hosts = world.new_host_group()
    for name, parameter in policy.architecture.parameters.items():
        # Keep one rank for each shard, by its first row. The others hold replicas.
        holders = {held[name]: rank for rank, held in enumerate(first_rows) if name in held}
        if world.rank() == 0:
            ranks = [holders[row] for row in sorted(holders)]
            pieces_by_rank = [
                _receive(rank, hosts) if rank else _local_tensors(shards[name]) for rank in ranks
            ]
            yield parameter, _join(pieces_by_rank)
        elif world.rank() in holders.values():
            dist.send_object_list([_local_tensors(shards[name])], 0, hosts)
    # A rank with nothing to send would otherwise close the group while others still connect to it.
    world.barrier()
    dist.destroy_process_group(hosts)


def _local_tensors(shard: Shard) -> list[Tensor]:
    if shard.module.packed is not None:
        rows = shard.module.packed.load()
        # Pickle cannot carry FP8 tensors.
        return [rows.codes.cpu(), rows.scales.view(torch.uint8).cpu(), rows.global_scale.cpu()]
    return [shard.weight.detach().cpu()]


def _receive(rank: int, group: dist.ProcessGroup) -> list[Tensor]:
    message: list[list[Tensor]] = [[]]
    dist.recv_object_list(message, rank, group)
    return message[0]


def _join(pieces_by_rank: list[list[Tensor]]) -> Tensor | Quantized:
    parts = [torch.cat(pieces) for pieces in zip(*pieces_by_rank, strict=True)]
    if len(parts) == 1:
        return parts[0]
    codes, scales, global_scale = parts
    return Quantized(codes, scales.view(torch.float8_e4m3fn), global_scale)
