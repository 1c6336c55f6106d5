"""TMA tensor descriptors that are cheap to create on the host.

Triton validates each new descriptor, which takes longer than the launch itself. So each kind of
descriptor is built once as a template, on a meta tensor, and then copied with a new base. The
driver still rejects a misaligned address.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon.nvidia import hopper
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor


def tile_descriptor(tensor: Tensor, block: tuple[int, ...], layout: Any = None) -> Any:
    """Return a descriptor for `block`s of `tensor`. With a shared memory `layout`, Gluon's."""
    template = _tile_template(tensor.dtype, block, layout)
    return rebased(template, base=tensor, shape=tensor.shape, strides=tensor.stride())


def ragged_descriptor(rows: Tensor, block: tuple[int, int]) -> TensorDescriptor:
    """Return a descriptor for `load_ragged` and `store_ragged`.

    rows: [rows, ...], contiguous. Its trailing axes are flattened into columns.
    """
    assert rows.is_contiguous()
    return rebased(blank_ragged(rows.dtype, rows.shape[1:], block), base=rows)


def rebased(template: Any, **fields: Any) -> Any:
    """Copy a descriptor with some `fields` replaced, skipping Triton's validation."""
    descriptor = object.__new__(type(template))
    vars(descriptor).update(vars(template), **fields)
    return descriptor


@functools.cache
def blank_ragged(dtype: torch.dtype, row: torch.Size, block: tuple[int, int]) -> TensorDescriptor:
    return create_ragged_descriptor(torch.empty(1, row.numel(), dtype=dtype, device="meta"), block)


@functools.cache
def _tile_template(dtype: torch.dtype, block: tuple[int, ...], layout: Any) -> Any:
    template = torch.empty(block, dtype=dtype, device="meta")
    if layout is None:
        return TensorDescriptor.from_tensor(template, list(block))
    return hopper.TensorDescriptor.from_tensor(template, list(block), layout)
