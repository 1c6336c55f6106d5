"""Tensor descriptors for the copy engine (TMA), as quick to make as a launch.

Triton checks each new descriptor, which costs the host more than the launch does. So each kind is
made once, over no memory, and copied. The driver still refuses an address that is not aligned.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon.nvidia import hopper
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor


def tile_descriptor(tensor: Tensor, block: tuple[int, ...], layout: Any = None) -> Any:
    """For copies of a `block` of `tensor`. With a `layout` in shared memory, it is Gluon's."""
    blank = _blank_tiles(tensor.dtype, block, layout)
    return rebased(blank, base=tensor, shape=tensor.shape, strides=tensor.stride())


def ragged_descriptor(rows: Tensor, block: tuple[int, int]) -> TensorDescriptor:
    """For `load_ragged` and `store_ragged` on contiguous `rows`, whose other axes count as one."""
    assert rows.is_contiguous()
    return rebased(blank_ragged(rows.dtype, rows.shape[1:], block), base=rows)


def rebased(blank: Any, **fields: Any) -> Any:
    descriptor = object.__new__(type(blank))
    vars(descriptor).update(vars(blank), **fields)
    return descriptor


@functools.cache
def blank_ragged(dtype: torch.dtype, row: torch.Size, block: tuple[int, int]) -> TensorDescriptor:
    return create_ragged_descriptor(torch.empty(1, row.numel(), dtype=dtype, device="meta"), block)


@functools.cache
def _blank_tiles(dtype: torch.dtype, block: tuple[int, ...], layout: Any) -> Any:
    blank = torch.empty(block, dtype=dtype, device="meta")
    if layout is None:
        return TensorDescriptor.from_tensor(blank, list(block))
    return hopper.TensorDescriptor.from_tensor(blank, list(block), layout)
