"""The keys' and values' gradient. Each warpgroup owns a block of keys, and the queries pass by.

They pass from the last to the first, so that all programs read the same ones at about one time.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from ...runtime import warp_groups as wg
from ...runtime.launch import quick_launch
from ...runtime.triton_compat import tma_load
from ..backward import LOG2_E
from ..sequences import read_work
from .blocks import (
    BLOCK,
    WORKER_REGISTERS,
    WORKER_WARPS,
    block_of,
    fill,
    new_block_ring,
    positions,
    start_scores,
    start_sum,
    store,
)

_STAGES = gl.constexpr(4)


class _Job(NamedTuple):
    """Two blocks of keys, and `heads` of their KV head's query heads from `first_query` on.

    `queries` starts where `span` does, and goes on through the sequences that continue it.
    """

    span: wg.Span
    queries: wg.Span
    kv_head: gl.tensor
    first_block: gl.tensor
    first_query: gl.tensor
    heads: gl.tensor
    steps: gl.tensor


@quick_launch
@gluon.jit(do_not_specialize=["shares", "slots"])
def key_value_gradient(
    qkv: tma.tensor_descriptor, grad: tma.tensor_descriptor, row_terms: tma.tensor_descriptor,
    target: tma.tensor_descriptor, work: gl.tensor,
    shares: gl.int32, slots: gl.int32,
    KV_HEADS: gl.constexpr, Q_PER_KV: gl.constexpr, SCALE: gl.constexpr,
) -> None:  # fmt: skip
    """`target` has `slots` heads for each KV head and share; the last two receive the result."""
    _, tile, spans = read_work(work, gl.program_id(0) // (KV_HEADS * shares))
    part, heads = gl.program_id(0) % (KV_HEADS * shares), Q_PER_KV // shares
    span, queries = wg.Span(spans.start, spans.length), wg.Span(spans.start, spans.reach)
    steps = (gl.cdiv(spans.reach, BLOCK) - 2 * tile) * heads
    job = _Job(span, queries, part // shares, 2 * tile, part % shares * heads, heads, steps)

    own, ring = new_block_ring(qkv, 2), new_block_ring(qkv, _STAGES)
    terms = gl.allocate_shared_memory(gl.float32, [2 * _STAGES, 1, BLOCK], row_terms.layout)
    slot = (part + 1) * slots - 2
    gl.warp_specialize(
        [
            (_differentiate, (own, ring, terms, job, target, slot, SCALE, 0)),
            (_differentiate, (own, ring, terms, job, target, slot, SCALE, 1)),
            (_load, (own, ring, terms, job, qkv, grad, row_terms, spans.terms, Q_PER_KV)),
        ],
        WORKER_WARPS,
        WORKER_REGISTERS,
    )


@gluon.jit
def _query_block(job: _Job, step: gl.tensor) -> gl.tensor:
    return job.first_block + (job.steps - 1 - step) // job.heads


@gluon.jit
def _load(
    own: wg.Ring, ring: wg.Ring, terms: gl.shared_memory_descriptor, job: _Job,
    qkv: tma.tensor_descriptor, grad: tma.tensor_descriptor, row_terms: tma.tensor_descriptor,
    terms_start: gl.tensor, Q_PER_KV: gl.constexpr,
) -> None:  # fmt: skip
    key = job.kv_head * (Q_PER_KV + 2) + Q_PER_KV
    for group in range(2):
        block = job.first_block + group
        fill(own, group, job.span, (qkv, block, key), (qkv, block, key + 1))
    for step in range(job.steps):
        block = _query_block(job, step)
        head = job.kv_head * Q_PER_KV + job.first_query + step % job.heads
        q, incoming = (qkv, block, head + 2 * job.kv_head), (grad, block, head)
        fill(ring, step, job.queries, q, incoming, 2 * row_terms.block_type.nbytes)
        stage = wg.stage_of(ring, step)
        for term in gl.static_range(2):
            tma_load(
                row_terms, [2 * head + term, terms_start + block * BLOCK],
                ring.filled.index(stage), terms.index(2 * stage + term),
            )  # fmt: skip


@gluon.jit
def _differentiate(
    own: wg.Ring, ring: wg.Ring, terms: gl.shared_memory_descriptor, job: _Job,
    target: tma.tensor_descriptor, slot: gl.tensor, SCALE: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    D: gl.constexpr = target.block_shape[3]
    group, block = gl.to_tensor(GROUP), job.first_block + GROUP
    k_acc = gl.zeros((BLOCK, D), gl.float32, wg.product_layout(D))
    v_acc = gl.zeros((BLOCK, D), gl.float32, wg.product_layout(D))
    wg.await_stage(own, group)
    k, v = block_of(own, group, 0), block_of(own, group, 1)
    diagonal = gl.maximum(job.steps - (GROUP + 1) * job.heads, 0)
    for masked in gl.static_range(2):
        for step in range(diagonal if masked else 0, job.steps if masked else diagonal):
            wg.await_stage(ring, step)
            q, incoming = block_of(ring, step, 0), block_of(ring, step, 1)
            first = start_scores(k, q)
            second = start_scores(v, incoming)
            stage = wg.stage_of(ring, step)
            row_lse = terms.index(2 * stage).load(wg.product_layout(BLOCK))
            scores = warpgroup_mma_wait(1, (first,))
            weights = gl.exp2(scores * (SCALE * LOG2_E) - row_lse)
            if masked:
                columns = positions(_query_block(job, step), 1)
                weights = gl.where(positions(block, 0)[:, None] <= columns[None, :], weights, 0.0)
            delta = terms.index(2 * stage + 1).load(wg.product_layout(BLOCK))
            v_sum = start_sum(weights, incoming, v_acc)
            weight_grad = warpgroup_mma_wait(1, (second,))
            k_sum = start_sum(weights * (weight_grad - delta), q, k_acc)
            done = warpgroup_mma_wait(0, v_sum + k_sum)
            v_acc, k_acc = done[0], done[2]
            wg.release(ring, step)
    store(target, job.span, block, slot, own.buffers.index(2 * GROUP), k_acc * SCALE)
    store(target, job.span, block, slot + 1, own.buffers.index(2 * GROUP + 1), v_acc)
    wg.await_stores()
