"""Suggest config changes when memory runs short, in a plan or in a run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from megatron_fp4.config.schema import Config
from megatron_fp4.errors import UserError

Phase = Literal["loading", "rollout", "reference", "update", "host"]
SUGGESTED_RANK = 16

# torch, CUDA, NCCL, cuBLAS and Triton all raise a RuntimeError, each with a different message.
_DEVICE_OOM = re.compile(r"out of memory|_STATUS_ALLOC_FAILED|Failed to CUDA calloc")
_HOST_OOM = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory")


def advice(phase: Phase, config: Config) -> str:
    """Return a sentence of changes that reduce `phase`'s memory and are not yet in `config`."""
    offload = [] if config.optim.offload else ["optim.offload=true"]
    recompute = {False: ["learner.recompute=auto"], "auto": ["learner.recompute=true"], True: []}
    more_ranks = "more ranks with a larger parallel.ep or parallel.pp"
    lora = "a smaller lora.rank" if config.lora.rank else f"lora.rank={SUGGESTED_RANK}"
    changes = {
        "loading": [*offload, lora, more_ranks],
        "rollout": [
            "a smaller rollout.kv_cache_gb or rollout.max_batch_tokens",
            *(["a larger rollout.ep"] if config.parallel.ep > (config.rollout.ep or 1) else []),
            *offload,
        ],
        "reference": ["reference.recipe=nvfp4-w4a16", *offload, more_ranks],
        "update": [
            *recompute[config.learner.recompute],
            *offload,
            "a smaller learner.micro_batch_tokens",
            "a larger parallel.tp",
            more_ranks,
        ],
        "host": [*(["optim.offload=false"] if config.optim.offload else []), "more nodes"],
    }
    return f"Try {', or '.join(changes[phase])}."


@contextmanager
def explaining_out_of_memory(phase: Phase, config: Config) -> Iterator[None]:
    """Turn any library's out-of-memory error into a `UserError` that names `phase` and a remedy."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        is_host = isinstance(error, MemoryError) or _HOST_OOM.search(str(error))
        if not (is_host or _DEVICE_OOM.search(str(error))):
            raise
        loading = {"loading": "while loading the model", "reference": "for the reference model"}
        during = loading.get(phase, f"in the {phase}")
        request = re.search(r"to allocate [\d.]+ \w+", str(error))
        raise UserError(
            f"The {'host' if is_host else 'GPU'} ran out of memory {during}"
            f"{f' (it tried {request[0]})' if request else ''}. "
            f"{advice('host' if is_host else phase, config)} "
            "`megatron-fp4 plan --search` lists the settings that fit."
        ) from error
