"""The persistent tile scheduler of the Hopper forward.

A query block is BLOCK tokens of one query head. A tile is two consecutive query blocks of one KV
head, one for each consumer. There is one program for each SM, and it takes one tile a round.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...runtime import warp_groups as wg
from ...runtime.kernel_path import multiprocessors
from ...runtime.sizes import KEY_BLOCK
from ..sequences import Bounds, Sequences, locate_keys, read_work_tile
from .blocks import BLOCK, produce_stage


class Schedule(NamedTuple):
    """The table from `Sequences.work`, and the number of tiles over all KV heads."""

    work: gl.tensor
    num_tiles: gl.tensor
    KV_HEADS: gl.constexpr
    Q_PER_KV: gl.constexpr


class QueryTile(NamedTuple):
    """Two query blocks of one sequence. `key_blocks` includes the blocks of its shared prefix."""

    bounds: Bounds
    row_range: wg.RowRange
    kv_head: gl.tensor
    first_query_block: gl.tensor
    key_blocks: gl.tensor


def plan_schedule(qkv: Tensor, sequences: Sequences) -> tuple[tuple[int], tuple[Tensor, int]]:
    """Return the launch grid, and the `work` and `num_tiles` of a `Schedule`."""
    work = sequences.work(qkv.shape[2] - 2, 2 * KEY_BLOCK, padded_to=KEY_BLOCK)
    num_tiles = len(work) * qkv.shape[1]
    return (min(num_tiles, multiprocessors(qkv.device)),), (work, num_tiles)


@gluon.jit
def _slot_in_round(round_: gl.tensor) -> gl.tensor:
    # Tiles are sorted longest first, so reversing every other round balances the programs.
    return gl.where(round_ % 2 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))


@gluon.jit
def num_rounds(schedule: Schedule) -> gl.tensor:
    """Return how many tiles this program computes."""
    full = schedule.num_tiles // gl.num_programs(0)
    return full + (_slot_in_round(full) < schedule.num_tiles % gl.num_programs(0)).to(gl.int32)


@gluon.jit
def tile_of(schedule: Schedule, round_: gl.tensor) -> QueryTile:
    index = round_ * gl.num_programs(0) + _slot_in_round(round_)
    _, tile_index, bounds = read_work_tile(schedule.work, index // schedule.KV_HEADS)
    key_blocks = bounds.prefix_length // BLOCK + (2 * tile_index + 1) // schedule.Q_PER_KV + 1
    row_range = wg.RowRange(bounds.start, bounds.length)
    return QueryTile(bounds, row_range, index % schedule.KV_HEADS, 2 * tile_index, key_blocks)


@gluon.jit
def query_block_of(
    schedule: Schedule, tile: QueryTile, CONSUMER: gl.constexpr, EXTRA_HEADS: gl.constexpr = 0
) -> tuple[gl.tensor, gl.tensor]:
    """Return a consumer's token block and head index.

    The index is into a tensor in which EXTRA_HEADS follow each KV head's query heads: 2 in `qkv`,
    and 0 in the output.
    """
    query_block = tile.first_query_block + CONSUMER
    head = tile.kv_head * (schedule.Q_PER_KV + EXTRA_HEADS) + query_block % schedule.Q_PER_KV
    return query_block // schedule.Q_PER_KV, head


@gluon.jit
def produce_query_blocks(
    ring: wg.Ring, count: gl.tensor, schedule: Schedule, tile: QueryTile,
    qkv: tma.tensor_descriptor,
) -> gl.tensor:  # fmt: skip
    """Load both consumers' query blocks into one stage, and return the new count."""
    first = query_block_of(schedule, tile, 0, EXTRA_HEADS=2)
    second = query_block_of(schedule, tile, 1, EXTRA_HEADS=2)
    return produce_stage(
        ring, count, tile.row_range, (qkv, first[0], first[1]), (qkv, second[0], second[1])
    )


@gluon.jit
def produce_key_blocks(
    ring: wg.Ring, count: gl.tensor, schedule: Schedule, tile: QueryTile, qkv: tma.tensor_descriptor
) -> gl.tensor:
    """Load the tile's keys and values, one block a stage, and return the new count."""
    key = tile.kv_head * (schedule.Q_PER_KV + 2) + schedule.Q_PER_KV
    for block in range(tile.key_blocks):
        start, length, row = locate_keys(tile.bounds, block * BLOCK)
        index = row // BLOCK
        count = produce_stage(
            ring, count, wg.RowRange(start, length), (qkv, index, key), (qkv, index, key + 1)
        )
    return count
