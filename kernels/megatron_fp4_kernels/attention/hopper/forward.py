"""The packed forward. It does its portable twin's arithmetic in order, and so has its bits."""

import math

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from ...runtime import warp_groups as wg
from ...runtime.launch import quick_launch
from ...runtime.tiles import KEY_BLOCK, KEY_SEGMENT
from ..sequences import Sequences
from ..softmax import NO_MAX, fold_scores, merge_statistics
from .blocks import (
    BLOCK,
    WORKER_REGISTERS,
    WORKER_WARPS,
    block_descriptor,
    block_of,
    new_block_ring,
    positions,
    start_scores,
    start_sum,
    store,
    take,
)
from .strips import Schedule, fill_keys, fill_strips, job_of, plan_strips, rounds, strip_of

_STAGES = gl.constexpr(4)
_SEGMENT_BLOCKS = gl.constexpr(KEY_SEGMENT // KEY_BLOCK)


def attention_forward(qkv: Tensor, sequences: Sequences, scale: float, lse: Tensor) -> Tensor:
    tokens, kv_heads, slots, head_dim = qkv.shape
    out = qkv.new_empty(tokens, kv_heads, slots - 2, head_dim)
    grid, schedule = plan_strips(qkv, sequences)
    _packed_attention[grid](
        block_descriptor(qkv), block_descriptor(out), lse, tokens, *schedule,
        kv_heads, slots - 2, scale * math.log2(math.e), **wg.LAUNCH, enable_fp_fusion=False,
    )  # fmt: skip
    return out


@quick_launch
@gluon.jit(do_not_specialize=["tokens", "jobs"])
def _packed_attention(
    qkv: tma.tensor_descriptor, out: tma.tensor_descriptor, lse: gl.tensor,
    tokens: gl.int32, work: gl.tensor, jobs: gl.int32,
    KV_HEADS: gl.constexpr, Q_PER_KV: gl.constexpr, SCALE: gl.constexpr,
) -> None:  # fmt: skip
    schedule = Schedule(work, jobs, KV_HEADS, Q_PER_KV)
    ring, staging = new_block_ring(qkv, _STAGES), wg.new_blocks(out, 2)
    # The merged segments' accumulator is touched too seldom to be worth its registers.
    merged = gl.allocate_shared_memory(
        gl.float32, [2, BLOCK, out.block_shape[3]], gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
    )
    gl.warp_specialize(
        [
            (_attend, (ring, schedule, staging, merged, out, lse, tokens, SCALE, 0)),
            (_attend, (ring, schedule, staging, merged, out, lse, tokens, SCALE, 1)),
            (_load, (ring, schedule, qkv)),
        ],
        WORKER_WARPS,
        WORKER_REGISTERS,
    )


@gluon.jit
def _load(ring: wg.Ring, schedule: Schedule, qkv: tma.tensor_descriptor) -> None:
    turn = 0
    for round_ in range(rounds(schedule)):
        job = job_of(schedule, round_)
        turn = fill_strips(ring, turn, schedule, job, qkv, 2)
        turn = fill_keys(ring, turn, schedule, job, qkv)


@gluon.jit
def _softmax(
    scores: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor, rows: gl.tensor, keys: gl.tensor,
    SCALE: gl.constexpr, MASKED: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:  # fmt: skip
    """`fold_scores` for a block of `keys`, which may lie partly in the future of its `rows`."""
    if MASKED:
        visible = positions(keys, 1)[None, :] <= positions(rows, 0)[:, None]
        scores = gl.where(visible, scores, -float("inf"))
    return fold_scores(row_max, row_sum, scores, SCALE)


@gluon.jit
def _merge(
    merged: gl.shared_memory_descriptor, merged_max: gl.tensor, merged_sum: gl.tensor,
    acc: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:  # fmt: skip
    """The state of the earlier segments, merged with that of the one that has just ended."""
    ROWS: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    row_max, row_sum, earlier, later = merge_statistics(merged_max, merged_sum, row_max, row_sum)
    before = merged.load(acc.type.layout) * gl.convert_layout(earlier, ROWS, True)[:, None]
    return gl.fma(acc, gl.convert_layout(later, ROWS, True)[:, None], before), row_max, row_sum


@gluon.jit
def _attend(
    ring: wg.Ring, schedule: Schedule, staging: gl.shared_memory_descriptor,
    merged: gl.shared_memory_descriptor, out: tma.tensor_descriptor, lse: gl.tensor,
    tokens: gl.tensor, SCALE: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    D: gl.constexpr = out.block_shape[3]
    ROWS: gl.constexpr = gl.SliceLayout(1, wg.product_layout(BLOCK))
    OUT_ROWS: gl.constexpr = gl.SliceLayout(1, wg.product_layout(D))
    turn = 0
    for round_ in range(rounds(schedule)):
        job = job_of(schedule, round_)
        block, head = strip_of(schedule, job, GROUP)
        own_keys = job.spans.prefix_length // BLOCK + block
        q = take(ring, turn, GROUP)
        turn += 1

        wg.await_stage(ring, turn)
        scores, q = warpgroup_mma_wait(0, (start_scores(q, block_of(ring, turn, 0)), q))
        row_max = gl.full((BLOCK,), NO_MAX, gl.float32, ROWS)
        merged_max, merged_sum = row_max, gl.zeros_like(row_max)
        terms, _, row_max, row_sum = _softmax(
            scores, row_max, gl.zeros_like(row_max), own_keys, 0, SCALE, True
        )
        acc = gl.zeros((BLOCK, D), gl.float32, wg.product_layout(D))
        diagonal = gl.maximum(own_keys, 1)
        for masked in gl.static_range(2):
            # A block's softmax runs while the block before it is multiplied by its values.
            for keys in range(diagonal if masked else 1, job.key_blocks if masked else diagonal):
                wg.await_stage(ring, turn + 1)
                pending = start_scores(q, block_of(ring, turn + 1, 0))
                summing, weights = start_sum(terms, block_of(ring, turn, 1), acc)
                scores = warpgroup_mma_wait(1, (pending,))
                is_new, last_max, last_sum = keys % _SEGMENT_BLOCKS == 0, row_max, row_sum
                row_max, row_sum = gl.where(is_new, NO_MAX, row_max), gl.where(is_new, 0.0, row_sum)
                terms, rescale, row_max, row_sum = _softmax(
                    scores, row_max, row_sum, own_keys, keys, SCALE, masked
                )
                acc, weights, terms = warpgroup_mma_wait(0, (summing, weights, terms))
                wg.release(ring, turn)
                turn += 1
                if is_new:
                    if keys > _SEGMENT_BLOCKS:
                        acc, last_max, last_sum = _merge(
                            merged.index(GROUP), merged_max, merged_sum, acc, last_max, last_sum
                        )
                    merged.index(GROUP).store(acc)
                    merged_max, merged_sum = last_max, last_sum
                # A segment that is wholly in the future has a rescale of 1, so zero it outright.
                rescale = gl.where(is_new, 0.0, rescale)
                acc *= gl.convert_layout(rescale, OUT_ROWS, True)[:, None]
        acc = warpgroup_mma_wait(0, start_sum(terms, block_of(ring, turn, 1), acc))[0]
        wg.release(ring, turn)
        turn += 1
        if job.key_blocks > _SEGMENT_BLOCKS:
            acc, row_max, row_sum = _merge(
                merged.index(GROUP), merged_max, merged_sum, acc, row_max, row_sum
            )

        wg.await_stores()
        acc *= gl.convert_layout(1.0 / row_sum, OUT_ROWS, True)[:, None]
        store(out, job.span, block, head, staging.index(GROUP), acc)
        row = positions(block, 0)
        target = lse + head * tokens + job.span.start + row
        gl.store(target, row_max + gl.log2(row_sum), row < job.span.length)
    wg.await_stores()
