"""The choice of implementation for a device: the PyTorch reference, or one of two kernel paths."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum

import torch
from torch import Tensor


class KernelPath(Enum):
    REFERENCE = "PyTorch reference (float64 inside)"
    BF16_CORES = "Triton, FP4 unpacked onto BF16 tensor cores"
    FP4_CORES = "Triton, native FP4 tensor cores"


FP4_CAPABILITIES = ((10, 0), (10, 3), (12, 0))

_chosen: KernelPath | None = None


@functools.cache
def _best_path(device: torch.device) -> KernelPath:
    if device.type != "cuda":
        return KernelPath.REFERENCE
    if torch.cuda.get_device_capability(device) in FP4_CAPABILITIES:
        return KernelPath.FP4_CORES
    return KernelPath.BF16_CORES


def kernel_path(device: torch.device) -> KernelPath:
    return _chosen or _best_path(device)


def choose_path(path: KernelPath | None) -> None:
    """Use `path` on every device from now on. None restores each device's best path."""
    global _chosen
    _chosen = path


@contextmanager
def using_path(path: KernelPath) -> Iterator[None]:
    previous = _chosen
    choose_path(path)
    try:
        yield
    finally:
        choose_path(previous)


def uses_reference(tensor: Tensor) -> bool:
    return kernel_path(tensor.device) is KernelPath.REFERENCE


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 2  # For Triton's interpreter: so few that persistent kernels take several tiles.
    return torch.cuda.get_device_properties(device).multi_processor_count


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a small host tensor to `device` without synchronising with it."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
