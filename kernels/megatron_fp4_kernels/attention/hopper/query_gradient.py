"""The queries' gradient, and the row terms that the keys' gradient reads."""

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
    block_of,
    new_block_ring,
    positions,
    start_scores,
    start_sum,
    store,
    take,
)
from .strips import Schedule, fill_keys, fill_strips, job_of, rounds, strip_of

_STAGES = gl.constexpr(6)


@quick_launch
@gluon.jit(do_not_specialize=["tokens", "padded", "jobs"])
def query_gradient(
    qkv: tma.tensor_descriptor, out: tma.tensor_descriptor, grad: tma.tensor_descriptor,
    qkv_grad: tma.tensor_descriptor, lse: gl.tensor, row_terms: gl.tensor,
    tokens: gl.int32, padded: gl.int32, work: gl.tensor, jobs: gl.int32,
    KV_HEADS: gl.constexpr, Q_PER_KV: gl.constexpr, SCALE: gl.constexpr,
) -> None:  # fmt: skip
    schedule = Schedule(work, jobs, KV_HEADS, Q_PER_KV)
    ring, staging = new_block_ring(qkv, _STAGES), wg.new_blocks(qkv_grad, 2)
    terms = (lse, tokens, row_terms, padded)
    gl.warp_specialize(
        [
            (_differentiate, (ring, schedule, staging, qkv_grad, terms, SCALE, 0)),
            (_differentiate, (ring, schedule, staging, qkv_grad, terms, SCALE, 1)),
            (_load, (ring, schedule, qkv, out, grad)),
        ],
        WORKER_WARPS,
        WORKER_REGISTERS,
    )


@gluon.jit
def _load(
    ring: wg.Ring, schedule: Schedule,
    qkv: tma.tensor_descriptor, out: tma.tensor_descriptor, grad: tma.tensor_descriptor,
) -> None:  # fmt: skip
    turn = 0
    for round_ in range(rounds(schedule)):
        job = job_of(schedule, round_)
        turn = fill_strips(ring, turn, schedule, job, grad, 0)
        turn = fill_strips(ring, turn, schedule, job, out, 0)
        turn = fill_strips(ring, turn, schedule, job, qkv, 2)
        turn = fill_keys(ring, turn, schedule, job, qkv)


@gluon.jit
def _differentiate(
    ring: wg.Ring, schedule: Schedule, staging: gl.shared_memory_descriptor,
    qkv_grad: tma.tensor_descriptor, terms: gl.tuple, SCALE: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    D: gl.constexpr = qkv_grad.block_shape[3]
    lse, tokens, row_terms, padded = terms
    turn = 0
    for round_ in range(rounds(schedule)):
        job = job_of(schedule, round_)
        block, head = strip_of(schedule, job, GROUP)
        row = positions(block, 0)
        real = row < job.span.length
        row_lse = gl.load(lse + head * tokens + job.span.start + row, real, 0.0)
        incoming = take(ring, turn, GROUP)
        delta = gl.sum(take(ring, turn + 1, GROUP).to(gl.float32) * incoming.to(gl.float32), 1)
        delta = gl.convert_layout(delta, row.type.layout, True)
        q = take(ring, turn + 2, GROUP)
        turn += 3
        for is_for_prefix in gl.static_range(2):
            target = row_terms + 2 * head * padded + row
            target += job.spans.prefix_terms if is_for_prefix else job.spans.terms
            gl.store(target, row_lse, real)
            gl.store(target + padded, delta, real)

        acc = gl.zeros((BLOCK, D), gl.float32, wg.product_layout(D))
        diagonal = job.spans.prefix_length // BLOCK + block
        for masked in gl.static_range(2):
            for keys in range(diagonal if masked else 0, job.key_blocks if masked else diagonal):
                wg.await_stage(ring, turn)
                k, v = block_of(ring, turn, 0), block_of(ring, turn, 1)
                first = start_scores(q, k)
                second = start_scores(incoming, v)
                scores = warpgroup_mma_wait(1, (first,))
                weights = gl.exp2(scores * (SCALE * LOG2_E) - row_lse[:, None])
                if masked:
                    visible = positions(keys, 1)[None, :] <= positions(diagonal, 0)[:, None]
                    weights = gl.where(visible, weights, 0.0)
                weight_grad, weights = warpgroup_mma_wait(0, (second, weights))
                score_grad = weights * (weight_grad - delta[:, None])
                acc = warpgroup_mma_wait(0, start_sum(score_grad, k, acc))[0]
                wg.release(ring, turn)
                turn += 1
        wg.await_stores()
        slot = strip_of(schedule, job, GROUP, 2)[1]
        store(qkv_grad, job.span, block, slot, staging.index(GROUP), acc * SCALE)
    wg.await_stores()
