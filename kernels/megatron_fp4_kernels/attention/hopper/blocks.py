"""Pipeline stages and wgmma helpers. A stage holds two blocks, each [BLOCK, D] of one head."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...runtime import warp_groups as wg
from ...runtime.sizes import KEY_BLOCK
from ..decode import DecodeJob

BLOCK = gl.constexpr(KEY_BLOCK)
# Warps, and registers a thread, of the second consumer and of the producer.
WORKER_WARPS, WORKER_REGISTERS = gl.constexpr((4, 1)), gl.constexpr((240, 24))


def block_descriptor(heads: Tensor) -> TensorDescriptor:
    """Return a TMA descriptor for [BLOCK, D] blocks of `heads` [tokens, ..., D] BF16."""
    return wg.row_range_descriptor(heads, KEY_BLOCK, heads.shape[-1])


@gluon.jit
def allocate_block_ring(like: tma.tensor_descriptor, STAGES: gl.constexpr) -> wg.Ring:
    return wg.allocate_ring(wg.allocate_blocks(like, 2 * STAGES), STAGES)


@gluon.jit
def produce_stage(
    ring: wg.Ring, count: gl.tensor, row_range: wg.RowRange, first: gl.tuple, second: gl.tuple,
    EXTRA_BYTES: gl.constexpr = 0,
) -> gl.tensor:  # fmt: skip
    """Start loading two blocks into the next stage once it is empty, and return the new count.

    `first` and `second` are each (descriptor, block index, head). EXTRA_BYTES are those of further
    loads that the caller starts on the same barrier.
    """
    full = wg.producer_acquire(ring, count)
    mbarrier.expect(full, 2 * first[0].block_type.nbytes + EXTRA_BYTES)
    for which in gl.static_range(2):
        source, block, head = second if which else first
        target = ring.buffers.index(2 * wg.stage_of(ring, count) + which)
        wg.load_block(source, row_range, block * BLOCK, head * target.shape[3], full, target)
    return count + 1


@gluon.jit
def stage_block(
    ring: wg.Ring, count: gl.tensor, WHICH: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Return the stage's first (0) or second (1) block, in shared memory."""
    return wg.as_2d(ring.buffers.index(2 * wg.stage_of(ring, count) + WHICH))


@gluon.jit
def consume_block(ring: wg.Ring, count: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    """Wait for a stage, load one of its blocks into registers as operand A, and release it."""
    wg.consumer_wait(ring, count)
    values = stage_block(ring, count, WHICH).load(wg.operand_a_layout(BLOCK))
    fence_async_shared()
    wg.consumer_release(ring, count)
    return values


@gluon.jit
def start_scores(left: gl.base_value, right: gl.shared_memory_descriptor) -> gl.base_value:
    """Start the asynchronous wgmma `left @ right.T` of two [BLOCK, D] blocks."""
    unused = gl.zeros((BLOCK, BLOCK), gl.float32, wg.mma_layout(BLOCK))
    return warpgroup_mma(left, right.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def start_accumulate(
    probs: gl.tensor, right: gl.shared_memory_descriptor, acc: gl.tensor
) -> tuple[gl.base_value, gl.tensor]:
    """Start the asynchronous wgmma `acc += probs @ right`, with `probs` rounded to BF16.

    Returns the pending accumulator and operand A. Pass both to `warpgroup_mma_wait`, which keeps
    the operand's registers alive until the wgmma is done.
    """
    left = gl.convert_layout(probs.to(gl.bfloat16), wg.operand_a_layout(acc.shape[1]), True)
    return warpgroup_mma(left, right, acc, is_async=True), left


@gluon.jit
def positions(block: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    """Return the positions of a block's tokens, in the layout of the scores' axis AXIS."""
    return block * BLOCK + gl.arange(0, BLOCK, gl.SliceLayout(1 - AXIS, wg.mma_layout(BLOCK)))


@gluon.jit
def store_result(
    target: tma.tensor_descriptor, row_range: wg.RowRange, block: gl.tensor, head: gl.tensor,
    staging: gl.shared_memory_descriptor, values: gl.tensor,
) -> None:  # fmt: skip
    """Round `values` [BLOCK, D] to BF16, and start a TMA store of them through `staging`."""
    wg.as_2d(staging).store(values.to(gl.bfloat16))
    wg.store_block(target, row_range, block * BLOCK, head * values.shape[1], staging)


@gluon.jit
def page_of(pages: gl.tensor, job: DecodeJob, first: gl.tensor, PAGE: gl.constexpr) -> gl.tensor:
    """Return the page that holds position `first` of a decode job, or 0 past the job's end."""
    return gl.load(pages + first // PAGE, first < job.end, 0)
