"""Let Megatron run on a machine with no GPU.

Megatron asks for CUDA devices, streams, events and pinned memory unconditionally. These patches
give it CPU equivalents. They would be unnecessary if Megatron took its device from its config.
"""

import collections
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

_CPU = torch.device("cpu")


class _CPUStreamOrEvent:
    """Stands in for a CUDA stream or event. CPU work is synchronous, so waiting does nothing."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def _nothing(self, *_: Any) -> None: ...

    def record(self, *_: Any) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end: "_CPUStreamOrEvent") -> float:
        return 1e3 * (end._seconds - self._seconds)

    synchronize = wait = wait_event = wait_stream = _nothing


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wrap a tensor factory so that it ignores `pin_memory` and maps "cuda" to the CPU."""

    @functools.wraps(factory)
    def create(*args: Any, **options: Any) -> torch.Tensor:
        options.pop("pin_memory", None)
        if options.get("device") == "cuda":
            options["device"] = _CPU
        return factory(*args, **options)

    return create


def _cuda_type_for_optimizer(real_type: Callable[..., Any]) -> Callable[..., Any]:
    def tensor_type(tensor: torch.Tensor, *args: Any, **options: Any) -> Any:
        # Megatron's optimizers recognise dtypes by names such as "torch.cuda.FloatTensor".
        result = real_type(tensor, *args, **options)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if isinstance(result, str) and caller.startswith("megatron.core.optimizer"):
            return result.replace("torch.", "torch.cuda.")
        return result

    return tensor_type


@functools.cache
def install() -> None:
    """Apply the patches, once for the process."""
    # Import before patching: Megatron's annotations need the real Stream and Event classes.
    from megatron.core.inference import communication_utils
    from megatron.core.tensor_parallel import random

    # `with torch.device` caches torch's factory functions at first use. It must see the real ones.
    with torch.device("meta"):
        torch.empty(0)

    def rng_state(*_: Any, **__: Any) -> torch.Tensor:
        return torch.zeros(1, dtype=torch.uint8)  # There is no dropout to replay.

    patches: list[tuple[object, str, object]] = [
        (torch.cuda, "current_device", lambda: _CPU),
        (torch.cuda, "Stream", _CPUStreamOrEvent),
        (torch.cuda, "Event", _CPUStreamOrEvent),
        (torch.cuda, "current_stream", _CPUStreamOrEvent),
        (torch.cuda, "synchronize", lambda *_: None),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch.cuda, "memory_stats", lambda *_: collections.defaultdict(int)),
        (torch.cuda, "get_rng_state", rng_state),
        (random, "_get_cuda_rng_state", rng_state),
        (random, "_set_cuda_rng_state", lambda *_, **__: None),
        (communication_utils, "_is_cuda", lambda tensor: None),
        (torch.Tensor, "cuda", lambda tensor, *_, **__: tensor),
        (torch.Tensor, "pin_memory", lambda tensor, *_, **__: tensor),
        (torch.Tensor, "type", _cuda_type_for_optimizer(torch.Tensor.type)),
    ]
    factories = ("empty", "empty_like", "full", "tensor", "zeros")
    patches += [(torch, name, _on_cpu(getattr(torch, name))) for name in factories]
    for owner, name, replacement in patches:
        setattr(owner, name, replacement)
