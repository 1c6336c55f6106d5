"""Start and stop the process groups, and run small collectives on the host."""

import atexit
import functools
import gc
import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from itertools import accumulate, count
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from numpy.typing import NDArray

from megatron_fp4.compat import cpu_host
from megatron_fp4.config.model import ParallelConfig
from megatron_fp4.parallel import machine
from megatron_fp4.terminal import say

_MAX_COLLECTIONS = 5

_layout: ParallelConfig | None = None
_store_ids = count()
_graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()


def start(layout: ParallelConfig) -> None:
    """Join the other ranks, if torchrun started any, and build Megatron's groups for `layout`."""
    global _layout
    if not dist.is_initialized():
        _join()
    if layout == _layout:
        return
    _reset_graphs()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=machine.timeout() // timedelta(minutes=1),
    )
    # Nothing uses Megatron's RNG, and a CUDA graph cannot capture the fork of a real RNG tracker.
    tensor_parallel.model_parallel_cuda_manual_seed(
        0, inference_rng_tracker=True, force_reset_rng=True
    )
    _layout = layout


def leave() -> None:
    """Destroy the process groups, after which `start` may be called again.

    Every rank calls this at the end of a run, once it has dropped its models.
    """
    global _layout
    if dist.is_initialized():
        _reset_graphs()
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
        _layout = None
        _host_group.cache_clear()
        _replica_group.cache_clear()
        # A gloo group joins its threads only when it is freed, and reference cycles in the models
        # keep groups alive. A thread that still runs when Python exits can abort the process.
        # The collector cannot see through an autograd graph, so one pass may expose more cycles.
        for _ in range(_MAX_COLLECTIONS):
            if not gc.collect():
                break


def new_graph() -> torch.cuda.CUDAGraph:
    """Create a CUDA graph that may capture collectives. It is reset before their groups end."""
    _graphs.add(graph := torch.cuda.CUDAGraph())
    return graph


@atexit.register
def _reset_graphs() -> None:
    """Reset all live graphs. NCCL hangs when it destroys a communicator that one has captured."""
    while _graphs:
        _graphs.pop().reset()


def _join() -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(device())
        machine.set_gpu_defaults()
    else:
        machine.refuse_unwanted_cpu()
        cpu_host.install()
    if size() > int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        interface = machine.choose_gloo_interface(new_store(), rank() == size() - 1)
        say(f"Gloo listens on {interface}.")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(
        backend,
        store=new_store(),  # An earlier `start` may have left keys in the job's store.
        rank=rank(),
        world_size=size(),
        timeout=machine.timeout(),
    )
    _host_group()


@functools.cache
def _job_store() -> dist.Store:
    if size() == 1:
        return dist.HashStore()
    return next(dist.rendezvous("env://", timeout=machine.timeout()))[0]


def device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if dist.is_initialized() and _layout is None:  # A user's script has set the device.
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def smallest_gpu_bytes() -> int | None:
    """Return the memory of the job's smallest GPU, so that all ranks plan alike. None on a CPU."""
    if not torch.cuda.is_available():
        return None
    return min(gather(torch.cuda.get_device_properties(device()).total_memory))


def size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if size() > 1 else 0


def data_parallel_rank() -> int:
    return parallel_state.get_data_parallel_rank()


def data_parallel_size() -> int:
    return parallel_state.get_data_parallel_world_size()


def is_replica_leader() -> bool:
    """Return true on the one rank of each data-parallel replica that holds its results."""
    return (
        parallel_state.get_tensor_model_parallel_rank() == 0
        and parallel_state.is_pipeline_last_stage()
    )


@functools.cache
def _host_group() -> dist.ProcessGroup:
    return new_host_group()


def new_host_group() -> dist.ProcessGroup:
    """Create a gloo group of all ranks, for host tensors. Every rank must call this."""
    return dist.new_group(backend="gloo", timeout=machine.timeout())


@functools.cache
def _replica_group(_: ParallelConfig) -> tuple[dist.ProcessGroup, int]:
    """Return a gloo group of this replica's ranks, and its leader's rank. Cached by layout."""
    places = gather((data_parallel_rank(), is_replica_leader()))
    partition = [
        [rank for rank, (replica, _) in enumerate(places) if replica == wanted]
        for wanted in range(data_parallel_size())
    ]
    timeout = machine.timeout()
    group = dist.new_subgroups_by_enumeration(partition, timeout, backend="gloo")[0]
    return group, places.index((data_parallel_rank(), True))


def replica_broadcast() -> Callable[[Any], Any]:
    """Return a function that broadcasts an object from a replica's leader to its other ranks.

    Every rank must call this, since it may create process groups.
    """
    if size() == data_parallel_size():
        return lambda value: value
    group, leader = _replica_group(_layout)

    def broadcast(value: Any) -> Any:
        values = [value]
        dist.broadcast_object_list(values, leader, group, torch.device("cpu"))
        return values[0]

    return broadcast


def subgroup(partition: list[list[int]]) -> dist.ProcessGroup:
    """Create a group for each list of ranks, and return this rank's. Every rank must call this."""
    return dist.new_subgroups_by_enumeration(partition, machine.timeout())[0]


def new_store() -> dist.Store:
    """Create an empty key-value store that all ranks share. Every rank must call this."""
    return named_store(str(next(_store_ids)))


def named_store(name: str) -> dist.Store:
    """Return the key-value store that all ranks share under `name`. It works before `start`."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"megatron_fp4/{attempt}/{name}", _job_store())


def barrier() -> None:
    """Wait on the host until every rank has called this."""
    if size() > 1:
        dist.barrier(_host_group())


def gather[T](value: T) -> list[T]:
    """All-gather a picklable `value`, and return the values in rank order."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value, group=_host_group())
    return values


def merge[T](items: dict[int, T]) -> list[T]:
    """All-gather the ranks' `items`, and return the values in the order of their keys."""
    merged = {index: item for part in gather(items) for index, item in part.items()}
    return [merged[index] for index in sorted(merged)]


def merge_arrays[T: np.generic](
    arrays: Mapping[int, NDArray[T]], dtype: type[T]
) -> list[NDArray[T]]:
    """Do what `merge` does for 1-D arrays, but send their bytes without pickling them."""
    merged = dict(arrays)
    lengths_by_rank = gather({key: len(array) for key, array in arrays.items()})
    for holder, lengths in enumerate(lengths_by_rank if size() > 1 else ()):
        if not lengths:
            continue
        flat = np.empty(sum(lengths.values()), dtype)
        if holder == rank():
            np.concatenate(list(arrays.values()), out=flat)
        dist.broadcast(torch.from_numpy(flat), holder, _host_group())
        merged.update(
            zip(lengths, np.split(flat, list(accumulate(lengths.values()))), strict=False)
        )
    return [merged[key] for key in sorted(merged)]


def maximum(*values: int) -> list[int]:
    """Return the maximum of each value over all ranks."""
    if size() == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.int64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=_host_group())
    return tensor.tolist()
