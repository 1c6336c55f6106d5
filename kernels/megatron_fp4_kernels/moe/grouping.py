"""Sort routed tokens by expert, on the device and with fixed shapes."""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.kernel_path import uses_reference
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs
from ..runtime.sizes import cdiv, next_power_of_2
from ..runtime.tiles import rows_per_tile

# Slots that one program sorts. A decode step's few are quicker in a short segment.
_SEGMENT, _SHORT_SEGMENT = 2048, 512


@dataclass(frozen=True)
class Grouping:
    """Each (token, choice) slot that has an expert is a row; rows are sorted by expert, stably.

    offsets: [experts + 1] int32, each expert's first row. Rows past the last entry are spare.
    positions: [tokens, top_k] int32, each slot's row, or -1.
    slots, tokens: [rows] int32, each row's flat slot and its token; 0 in spare rows.
    tiles: [most tiles, 4] int32, the (expert, first row, rows, tiles in use) of each GEMM tile,
        of up to `tile_rows` rows. Unused tiles have no rows. The references need none.
    targets: [rows] int32, where each row's result belongs if it is to be sent to another rank.
    """

    offsets: Tensor
    positions: Tensor
    slots: Tensor
    tokens: Tensor
    tiles: Tensor | None = None
    tile_rows: int = 0
    targets: Tensor | None = None

    @property
    def rows(self) -> int:
        return len(self.slots)

    def spans(self) -> list[tuple[int, slice]]:
        """The experts that have rows, and those rows. It waits for the device."""
        edges = self.offsets.tolist()
        return [(e, slice(edges[e], end)) for e, end in enumerate(edges[1:]) if end > edges[e]]


def group_by_expert(
    expert_ids: Tensor,
    experts: int,
    rows: int | None = None,
    expected_rows: int | None = None,
    targets: Tensor | None = None,
) -> Grouping:
    """Group `expert_ids` [tokens, top_k] int32, where -1 means no expert here.

    `rows` bounds the slots that have an expert (default: all). `expected_rows`, how many usually
    do, only picks the tile height. `targets` [tokens, top_k] int32 are sorted with the slots.
    """
    rows = expert_ids.numel() if rows is None else rows
    if uses_reference(expert_ids):
        grouping = group_by_expert_reference(expert_ids, experts, rows)
        return replace(
            grouping, targets=None if targets is None else targets.flatten()[grouping.slots]
        )
    tile_rows = rows_per_tile(expected_rows or rows, experts)
    most_tiles = max(min(rows, rows // tile_rows + experts), 1)
    new = expert_ids.new_empty
    grouping = Grouping(
        new(experts + 1), new(expert_ids.shape), new(rows), new(rows), new(most_tiles, 4),
        tile_rows, None if targets is None else new(rows),
    )  # fmt: skip
    slots = expert_ids.numel()
    segment = _SHORT_SEGMENT if slots <= _SHORT_SEGMENT else _SEGMENT
    segments, bins = max(cdiv(slots, segment), 1), next_power_of_2(max(experts, 32))
    counts = None
    if segments > 1:
        counts = new(segments, bins)
        _count_slots[(segments,)](expert_ids, counts, slots, bins, segment, launch_pdl=True)
    _place_slots[(experts, segments)](
        expert_ids, counts, grouping.offsets, grouping.positions, grouping.slots, grouping.tokens,
        grouping.tiles, targets, grouping.targets, slots, rows, most_tiles, tile_rows,
        expert_ids.shape[1], bins, segment, num_warps=8, launch_pdl=True,
    )  # fmt: skip
    return grouping


def group_by_expert_reference(expert_ids: Tensor, experts: int, rows: int) -> Grouping:
    keys = torch.where(expert_ids < 0, experts, expert_ids).flatten()
    keys, order = keys.sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(experts + 1, device=keys.device)).int()
    positions = torch.where(expert_ids < 0, -1, order.argsort().view_as(expert_ids)).int()
    slots = torch.where(keys < experts, order, 0)[:rows].int()
    return Grouping(offsets, positions, slots, slots // expert_ids.shape[1])


def scatter_rows(rows: Tensor, grouping: Grouping) -> Tensor:
    """`rows` [rows, H], each at its target. Where no row belongs, the result is undefined."""
    assert grouping.targets is not None
    out = torch.empty_like(rows)
    if uses_reference(rows):
        real = slice(int(grouping.offsets[-1]))
        out[grouping.targets[real]] = rows[real]
    else:
        experts, width = len(grouping.offsets) - 1, rows.shape[1]
        _scatter_rows[(len(rows),)](
            rows, grouping.offsets, grouping.targets, out, experts, width, next_power_of_2(width),
            launch_pdl=True,
        )  # fmt: skip
    return out


@quick_launch
@triton.jit
def _scatter_rows(
    rows: tl.tensor, offsets: tl.tensor, targets: tl.tensor, out: tl.tensor,
    EXPERTS: tl.constexpr, H: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    inside = (row < tl.load(offsets + EXPERTS)) & (column < H)
    target = tl.load(targets + row).to(tl.int64)
    tl.store(out + target * H + column, tl.load(rows + row * H + column, inside), inside)


@quick_launch
@triton.jit(do_not_specialize=["slots"])
def _count_slots(
    expert_ids: tl.tensor, counts: tl.tensor, slots: tl.int32,
    BINS: tl.constexpr, SEGMENT: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    slot = tl.program_id(0) * SEGMENT + tl.arange(0, SEGMENT)
    ids = tl.load(expert_ids + slot, slot < slots, -1)
    histogram = tl.histogram(ids, BINS, ids >= 0)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), histogram)


@quick_launch
@triton.jit(do_not_specialize=["slots", "rows", "most_tiles", "tile_rows"])
def _place_slots(
    expert_ids: tl.tensor, counts: tl.tensor, offsets: tl.tensor, positions: tl.tensor,
    row_slots: tl.tensor, row_tokens: tl.tensor, tiles: tl.tensor,
    targets: tl.tensor, row_targets: tl.tensor,
    slots: tl.int32, rows: tl.int32, most_tiles: tl.int32, tile_rows: tl.int32,
    TOP_K: tl.constexpr, BINS: tl.constexpr, SEGMENT: tl.constexpr,
) -> None:  # fmt: skip
    """One program places one expert's slots from one segment."""
    await_inputs()
    expert, segment = tl.program_id(0), tl.program_id(1)
    slot = segment * SEGMENT + tl.arange(0, SEGMENT)
    ids = tl.load(expert_ids + slot, slot < slots, -1)
    bins = tl.arange(0, BINS)
    earlier = 0
    if counts is None:
        totals = tl.histogram(ids, BINS, ids >= 0)
    else:
        LANES: tl.constexpr = max(4096 // BINS, 1)
        sums, sums_before = tl.zeros((LANES, BINS), tl.int32), tl.zeros((LANES, BINS), tl.int32)
        for base in range(0, tl.num_programs(1), LANES):
            others = base + tl.arange(0, LANES)[:, None]
            seen = tl.load(counts + others * BINS + bins[None, :], others < tl.num_programs(1), 0)
            sums += seen
            sums_before += tl.where(others < segment, seen, 0)
        totals = tl.sum(sums, 0)
        earlier = tl.sum(tl.where(bins[None, :] == expert, sums_before, 0))
    first = tl.sum(tl.where(bins < expert, totals, 0))

    mine = ids == expert
    row = first + earlier + tl.cumsum(mine.to(tl.int32), 0) - 1
    tl.store(positions + slot, row, mine)
    tl.store(row_slots + row, slot, mine)
    tl.store(row_tokens + row, slot // TOP_K, mine)
    if targets is not None:
        tl.store(row_targets + row, tl.load(targets + slot, mine), mine)
    if expert == 0:
        tl.store(positions + slot, -1, (ids < 0) & (slot < slots))
        spare = (slot >= tl.sum(totals)) & (slot < rows)
        tl.store(row_slots + slot, 0, spare)
        tl.store(row_tokens + slot, 0, spare)

    if segment == 0:
        count = tl.sum(tl.where(bins == expert, totals, 0))
        if expert == 0:
            tl.store(offsets, 0)
        tl.store(offsets + expert + 1, first + count)
        heights = tl.cdiv(totals, tile_rows)
        first_tile, in_use = tl.sum(tl.where(bins < expert, heights, 0)), tl.sum(heights)
        # The last expert also writes the unused tiles, which come out with no rows.
        last = expert == tl.num_programs(0) - 1
        own_tiles = tl.where(last, most_tiles - first_tile, tl.cdiv(count, tile_rows))
        for base in range(0, own_tiles, 256):
            tile = base + tl.arange(0, 256)
            entry, ours = tiles + (first_tile + tile) * 4, tile < own_tiles
            height = tl.minimum(tl.maximum(count - tile * tile_rows, 0), tile_rows)
            tl.store(entry, expert, ours)
            tl.store(entry + 1, first + tile * tile_rows, ours)
            tl.store(entry + 2, height, ours)
            tl.store(entry + 3, in_use, ours)


@triton.jit
def load_tile(tiles: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, first row and row count."""
    entry = tiles + index * 4
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
