"""The producer-consumer pipeline of the warp-specialised Gluon kernels for sm_90.

A program has one producer and two consumer warpgroups. The producer loads tiles into a ring buffer
of stages in shared memory. Both consumers read every stage at their own pace, so one's GEMM
overlaps the other's arithmetic, which plain Triton cannot express. Each side keeps a `count` of the
stages that it has passed, from which follow the stage's index and its barrier's phase.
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
from .triton_compat import thread_barrier, tma_add, tma_load, tma_store

# `num_warps` counts the first consumer alone. All three warpgroups start with 168 registers a
# thread, and `warp_specialize` redistributes them.
LAUNCH = {"num_warps": 4, "maxnreg": 168}
UNSWIZZLED = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32)


class Ring(NamedTuple):
    """A ring buffer of pipeline stages in shared memory.

    buffers: the stages' data, in any structure that the kernel chooses.
    full, empty: one mbarrier for each stage. The producer signals `full`, and consumers `empty`.
    """

    buffers: gl.base_value
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class RowRange(NamedTuple):
    """A range of a tensor's rows. TMA loads give zeros past its end, and stores skip those rows."""

    start: gl.tensor
    length: gl.tensor


def row_range_descriptor(rows: Tensor, height: int, width: int) -> TensorDescriptor:
    """Return a TMA descriptor for [height, width] blocks within any `RowRange` of `rows`.

    rows: [rows, ...] BF16 or int32, contiguous. Its trailing axes are flattened into columns.
    """
    assert rows.is_contiguous()
    return rebased(_blank_descriptor(rows.dtype, rows.shape[1:], height, width), base=rows)


@functools.cache
def _blank_descriptor(
    dtype: torch.dtype, row: torch.Size, height: int, width: int
) -> TensorDescriptor:
    ragged = blank_ragged(dtype, row, (height, width))
    element = {torch.bfloat16: gl.bfloat16, torch.int32: gl.int32}[dtype]
    layout = gl.NVMMASharedLayout.get_default_for(ragged.block_shape, element)
    return TensorDescriptor(ragged.base, ragged.shape, ragged.strides, ragged.block_shape, layout)


@gluon.constexpr_function
def mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    """Return the register layout of a [64, columns] wgmma accumulator."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def operand_a_layout(columns: int) -> gl.DotOperandLayout:
    """Return the register layout of operand A, for a wgmma with a [64, columns] accumulator."""
    return gl.DotOperandLayout(0, mma_layout(columns), 2)


@gluon.jit
def allocate_blocks(
    like: tma.tensor_descriptor, COUNT: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Allocate shared memory for COUNT blocks of the descriptor `like`."""
    return gl.allocate_shared_memory(like.dtype, [COUNT] + like.block_shape, like.layout)  # noqa: RUF005


@gluon.jit
def as_2d(block: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """View a block without the two leading axes of size 1 that a ragged TMA descriptor adds."""
    return block.reshape((block.shape[2], block.shape[3]))


@gluon.jit
def load_block(
    source: tma.tensor_descriptor, row_range: RowRange, row: gl.tensor, column: gl.tensor,
    barrier: gl.shared_memory_descriptor, block: gl.shared_memory_descriptor,
) -> None:  # fmt: skip
    """Start a TMA load at (row, column) of `row_range`, which signals `barrier` when done."""
    at = to_ragged_indices(row_range.start, row_range.length, row)
    tma_load(source, [at[0], at[1], at[2], column], barrier, block)


@gluon.jit
def store_block(
    target: tma.tensor_descriptor, row_range: RowRange, row: gl.tensor, column: gl.tensor,
    block: gl.shared_memory_descriptor,
) -> None:  # fmt: skip
    """Start a TMA store of a `block` that this warpgroup has just written. See `await_stores`."""
    fence_async_shared()
    thread_barrier()
    at = to_ragged_indices(row_range.start, row_range.length, row)
    tma_store(target, [at[0], at[1], at[2], column], block)


@gluon.jit
def add_block(
    target: tma.tensor_descriptor, row_range: RowRange, row: gl.tensor, column: gl.tensor,
    block: gl.shared_memory_descriptor,
) -> None:  # fmt: skip
    """Like `store_block`, but add `block` to what `target` holds, atomically."""
    fence_async_shared()
    thread_barrier()
    at = to_ragged_indices(row_range.start, row_range.length, row)
    tma_add(target, [at[0], at[1], at[2], column], block)


@gluon.jit
def await_stores() -> None:
    """Wait for pending TMA stores. Call this before reusing their blocks, and before exiting."""
    tma.store_wait(0)
    thread_barrier()


@gluon.jit
def _new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def allocate_ring(
    buffers: gl.base_value, STAGES: gl.constexpr, ARRIVALS: gl.constexpr = 1,
    CONSUMERS: gl.constexpr = 2,
) -> Ring:  # fmt: skip
    """Allocate a ring's barriers. A stage is full after ARRIVALS arrivals and its TMA bytes."""
    ring = Ring(buffers, _new_barriers(STAGES, ARRIVALS), _new_barriers(STAGES, CONSUMERS))
    fence_async_shared()
    return ring


@gluon.jit
def stage_of(ring: Ring, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def _phase_of(ring: Ring, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) // ring.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def producer_acquire(ring: Ring, count: gl.tensor) -> gl.shared_memory_descriptor:
    """Wait until the stage is empty, and return the barrier that its loads must signal."""
    mbarrier.wait(ring.empty.index(stage_of(ring, count)), _phase_of(ring, count) ^ 1)
    return ring.full.index(stage_of(ring, count))


@gluon.jit
def consumer_wait(ring: Ring, count: gl.tensor) -> None:
    """Wait until the producer has filled the stage."""
    mbarrier.wait(ring.full.index(stage_of(ring, count)), _phase_of(ring, count))


@gluon.jit
def consumer_release(ring: Ring, count: gl.tensor, predicate: gl.tensor = True) -> None:
    """Hand the stage back to the producer, if `predicate` holds."""
    thread_barrier()  # One thread arrives for all four warps.
    mbarrier.arrive(ring.empty.index(stage_of(ring, count)), pred=predicate)
