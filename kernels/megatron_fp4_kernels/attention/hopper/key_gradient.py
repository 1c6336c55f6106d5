"""The Hopper kernel for dK and dV. Each consumer owns a block of keys, and streams the queries.

Queries are taken from last to first, so that all programs read the same ones at about one time.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from ...runtime import warp_groups as wg
from ...runtime.launch import quick_launch
from ...runtime.triton_compat import tma_load
from ..backward import LOG2_E
from ..sequences import read_work_tile
from .blocks import (
    BLOCK,
    WORKER_REGISTERS,
    WORKER_WARPS,
    allocate_block_ring,
    positions,
    produce_stage,
    stage_block,
    start_accumulate,
    start_scores,
    store_result,
)

_STAGES = gl.constexpr(4)


class _KeyTile(NamedTuple):
    """Two blocks of keys, and the `heads` query heads from `first_query` on that this split takes.

    `row_range` is the keys' sequence. `queries` starts at the same token, and for a shared prefix
    it extends over the sequences that continue it. A step is one block of one query head.
    """

    row_range: wg.RowRange
    queries: wg.RowRange
    kv_head: gl.tensor
    first_block: gl.tensor
    first_query: gl.tensor
    heads: gl.tensor
    steps: gl.tensor


@quick_launch
@gluon.jit(do_not_specialize=["splits", "target_heads"])
def key_value_gradient(
    qkv: tma.tensor_descriptor, grad: tma.tensor_descriptor, row_stats: tma.tensor_descriptor,
    target: tma.tensor_descriptor, work: gl.tensor,
    splits: gl.int32, target_heads: gl.int32,
    KV_HEADS: gl.constexpr, Q_PER_KV: gl.constexpr, SCALE: gl.constexpr,
) -> None:  # fmt: skip
    """Compute one split's part of dK and dV, for two blocks of keys.

    `target` is [tokens, KV heads * splits, target_heads, D] BF16, whose last two heads receive dK
    and dV. Reduction order: blocks of tokens descending, and in each block the split's query heads
    ascending, in FP32.
    """
    _, tile_index, bounds = read_work_tile(work, gl.program_id(0) // (KV_HEADS * splits))
    split, heads = gl.program_id(0) % (KV_HEADS * splits), Q_PER_KV // splits
    row_range = wg.RowRange(bounds.start, bounds.length)
    queries = wg.RowRange(bounds.start, bounds.query_length)
    steps = (gl.cdiv(bounds.query_length, BLOCK) - 2 * tile_index) * heads
    tile = _KeyTile(
        row_range, queries, split // splits, 2 * tile_index, split % splits * heads, heads, steps
    )

    kv, ring = allocate_block_ring(qkv, 2), allocate_block_ring(qkv, _STAGES)
    stats = gl.allocate_shared_memory(gl.float32, [2 * _STAGES, 1, BLOCK], row_stats.layout)
    key_head = (split + 1) * target_heads - 2
    gl.warp_specialize(
        [
            (_consumer, (kv, ring, stats, tile, target, key_head, SCALE, 0)),
            (_consumer, (kv, ring, stats, tile, target, key_head, SCALE, 1)),
            (
                _producer,
                (kv, ring, stats, tile, qkv, grad, row_stats, bounds.stats_start, Q_PER_KV),
            ),
        ],
        WORKER_WARPS,
        WORKER_REGISTERS,
    )


@gluon.jit
def _query_block(tile: _KeyTile, step: gl.tensor) -> gl.tensor:
    return tile.first_block + (tile.steps - 1 - step) // tile.heads


@gluon.jit
def _producer(
    kv: wg.Ring, ring: wg.Ring, stats: gl.shared_memory_descriptor, tile: _KeyTile,
    qkv: tma.tensor_descriptor, grad: tma.tensor_descriptor, row_stats: tma.tensor_descriptor,
    stats_start: gl.tensor, Q_PER_KV: gl.constexpr,
) -> None:  # fmt: skip
    key = tile.kv_head * (Q_PER_KV + 2) + Q_PER_KV
    for consumer in range(2):
        block = tile.first_block + consumer
        produce_stage(kv, consumer, tile.row_range, (qkv, block, key), (qkv, block, key + 1))
    for step in range(tile.steps):
        block = _query_block(tile, step)
        head = tile.kv_head * Q_PER_KV + tile.first_query + step % tile.heads
        q, out_grad = (qkv, block, head + 2 * tile.kv_head), (grad, block, head)
        produce_stage(ring, step, tile.queries, q, out_grad, 2 * row_stats.block_type.nbytes)
        stage = wg.stage_of(ring, step)
        for which in gl.static_range(2):
            tma_load(
                row_stats, [2 * head + which, stats_start + block * BLOCK],
                ring.full.index(stage), stats.index(2 * stage + which),
            )  # fmt: skip


@gluon.jit
def _consumer(
    kv: wg.Ring, ring: wg.Ring, stats: gl.shared_memory_descriptor, tile: _KeyTile,
    target: tma.tensor_descriptor, key_head: gl.tensor, SCALE: gl.constexpr, CONSUMER: gl.constexpr,
) -> None:  # fmt: skip
    D: gl.constexpr = target.block_shape[3]
    consumer, block = gl.to_tensor(CONSUMER), tile.first_block + CONSUMER
    k_acc = gl.zeros((BLOCK, D), gl.float32, wg.mma_layout(D))
    v_acc = gl.zeros((BLOCK, D), gl.float32, wg.mma_layout(D))
    wg.consumer_wait(kv, consumer)
    k, v = stage_block(kv, consumer, 0), stage_block(kv, consumer, 1)
    diagonal = gl.maximum(tile.steps - (CONSUMER + 1) * tile.heads, 0)
    for masked in gl.static_range(2):
        for step in range(diagonal if masked else 0, tile.steps if masked else diagonal):
            wg.consumer_wait(ring, step)
            q, out_grad = stage_block(ring, step, 0), stage_block(ring, step, 1)
            pending_scores = start_scores(k, q)
            pending_prob_grad = start_scores(v, out_grad)
            stage = wg.stage_of(ring, step)
            row_lse = stats.index(2 * stage).load(wg.mma_layout(BLOCK))
            scores = warpgroup_mma_wait(1, (pending_scores,))
            probs = gl.exp2(scores * (SCALE * LOG2_E) - row_lse)
            if masked:
                columns = positions(_query_block(tile, step), 1)
                probs = gl.where(positions(block, 0)[:, None] <= columns[None, :], probs, 0.0)
            delta = stats.index(2 * stage + 1).load(wg.mma_layout(BLOCK))
            pending_v = start_accumulate(probs, out_grad, v_acc)
            prob_grad = warpgroup_mma_wait(1, (pending_prob_grad,))
            pending_k = start_accumulate(probs * (prob_grad - delta), q, k_acc)
            done = warpgroup_mma_wait(0, pending_v + pending_k)
            v_acc, k_acc = done[0], done[2]
            wg.consumer_release(ring, step)
    store_result(
        target, tile.row_range, block, key_head, kv.buffers.index(2 * CONSUMER), k_acc * SCALE
    )
    store_result(
        target, tile.row_range, block, key_head + 1, kv.buffers.index(2 * CONSUMER + 1), v_acc
    )
    wg.await_stores()
