"""How the forward and the queries' gradient divide their work.

A strip is one query head's block of tokens. A job is two neighbouring strips of one KV head, one
for each warpgroup. Programs stay on their multiprocessor and take a job in each round.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...runtime import warp_groups as wg
from ...runtime.kernel_path import multiprocessors
from ...runtime.tiles import KEY_BLOCK
from ..sequences import Sequences, Spans, locate_keys, read_work
from .blocks import BLOCK, fill


class Schedule(NamedTuple):
    work: gl.tensor
    jobs: gl.tensor
    KV_HEADS: gl.constexpr
    Q_PER_KV: gl.constexpr


class Job(NamedTuple):
    """`key_blocks` counts those of the sequence's prefix too."""

    spans: Spans
    span: wg.Span
    kv_head: gl.tensor
    first_strip: gl.tensor
    key_blocks: gl.tensor


def plan_strips(qkv: Tensor, sequences: Sequences) -> tuple[tuple[int], tuple[Tensor, int]]:
    """The grid, and the work and its count, of a Schedule."""
    work = sequences.work(qkv.shape[2] - 2, 2 * KEY_BLOCK, padded_to=KEY_BLOCK)
    jobs = len(work) * qkv.shape[1]
    return (min(jobs, multiprocessors(qkv.device)),), (work, jobs)


@gluon.jit
def _seat(round_: gl.tensor) -> gl.tensor:
    # Jobs come longest first, so dealing them back and forth evens the programs out.
    return gl.where(round_ % 2 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))


@gluon.jit
def rounds(schedule: Schedule) -> gl.tensor:
    whole = schedule.jobs // gl.num_programs(0)
    return whole + (_seat(whole) < schedule.jobs % gl.num_programs(0)).to(gl.int32)


@gluon.jit
def job_of(schedule: Schedule, round_: gl.tensor) -> Job:
    index = round_ * gl.num_programs(0) + _seat(round_)
    _, tile, spans = read_work(schedule.work, index // schedule.KV_HEADS)
    key_blocks = spans.prefix_length // BLOCK + (2 * tile + 1) // schedule.Q_PER_KV + 1
    span = wg.Span(spans.start, spans.length)
    return Job(spans, span, index % schedule.KV_HEADS, 2 * tile, key_blocks)


@gluon.jit
def strip_of(
    schedule: Schedule, job: Job, GROUP: gl.constexpr, SPARE: gl.constexpr = 0
) -> tuple[gl.tensor, gl.tensor]:
    """A warpgroup's block and head, in a tensor where SPARE others follow a KV head's queries."""
    strip = job.first_strip + GROUP
    head = job.kv_head * (schedule.Q_PER_KV + SPARE) + strip % schedule.Q_PER_KV
    return strip // schedule.Q_PER_KV, head


@gluon.jit
def fill_strips(
    ring: wg.Ring, turn: gl.tensor, schedule: Schedule, job: Job,
    source: tma.tensor_descriptor, SPARE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    first, second = strip_of(schedule, job, 0, SPARE), strip_of(schedule, job, 1, SPARE)
    return fill(ring, turn, job.span, (source, first[0], first[1]), (source, second[0], second[1]))


@gluon.jit
def fill_keys(
    ring: wg.Ring, turn: gl.tensor, schedule: Schedule, job: Job, qkv: tma.tensor_descriptor
) -> gl.tensor:
    key = job.kv_head * (schedule.Q_PER_KV + 2) + schedule.Q_PER_KV
    for block in range(job.key_blocks):
        start, length, row = locate_keys(job.spans, block * BLOCK)
        at = row // BLOCK
        turn = fill(ring, turn, wg.Span(start, length), (qkv, at, key), (qkv, at, key + 1))
    return turn
