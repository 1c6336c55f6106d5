"""What the Gluon kernels for sm_90 share. A program is a loader and two warpgroups that compute.

The loader fills a ring of stages in shared memory. Both warpgroups read every stage, each at its
own pace, so one's GEMM covers the other's arithmetic. Plain Triton cannot say that. Each side
counts the stages that it has passed, in `turn`.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import to_ragged_indices

from .descriptors import blank_ragged, rebased
from .triton_compat import thread_barrier, tma_load, tma_store

# The kernel's own warps are the first warpgroup. Three of them start with equal registers.
LAUNCH = {"num_warps": 4, "maxnreg": 168}
UNSWIZZLED = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32)


class Ring(NamedTuple):
    """`buffers` is whatever the kernel keeps in its stages."""

    buffers: gl.base_value
    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


class Span(NamedTuple):
    """Some rows of a tensor. Copies read zeros past their end, and write nothing there."""

    start: gl.tensor
    length: gl.tensor


def span_descriptor(rows: Tensor, height: int, width: int) -> TensorDescriptor:
    """For copies of blocks within a Span of `rows` BF16, whose other axes count as one."""
    assert rows.is_contiguous()
    return rebased(_blank_descriptor(rows.shape[1:], height, width), base=rows)


@functools.cache
def _blank_descriptor(row: torch.Size, height: int, width: int) -> TensorDescriptor:
    ragged = blank_ragged(torch.bfloat16, row, (height, width))
    layout = gl.NVMMASharedLayout.get_default_for(ragged.block_shape, gl.bfloat16)
    return TensorDescriptor(ragged.base, ragged.shape, ragged.strides, ragged.block_shape, layout)


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def left_layout(columns: int) -> gl.DotOperandLayout:
    """Of the left operand, in registers, of a product with `columns`."""
    return gl.DotOperandLayout(0, product_layout(columns), 2)


@gluon.jit
def new_blocks(like: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(like.dtype, [COUNT] + like.block_shape, like.layout)  # noqa: RUF005


@gluon.jit
def matrix_of(block: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """Without the two leading axes that a Span's copies need."""
    return block.reshape((block.shape[2], block.shape[3]))


@gluon.jit
def load_block(
    source: tma.tensor_descriptor, span: Span, row: gl.tensor, column: gl.tensor,
    barrier: gl.shared_memory_descriptor, block: gl.shared_memory_descriptor,
) -> None:  # fmt: skip
    at = to_ragged_indices(span.start, span.length, row)
    tma_load(source, [at[0], at[1], at[2], column], barrier, block)


@gluon.jit
def store_block(
    target: tma.tensor_descriptor, span: Span, row: gl.tensor, column: gl.tensor,
    block: gl.shared_memory_descriptor,
) -> None:  # fmt: skip
    """Start to copy a `block` that this warpgroup has just written. See `await_stores`."""
    fence_async_shared()
    thread_barrier()
    at = to_ragged_indices(span.start, span.length, row)
    tma_store(target, [at[0], at[1], at[2], column], block)


@gluon.jit
def await_stores() -> None:
    """Call this before writing a stored block again, and before the program ends."""
    tma.store_wait(0)
    thread_barrier()


@gluon.jit
def _new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def new_ring(buffers: gl.base_value, STAGES: gl.constexpr, ARRIVALS: gl.constexpr = 1) -> Ring:
    """A stage is filled after ARRIVALS from the loader, and the bytes that it announced."""
    ring = Ring(buffers, _new_barriers(STAGES, ARRIVALS), _new_barriers(STAGES, 2))
    fence_async_shared()
    return ring


@gluon.jit
def stage_of(ring: Ring, turn: gl.tensor) -> gl.tensor:
    return (turn.to(gl.uint32) % ring.filled.shape[0]).to(gl.int32)


@gluon.jit
def _phase_of(ring: Ring, turn: gl.tensor) -> gl.tensor:
    return (turn.to(gl.uint32) // ring.filled.shape[0] & 1).to(gl.int32)


@gluon.jit
def await_room(ring: Ring, turn: gl.tensor) -> gl.shared_memory_descriptor:
    """For the loader. Returns the barrier at which its copies must arrive."""
    mbarrier.wait(ring.emptied.index(stage_of(ring, turn)), _phase_of(ring, turn) ^ 1)
    return ring.filled.index(stage_of(ring, turn))


@gluon.jit
def await_stage(ring: Ring, turn: gl.tensor) -> None:
    mbarrier.wait(ring.filled.index(stage_of(ring, turn)), _phase_of(ring, turn))


@gluon.jit
def release(ring: Ring, turn: gl.tensor, now: gl.tensor = True) -> None:
    thread_barrier()  # One thread arrives for all four warps.
    mbarrier.arrive(ring.emptied.index(stage_of(ring, turn)), pred=now)
