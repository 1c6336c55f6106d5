"""The Hopper kernel for dQ, dK and dV, which computes each block of scores once.

A program owns two blocks of keys, and streams the queries past them. Each consumer takes one block,
keeps its dK and dV in registers, and puts the scores' gradient dS in shared memory. It then
computes half of dQ's columns from both consumers' dS, and adds them to the integer sums of
`fixed_point.py`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...runtime import warp_groups as wg
from ...runtime.launch import quick_launch
from ...runtime.triton_compat import thread_barrier, tma_load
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
from .fixed_point import STATS, column_factors, interleave

_STAGES, _SCORE_STAGES = gl.constexpr(3), gl.constexpr(2)
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_SCORES = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))


class _KeyTile(NamedTuple):
    """Two blocks of keys, and the `heads` query heads from `first_head` on that this split takes.

    `row_range` is the keys' sequence. `queries` starts at the same token, and for a shared prefix
    it extends over the sequences that continue it. A step is one block of one query head.
    """

    row_range: wg.RowRange
    queries: wg.RowRange
    stats_start: gl.tensor
    kv_head: gl.tensor
    first_block: gl.tensor
    first_head: gl.tensor
    heads: gl.tensor
    steps: gl.tensor


class _Shared(NamedTuple):
    """The shared memory through which the warpgroups work together.

    kv: a stage for each block of keys and values, which is loaded once.
    queries, stats: a step's Q and dO, and its rows of `row_stats`.
    score_grads: a step's transposed dS, one [keys, queries] block for each block of keys.
    factors: the column factors of the fixed-point sums.
    staging: each consumer's part of dQ, on its way to the sums.
    """

    kv: wg.Ring
    queries: wg.Ring
    stats: gl.shared_memory_descriptor
    score_grads: wg.Ring
    factors: gl.shared_memory_descriptor
    staging: gl.shared_memory_descriptor


@quick_launch
@gluon.jit(do_not_specialize=["splits"])
def attention_gradients(
    qkv: tma.tensor_descriptor, grad: tma.tensor_descriptor, row_stats: tma.tensor_descriptor,
    sums: tma.tensor_descriptor, maxima: gl.tensor, partials: tma.tensor_descriptor,
    programs: gl.tensor, splits: gl.int32,
    KV_HEADS: gl.constexpr, Q_PER_KV: gl.constexpr, SCALE: gl.constexpr,
) -> None:  # fmt: skip
    """Compute one split's part of the gradients, for two blocks of keys.

    `partials` [tokens, KV heads * splits, 2, D] BF16 receives dK and dV. Their reduction order:
    blocks of tokens descending, and in each block the split's query heads ascending, in FP32. That
    of dQ: these keys ascending in FP32, and then any order in int32.
    """
    D: gl.constexpr = partials.block_shape[3]
    split, tile_index, bounds = read_work_tile(programs, gl.program_id(0))
    heads = Q_PER_KV // splits
    tile = _KeyTile(
        wg.RowRange(bounds.start, bounds.length), wg.RowRange(bounds.start, bounds.query_length),
        bounds.stats_start, split // splits, 2 * tile_index, split * heads, heads.to(gl.uint32),
        (gl.cdiv(bounds.query_length, BLOCK) - 2 * tile_index) * heads,
    )  # fmt: skip
    maxima += (bounds.group * KV_HEADS + tile.kv_head) * (D + 1)
    factors = column_factors(maxima, gl.arange(0, D, gl.BlockedLayout([1], [32], [4], [0])), D)

    score_grads = gl.allocate_shared_memory(gl.bfloat16, [2 * _SCORE_STAGES, BLOCK, BLOCK], _SCORES)
    shared = _Shared(
        allocate_block_ring(qkv, 2),
        allocate_block_ring(qkv, _STAGES),
        gl.allocate_shared_memory(gl.float32, [STATS * _STAGES, 1, BLOCK], row_stats.layout),
        wg.allocate_ring(score_grads, _SCORE_STAGES, ARRIVALS=2),
        gl.allocate_shared_memory(gl.bfloat16, [D], _FLAT, factors),
        wg.allocate_blocks(sums, 2),
    )
    gl.warp_specialize(
        [
            (_consumer, (shared, tile, sums, partials, 2 * split, SCALE, 0)),
            (_consumer, (shared, tile, sums, partials, 2 * split, SCALE, 1)),
            (_producer, (shared, tile, qkv, grad, row_stats, Q_PER_KV)),
        ],
        WORKER_WARPS,
        WORKER_REGISTERS,
    )


@gluon.jit
def _query_block(tile: _KeyTile, step: gl.tensor) -> gl.tensor:
    return tile.first_block + ((tile.steps - 1 - step).to(gl.uint32) // tile.heads).to(gl.int32)


@gluon.jit
def _query_head(tile: _KeyTile, step: gl.tensor) -> gl.tensor:
    return tile.first_head + (step.to(gl.uint32) % tile.heads).to(gl.int32)


@gluon.jit
def _stat(shared: _Shared, step: gl.tensor, WHICH: gl.constexpr) -> gl.shared_memory_descriptor:
    return shared.stats.index(STATS * wg.stage_of(shared.queries, step) + WHICH)


@gluon.jit
def _score_grad(
    shared: _Shared, step: gl.tensor, WHICH: gl.constexpr
) -> gl.shared_memory_descriptor:
    return shared.score_grads.buffers.index(2 * wg.stage_of(shared.score_grads, step) + WHICH)


@gluon.jit
def _kv_block(
    shared: _Shared, step: gl.tensor, BLOCK_INDEX: gl.constexpr, WHICH: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Return a block's keys (0) or values (1).

    `step >> 30` is zero, but the compiler cannot tell. It would otherwise compute 24 wgmma
    descriptors before the loop, and spill registers to keep them.
    """
    return stage_block(shared.kv, BLOCK_INDEX + (step >> 30), WHICH)


@gluon.jit
def _is_visible(blocks_ahead: gl.tensor) -> gl.tensor:
    """Return the causal mask, [keys, queries], for keys that are `blocks_ahead` of the queries."""
    keys, queries = positions(blocks_ahead, 0)[:, None], positions(0, 1)[None, :]
    # Only these bits of a column differ between threads. The rest are constants, not registers.
    by_thread = queries & 0b110
    return keys - by_thread <= queries ^ by_thread


@gluon.jit
def _producer(
    shared: _Shared, tile: _KeyTile, qkv: tma.tensor_descriptor, grad: tma.tensor_descriptor,
    row_stats: tma.tensor_descriptor, Q_PER_KV: gl.constexpr,
) -> None:  # fmt: skip
    ring, key = shared.queries, tile.kv_head * (Q_PER_KV + 2) + Q_PER_KV
    for consumer in range(2):
        block = tile.first_block + consumer
        produce_stage(shared.kv, consumer, tile.row_range, (qkv, block, key), (qkv, block, key + 1))
    for step in range(tile.steps):
        block, head = _query_block(tile, step), _query_head(tile, step)
        q, out_grad = (qkv, block, head + 2 * tile.kv_head), (grad, block, head)
        produce_stage(ring, step, tile.queries, q, out_grad, STATS * row_stats.block_type.nbytes)
        for which in gl.static_range(STATS):
            tma_load(
                row_stats, [STATS * head + which, tile.stats_start + block * BLOCK],
                ring.full.index(wg.stage_of(ring, step)), _stat(shared, step, which),
            )  # fmt: skip


@gluon.jit
def _consumer(
    shared: _Shared, tile: _KeyTile, sums: tma.tensor_descriptor, target: tma.tensor_descriptor,
    key_head: gl.tensor, SCALE: gl.constexpr, CONSUMER: gl.constexpr,
) -> None:  # fmt: skip
    D: gl.constexpr = target.block_shape[3]
    kv, queries, consumer = shared.kv, shared.queries, gl.to_tensor(CONSUMER)
    block = tile.first_block + CONSUMER
    k_acc = gl.zeros((BLOCK, D), gl.float32, wg.mma_layout(D))
    v_acc = gl.zeros((BLOCK, D), gl.float32, wg.mma_layout(D))
    wg.consumer_wait(kv, consumer)
    wg.consumer_wait(kv, 1 - consumer)
    row_factors = gl.zeros((BLOCK,), gl.float32, gl.SliceLayout(1, wg.mma_layout(D // 2)))
    diagonal = gl.maximum(tile.steps - (CONSUMER + 1) * tile.heads.to(gl.int32), 0)
    for masked in gl.static_range(2):
        for step in range(diagonal if masked else 0, tile.steps if masked else diagonal):
            wg.consumer_wait(queries, step)
            q, out_grad = stage_block(queries, step, 0), stage_block(queries, step, 1)
            pending_scores = start_scores(_kv_block(shared, step, CONSUMER, 0), q)
            pending_prob_grad = start_scores(_kv_block(shared, step, CONSUMER, 1), out_grad)
            row_lse = _stat(shared, step, 0).load(wg.mma_layout(BLOCK))
            scores = warpgroup_mma_wait(1, (pending_scores,))
            probs = gl.exp2(scores * (SCALE * LOG2_E) - row_lse)
            if masked:
                probs = gl.where(_is_visible(block - _query_block(tile, step)), probs, 0.0)
            pending_v = start_accumulate(probs, out_grad, v_acc)
            prob_grad = warpgroup_mma_wait(1, (pending_prob_grad,))
            delta = _stat(shared, step, 1).load(wg.mma_layout(BLOCK))
            score_grad = (probs * (prob_grad - delta)).to(gl.bfloat16)
            _share(shared, step, score_grad, CONSUMER)
            # dQ lags by a step, so that neither consumer waits for the other. Step -1 adds nothing:
            # its barrier is open, and its rows are past the queries' end.
            pending_q = _start_query_gradient(shared, step - 1, CONSUMER)
            pending_k = start_accumulate(score_grad, q, k_acc)
            q_part = warpgroup_mma_wait(1, (pending_q,))
            _add_query_gradient(shared, tile, step - 1, q_part, row_factors, sums, CONSUMER)
            row_factors = _stat(shared, step, 2).reshape((BLOCK,)).load(row_factors.type.layout)
            done = warpgroup_mma_wait(0, pending_v + pending_k)
            v_acc, k_acc = done[0], done[2]
            wg.consumer_release(queries, step)
    last = warpgroup_mma_wait(0, (_start_query_gradient(shared, tile.steps - 1, CONSUMER),))
    _add_query_gradient(shared, tile, tile.steps - 1, last, row_factors, sums, CONSUMER)

    # The values' block stages both results, since the other consumer may still read the keys.
    staging = kv.buffers.index(2 * CONSUMER + 1)
    store_result(target, tile.row_range, block, key_head, staging, k_acc * SCALE)
    wg.await_stores()
    store_result(target, tile.row_range, block, key_head + 1, staging, v_acc)
    wg.await_stores()


@gluon.jit
def _share(shared: _Shared, step: gl.tensor, score_grad: gl.tensor, CONSUMER: gl.constexpr) -> None:
    """Put this consumer's dS where both consumers' wgmmas can read it."""
    full = wg.producer_acquire(shared.score_grads, step)
    _score_grad(shared, step, CONSUMER).store(score_grad)
    fence_async_shared()
    thread_barrier()
    mbarrier.arrive(full)


@gluon.jit
def _start_query_gradient(
    shared: _Shared, step: gl.tensor, CONSUMER: gl.constexpr
) -> gl.base_value:
    """Start the wgmma for this consumer's half of dQ's columns, over both blocks of keys."""
    HALF: gl.constexpr = shared.staging.shape[4]
    wg.consumer_wait(shared.score_grads, step)
    acc = gl.zeros((BLOCK, HALF), gl.float32, wg.mma_layout(HALF))
    for which in gl.static_range(2):
        left = _score_grad(shared, step, which).permute((1, 0))
        k = _kv_block(shared, step + 1, which, 0).slice(CONSUMER * HALF, HALF, 1)
        acc = warpgroup_mma(left, k, acc, use_acc=which > 0, is_async=True)
    return acc


@gluon.jit
def _add_query_gradient(
    shared: _Shared, tile: _KeyTile, step: gl.tensor, part: gl.tensor, row_factors: gl.tensor,
    sums: tma.tensor_descriptor, CONSUMER: gl.constexpr,
) -> None:  # fmt: skip
    """Round this consumer's `part` of dQ to fixed point, and start adding it to `sums`."""
    HALF: gl.constexpr = part.shape[1]
    tma.store_wait(0)
    wg.consumer_release(shared.score_grads, step, step >= 0)
    columns = shared.factors.slice(CONSUMER * HALF, HALF).load(gl.SliceLayout(0, part.type.layout))
    staging = shared.staging.index(CONSUMER)
    scaled = part * row_factors[:, None] * columns[None, :]
    wg.as_2d(staging).store(interleave(_round_to_int(scaled)))
    column = (2 * _query_head(tile, step) + CONSUMER) * HALF
    wg.add_block(sums, tile.queries, _query_block(tile, step) * BLOCK, column, staging)


@gluon.jit
def _round_to_int(values: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("cvt.rni.s32.f32 $0, $1;", "=r,f", [values], gl.int32, True, 1)
