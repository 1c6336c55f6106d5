"""The Hopper kernel for dQ, which also writes the `row_stats` that the dK/dV kernel reads."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from ...runtime import warp_groups as wg
from ...runtime.launch import quick_launch
from ..backward import LOG2_E
from .blocks import (
    BLOCK,
    WORKER_REGISTERS,
    WORKER_WARPS,
    allocate_block_ring,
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
    produce_key_blocks,
    produce_query_blocks,
    query_block_of,
    tile_of,
)

_STAGES = gl.constexpr(6)


@quick_launch
@gluon.jit(do_not_specialize=["tokens", "stats_stride", "num_tiles"])
def query_gradient(
    qkv: tma.tensor_descriptor, out: tma.tensor_descriptor, grad: tma.tensor_descriptor,
    qkv_grad: tma.tensor_descriptor, lse: gl.tensor, row_stats: gl.tensor,
    tokens: gl.int32, stats_stride: gl.int32, work: gl.tensor, num_tiles: gl.int32,
    KV_HEADS: gl.constexpr, Q_PER_KV: gl.constexpr, SCALE: gl.constexpr,
) -> None:  # fmt: skip
    """Reduction order: blocks of keys ascending, in FP32. Each consumer owns one query block."""
    schedule = Schedule(work, num_tiles, KV_HEADS, Q_PER_KV)
    ring, staging = allocate_block_ring(qkv, _STAGES), wg.allocate_blocks(qkv_grad, 2)
    stats = (lse, tokens, row_stats, stats_stride)
    gl.warp_specialize(
        [
            (_consumer, (ring, schedule, staging, qkv_grad, stats, SCALE, 0)),
            (_consumer, (ring, schedule, staging, qkv_grad, stats, SCALE, 1)),
            (_producer, (ring, schedule, qkv, out, grad)),
        ],
        WORKER_WARPS,
        WORKER_REGISTERS,
    )


@gluon.jit
def _producer(
    ring: wg.Ring, schedule: Schedule,
    qkv: tma.tensor_descriptor, out: tma.tensor_descriptor, grad: tma.tensor_descriptor,
) -> None:  # fmt: skip
    count = 0
    for round_ in range(num_rounds(schedule)):
        tile = tile_of(schedule, round_)
        count = produce_query_blocks(ring, count, schedule, tile, grad, 0)
        count = produce_query_blocks(ring, count, schedule, tile, out, 0)
        count = produce_query_blocks(ring, count, schedule, tile, qkv, 2)
        count = produce_key_blocks(ring, count, schedule, tile, qkv)


@gluon.jit
def _consumer(
    ring: wg.Ring, schedule: Schedule, staging: gl.shared_memory_descriptor,
    qkv_grad: tma.tensor_descriptor, stats: gl.tuple, SCALE: gl.constexpr, CONSUMER: gl.constexpr,
) -> None:  # fmt: skip
    D: gl.constexpr = qkv_grad.block_shape[3]
    lse, tokens, row_stats, stats_stride = stats
    count = 0
    for round_ in range(num_rounds(schedule)):
        tile = tile_of(schedule, round_)
        block, head = query_block_of(schedule, tile, CONSUMER)
        row = positions(block, 0)
        valid = row < tile.row_range.length
        row_lse = gl.load(lse + head * tokens + tile.row_range.start + row, valid, 0.0)
        out_grad = consume_block(ring, count, CONSUMER)
        delta = gl.sum(
            consume_block(ring, count + 1, CONSUMER).to(gl.float32) * out_grad.to(gl.float32), 1
        )
        delta = gl.convert_layout(delta, row.type.layout, True)
        q = consume_block(ring, count + 2, CONSUMER)
        count += 3
        for in_prefix_region in gl.static_range(2):
            target = row_stats + 2 * head * stats_stride + row
            target += (
                tile.bounds.prefix_stats_start if in_prefix_region else tile.bounds.stats_start
            )
            gl.store(target, row_lse, valid)
            gl.store(target + stats_stride, delta, valid)

        acc = gl.zeros((BLOCK, D), gl.float32, wg.mma_layout(D))
        diagonal = tile.bounds.prefix_length // BLOCK + block
        for masked in gl.static_range(2):
            for key_block in range(
                diagonal if masked else 0, tile.key_blocks if masked else diagonal
            ):
                wg.consumer_wait(ring, count)
                k, v = stage_block(ring, count, 0), stage_block(ring, count, 1)
                pending_scores = start_scores(q, k)
                pending_prob_grad = start_scores(out_grad, v)
                scores = warpgroup_mma_wait(1, (pending_scores,))
                probs = gl.exp2(scores * (SCALE * LOG2_E) - row_lse[:, None])
                if masked:
                    visible = positions(key_block, 1)[None, :] <= positions(diagonal, 0)[:, None]
                    probs = gl.where(visible, probs, 0.0)
                prob_grad, probs = warpgroup_mma_wait(0, (pending_prob_grad, probs))
                score_grad = probs * (prob_grad - delta[:, None])
                acc = warpgroup_mma_wait(0, start_accumulate(score_grad, k, acc))[0]
                wg.consumer_release(ring, count)
                count += 1
        wg.await_stores()
        qkv_head = query_block_of(schedule, tile, CONSUMER, 2)[1]
        store_result(
            qkv_grad, tile.row_range, block, qkv_head, staging.index(CONSUMER), acc * SCALE
        )
    wg.await_stores()
