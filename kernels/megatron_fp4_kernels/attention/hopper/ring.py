"""The ring of shared memory through which the loading warp feeds both warpgroups.

A stage holds two blocks of [BLOCK, D]. Each side counts the stages it has passed, in `turn`.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices

from ...tiles import KEY_BLOCK

BLOCK = gl.constexpr(KEY_BLOCK)
# The first warpgroup is the kernel's own. These are the second one and the loader.
WORKER_WARPS, WORKER_REGISTERS = gl.constexpr((4, 1)), gl.constexpr((240, 24))
LAUNCH = {"num_warps": 4, "maxnreg": 168}


class Ring(NamedTuple):
    blocks: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


class Span(NamedTuple):
    """A sequence's tokens. Copies read zeros past its end, and write nothing there."""

    start: gl.tensor
    length: gl.tensor


def block_descriptor(heads: Tensor) -> TensorDescriptor:
    """For blocks of one head of `heads` [tokens, ..., D] BF16."""
    ragged = create_ragged_descriptor(heads.flatten(1), [KEY_BLOCK, heads.shape[-1]])
    layout = gl.NVMMASharedLayout.get_default_for(ragged.block_shape, gl.bfloat16)
    return TensorDescriptor(heads, ragged.shape, ragged.strides, ragged.block_shape, layout)


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def left_layout(columns: int) -> gl.DotOperandLayout:
    """Of the left operand, in registers, of a product with `columns`."""
    return gl.DotOperandLayout(0, product_layout(columns), 2)


@gluon.jit
def new_blocks(like: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.bfloat16, [COUNT] + like.block_shape, like.layout)  # noqa: RUF005


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def new_ring(like: tma.tensor_descriptor, STAGES: gl.constexpr) -> Ring:
    ring = Ring(new_blocks(like, 2 * STAGES), new_barriers(STAGES, 1), new_barriers(STAGES, 2))
    fence_async_shared()
    return ring


@gluon.jit
def matrix(block: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """Without the two leading axes that a ragged copy needs."""
    return block.reshape((BLOCK, block.shape[3]))


@gluon.jit
def stage_of(ring: Ring, turn: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The stage, and the parity of its barriers' phase."""
    STAGES: gl.constexpr = ring.filled.shape[0]
    turn = turn.to(gl.uint32)
    return (turn % STAGES).to(gl.int32), (turn // STAGES & 1).to(gl.int32)


@gluon.jit
def load_block(
    source: tma.tensor_descriptor, span: Span, block: gl.tensor, head: gl.tensor,
    barrier: gl.shared_memory_descriptor, target: gl.shared_memory_descriptor,
) -> None:  # fmt: skip
    at = to_ragged_indices(span.start, span.length, block * BLOCK)
    tma.async_copy_global_to_shared(
        source, [at[0], at[1], at[2], head * target.shape[3]], barrier, target
    )


@gluon.jit
def store_block(
    target: tma.tensor_descriptor, span: Span, block: gl.tensor, head: gl.tensor,
    staging: gl.shared_memory_descriptor, values: gl.tensor,
) -> None:  # fmt: skip
    """The copy is still under way afterwards: `tma.store_wait` before using `staging` again."""
    matrix(staging).store(values.to(gl.bfloat16))
    fence_async_shared()
    gl.thread_barrier()
    at = to_ragged_indices(span.start, span.length, block * BLOCK)
    tma.async_copy_shared_to_global(target, [at[0], at[1], at[2], head * values.shape[1]], staging)


@gluon.jit
def fill(
    ring: Ring, turn: gl.tensor, span: Span, first: gl.tuple, second: gl.tuple,
    MORE_BYTES: gl.constexpr = 0,
) -> gl.tensor:  # fmt: skip
    """Load two (descriptor, block, head) into the next stage, once it is empty."""
    stage, phase = stage_of(ring, turn)
    filled = ring.filled.index(stage)
    mbarrier.wait(ring.emptied.index(stage), phase ^ 1)
    mbarrier.expect(filled, 2 * first[0].block_type.nbytes + MORE_BYTES)
    load_block(first[0], span, first[1], first[2], filled, ring.blocks.index(2 * stage))
    load_block(second[0], span, second[1], second[2], filled, ring.blocks.index(2 * stage + 1))
    return turn + 1


@gluon.jit
def await_stage(ring: Ring, turn: gl.tensor) -> None:
    stage, phase = stage_of(ring, turn)
    mbarrier.wait(ring.filled.index(stage), phase)


@gluon.jit
def block_of(ring: Ring, turn: gl.tensor, WHICH: gl.constexpr) -> gl.shared_memory_descriptor:
    return matrix(ring.blocks.index(2 * stage_of(ring, turn)[0] + WHICH))


@gluon.jit
def release(ring: Ring, turn: gl.tensor) -> None:
    gl.thread_barrier()  # One thread arrives for all four warps.
    mbarrier.arrive(ring.emptied.index(stage_of(ring, turn)[0]))


@gluon.jit
def take(ring: Ring, turn: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    """Move one block of the next stage to registers, as the left operand of the scores."""
    await_stage(ring, turn)
    values = block_of(ring, turn, WHICH).load(left_layout(BLOCK))
    fence_async_shared()
    release(ring, turn)
    return values
