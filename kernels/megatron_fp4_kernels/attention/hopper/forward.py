"""The Hopper forward over packed sequences, warp-specialised like FlashAttention-3.

It has the portable kernel's reduction order (`softmax.py`), and so gives the same bits.
"""

import math

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from ...runtime import warp_groups as wg
from ...runtime.launch import quick_launch
from ...runtime.sizes import KEY_BLOCK, KEY_SEGMENT
from ..sequences import Sequences
from ..softmax import EMPTY_MAX, merge_statistics, softmax_step
from .blocks import (
    BLOCK,
    WORKER_REGISTERS,
    WORKER_WARPS,
    allocate_block_ring,
    block_descriptor,
    consume_block,
    positions,
    stage_block,
    start_accumulate,
    start_scores,
    store_result,
)
from .tile_scheduler import (
    Schedule,
    num_rounds,
    plan_schedule,
    produce_key_blocks,
    produce_query_blocks,
    query_block_of,
    tile_of,
)

_STAGES = gl.constexpr(4)
_SEGMENT_BLOCKS = gl.constexpr(KEY_SEGMENT // KEY_BLOCK)


def attention_forward(qkv: Tensor, sequences: Sequences, scale: float, lse: Tensor) -> Tensor:
    """Return attention over packed `qkv`. Shapes are those of the portable `attention_forward`."""
    tokens, kv_heads, group_heads, head_dim = qkv.shape
    out = qkv.new_empty(tokens, kv_heads, group_heads - 2, head_dim)
    grid, schedule = plan_schedule(qkv, sequences)
    _packed_attention[grid](
        block_descriptor(qkv), block_descriptor(out), lse, tokens, *schedule,
        kv_heads, group_heads - 2, scale * math.log2(math.e), **wg.LAUNCH, enable_fp_fusion=False,
    )  # fmt: skip
    return out


@quick_launch
@gluon.jit(do_not_specialize=["tokens", "num_tiles"])
def _packed_attention(
    qkv: tma.tensor_descriptor, out: tma.tensor_descriptor, lse: gl.tensor,
    tokens: gl.int32, work: gl.tensor, num_tiles: gl.int32,
    KV_HEADS: gl.constexpr, Q_PER_KV: gl.constexpr, SCALE: gl.constexpr,
) -> None:  # fmt: skip
    """Reduction order: a segment's blocks ascending, then the segments ascending."""
    schedule = Schedule(work, num_tiles, KV_HEADS, Q_PER_KV)
    ring, staging = allocate_block_ring(qkv, _STAGES), wg.allocate_blocks(out, 2)
    # The accumulator of the finished segments is used once a segment, so it stays out of registers.
    merged = gl.allocate_shared_memory(
        gl.float32, [2, BLOCK, out.block_shape[3]], gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
    )
    gl.warp_specialize(
        [
            (_consumer, (ring, schedule, staging, merged, out, lse, tokens, SCALE, 0)),
            (_consumer, (ring, schedule, staging, merged, out, lse, tokens, SCALE, 1)),
            (_producer, (ring, schedule, qkv)),
        ],
        WORKER_WARPS,
        WORKER_REGISTERS,
    )


@gluon.jit
def _producer(ring: wg.Ring, schedule: Schedule, qkv: tma.tensor_descriptor) -> None:
    count = 0
    for round_ in range(num_rounds(schedule)):
        tile = tile_of(schedule, round_)
        count = produce_query_blocks(ring, count, schedule, tile, qkv)
        count = produce_key_blocks(ring, count, schedule, tile, qkv)


@gluon.jit
def _softmax(
    scores: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor, row_block: gl.tensor,
    key_block: gl.tensor, SCALE: gl.constexpr, MASKED: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:  # fmt: skip
    """Run `softmax_step` on one block of keys, under the causal mask if MASKED."""
    if MASKED:
        visible = positions(key_block, 1)[None, :] <= positions(row_block, 0)[:, None]
        scores = gl.where(visible, scores, -float("inf"))
    return softmax_step(row_max, row_sum, scores, SCALE)


@gluon.jit
def _merge(
    merged: gl.shared_memory_descriptor, merged_max: gl.tensor, merged_sum: gl.tensor,
    acc: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:  # fmt: skip
    """Merge the segment that has just ended into the earlier segments' state, and return it."""
    ROWS: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    row_max, row_sum, old_factor, new_factor = merge_statistics(
        merged_max, merged_sum, row_max, row_sum
    )
    before = merged.load(acc.type.layout) * gl.convert_layout(old_factor, ROWS, True)[:, None]
    return gl.fma(acc, gl.convert_layout(new_factor, ROWS, True)[:, None], before), row_max, row_sum


@gluon.jit
def _consumer(
    ring: wg.Ring, schedule: Schedule, staging: gl.shared_memory_descriptor,
    merged: gl.shared_memory_descriptor, out: tma.tensor_descriptor, lse: gl.tensor,
    tokens: gl.tensor, SCALE: gl.constexpr, CONSUMER: gl.constexpr,
) -> None:  # fmt: skip
    D: gl.constexpr = out.block_shape[3]
    ROWS: gl.constexpr = gl.SliceLayout(1, wg.mma_layout(BLOCK))
    OUT_ROWS: gl.constexpr = gl.SliceLayout(1, wg.mma_layout(D))
    count = 0
    for round_ in range(num_rounds(schedule)):
        tile = tile_of(schedule, round_)
        block, head = query_block_of(schedule, tile, CONSUMER)
        diagonal_block = tile.bounds.prefix_length // BLOCK + block
        q = consume_block(ring, count, CONSUMER)
        count += 1

        wg.consumer_wait(ring, count)
        scores, q = warpgroup_mma_wait(0, (start_scores(q, stage_block(ring, count, 0)), q))
        row_max = gl.full((BLOCK,), EMPTY_MAX, gl.float32, ROWS)
        merged_max, merged_sum = row_max, gl.zeros_like(row_max)
        probs, _, row_max, row_sum = _softmax(
            scores, row_max, gl.zeros_like(row_max), diagonal_block, 0, SCALE, True
        )
        acc = gl.zeros((BLOCK, D), gl.float32, wg.mma_layout(D))
        diagonal = gl.maximum(diagonal_block, 1)
        for masked in gl.static_range(2):
            # A block's softmax overlaps the previous block's `probs @ v`.
            for key_block in range(
                diagonal if masked else 1, tile.key_blocks if masked else diagonal
            ):
                wg.consumer_wait(ring, count + 1)
                pending_scores = start_scores(q, stage_block(ring, count + 1, 0))
                pending_acc, operand_a = start_accumulate(probs, stage_block(ring, count, 1), acc)
                scores = warpgroup_mma_wait(1, (pending_scores,))
                starts_segment = key_block % _SEGMENT_BLOCKS == 0
                last_max = row_max
                last_sum = row_sum
                row_max = gl.where(starts_segment, EMPTY_MAX, row_max)
                row_sum = gl.where(starts_segment, 0.0, row_sum)
                probs, rescale, row_max, row_sum = _softmax(
                    scores, row_max, row_sum, diagonal_block, key_block, SCALE, masked
                )
                acc, operand_a, probs = warpgroup_mma_wait(0, (pending_acc, operand_a, probs))
                wg.consumer_release(ring, count)
                count += 1
                if starts_segment:
                    if key_block > _SEGMENT_BLOCKS:
                        acc, last_max, last_sum = _merge(
                            merged.index(CONSUMER), merged_max, merged_sum, acc, last_max, last_sum
                        )
                    merged.index(CONSUMER).store(acc)
                    merged_max, merged_sum = last_max, last_sum
                # A new segment starts from zero. If it is fully masked, its `rescale` would be 1.
                rescale = gl.where(starts_segment, 0.0, rescale)
                acc *= gl.convert_layout(rescale, OUT_ROWS, True)[:, None]
        acc = warpgroup_mma_wait(0, start_accumulate(probs, stage_block(ring, count, 1), acc))[0]
        wg.consumer_release(ring, count)
        count += 1
        if tile.key_blocks > _SEGMENT_BLOCKS:
            acc, row_max, row_sum = _merge(
                merged.index(CONSUMER), merged_max, merged_sum, acc, row_max, row_sum
            )

        wg.await_stores()
        acc *= gl.convert_layout(1.0 / row_sum, OUT_ROWS, True)[:, None]
        store_result(out, tile.row_range, block, head, staging.index(CONSUMER), acc)
        row = positions(block, 0)
        target = lse + head * tokens + tile.row_range.start + row
        gl.store(target, row_max + gl.log2(row_sum), row < tile.row_range.length)
    wg.await_stores()
