"""Sort the routed tokens by expert (Megatron's permute), with fixed shapes and no host sync."""

from dataclasses import dataclass, replace
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.kernel_path import uses_reference
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs
from ..runtime.sizes import cdiv, next_power_of_2
from ..runtime.tiles import rows_per_tile

# One program sorts a segment of this many slots. The short one is faster for a decode step.
_SEGMENT, _SHORT_SEGMENT = 2048, 512


@dataclass(frozen=True)
class Grouping:
    """The result of sorting by expert.

    A "slot" is one (token, top-k choice) pair. Each slot that has a local expert becomes a "row" of
    the grouped GEMM, and rows are stably sorted by expert.

    offsets: [experts + 1] int32, each expert's first row. Rows from the last offset on are padding.
    positions: [tokens, top_k] int32, each slot's row, or -1.
    slots, tokens: [rows] int32, each row's flat slot index and its token. Both are 0 in padding.
    tiles: [max tiles, 4] int32, each GEMM tile's expert, first row and row count, and the number of
        tiles in use. Unused tiles have no rows. None on the reference path.
    tile_rows: the most rows in a tile.
    targets: [rows] int32, each row's index in the buffer that is sent back to the tokens' ranks.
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

    def tensors(self) -> tuple[Tensor | None, ...]:
        """Return the tensors that a sort must fill, in the order of the fields."""
        return self.offsets, self.positions, self.slots, self.tokens, self.tiles

    def expert_rows(self) -> list[tuple[int, slice]]:
        """Return each non-empty expert and its slice of rows. This synchronises with the device."""
        edges = self.offsets.tolist()
        return [(e, slice(edges[e], end)) for e, end in enumerate(edges[1:]) if end > edges[e]]


def empty_grouping(
    tokens: int,
    top_k: int,
    experts: int,
    device: torch.device,
    rows: int | None = None,
    expected_rows: int | None = None,
) -> Grouping:
    """Allocate the result of a sort. See `group_by_expert` for the last two arguments."""
    rows = tokens * top_k if rows is None else rows
    tile_rows = rows_per_tile(expected_rows or rows, experts)
    max_tiles = max(min(rows, rows // tile_rows + experts), 1)
    new = partial(torch.empty, dtype=torch.int32, device=device)
    return Grouping(
        new(experts + 1), new(tokens, top_k), new(rows), new(rows), new(max_tiles, 4), tile_rows
    )


def group_by_expert(
    expert_ids: Tensor,
    experts: int,
    rows: int | None = None,
    expected_rows: int | None = None,
    targets: Tensor | None = None,
) -> Grouping:
    """Sort the slots by expert, with a counting sort.

    expert_ids: [tokens, top_k] int32, or -1 for a slot with no local expert.
    rows: an upper bound on the slots that have an expert. The default is all of them.
    expected_rows: how many usually have one. It only chooses the GEMM's tile height.
    targets: [tokens, top_k] int32, which are sorted along with the slots.
    """
    rows = expert_ids.numel() if rows is None else rows
    if uses_reference(expert_ids):
        grouping = group_by_expert_reference(expert_ids, experts, rows)
        return replace(
            grouping, targets=None if targets is None else targets.flatten()[grouping.slots]
        )
    (tokens, top_k), new = expert_ids.shape, expert_ids.new_empty
    grouping = empty_grouping(tokens, top_k, experts, expert_ids.device, rows, expected_rows)
    grouping = grouping if targets is None else replace(grouping, targets=new(rows))
    assert grouping.tiles is not None
    slots = expert_ids.numel()
    segment = _SHORT_SEGMENT if slots <= _SHORT_SEGMENT else _SEGMENT
    segments, bins = max(cdiv(slots, segment), 1), next_power_of_2(max(experts, 32))
    counts = None
    if segments > 1:
        counts = new(segments, bins)
        _count_slots[(segments,)](expert_ids, counts, slots, bins, segment, launch_pdl=True)
    _place_slots[(experts, segments)](
        expert_ids, counts, *grouping.tensors(), targets, grouping.targets, slots, rows,
        len(grouping.tiles), grouping.tile_rows, top_k, bins, segment, num_warps=8, launch_pdl=True,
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
    """Move each of `rows` [rows, H] to its target. Rows that nothing targets are undefined."""
    assert grouping.targets is not None
    out = torch.empty_like(rows)
    if uses_reference(rows):
        valid = slice(int(grouping.offsets[-1]))
        out[grouping.targets[valid]] = rows[valid]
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
    in_bounds = (row < tl.load(offsets + EXPERTS)) & (column < H)
    target = tl.load(targets + row).to(tl.int64)
    tl.store(out + target * H + column, tl.load(rows + row * H + column, in_bounds), in_bounds)


@quick_launch
@triton.jit(do_not_specialize=["slots"])
def _count_slots(
    expert_ids: tl.tensor, counts: tl.tensor, slots: tl.int32,
    BINS: tl.constexpr, SEGMENT: tl.constexpr,
) -> None:  # fmt: skip
    """Count each expert's slots in one segment."""
    await_inputs()
    slot = tl.program_id(0) * SEGMENT + tl.arange(0, SEGMENT)
    ids = tl.load(expert_ids + slot, slot < slots, -1)
    histogram = tl.histogram(ids, BINS, ids >= 0)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), histogram)


@quick_launch
@triton.jit(do_not_specialize=["slots", "rows", "max_tiles", "tile_rows"])
def _place_slots(
    expert_ids: tl.tensor, counts: tl.tensor, offsets: tl.tensor, positions: tl.tensor,
    row_slots: tl.tensor, row_tokens: tl.tensor, tiles: tl.tensor,
    targets: tl.tensor, row_targets: tl.tensor,
    slots: tl.int32, rows: tl.int32, max_tiles: tl.int32, tile_rows: tl.int32,
    TOP_K: tl.constexpr, BINS: tl.constexpr, SEGMENT: tl.constexpr,
) -> None:  # fmt: skip
    """Assign rows to one expert's slots in one segment. Segment 0 also writes offsets and tiles."""
    await_inputs()
    expert, segment = tl.program_id(0), tl.program_id(1)
    slot = segment * SEGMENT + tl.arange(0, SEGMENT)
    ids = tl.load(expert_ids + slot, slot < slots, -1)
    bins = tl.arange(0, BINS)
    count_before = 0
    if counts is None:
        totals = tl.histogram(ids, BINS, ids >= 0)
    else:
        LANES: tl.constexpr = max(4096 // BINS, 1)
        sums, sums_before = tl.zeros((LANES, BINS), tl.int32), tl.zeros((LANES, BINS), tl.int32)
        for base in range(0, tl.num_programs(1), LANES):
            others = base + tl.arange(0, LANES)[:, None]
            segment_counts = tl.load(
                counts + others * BINS + bins[None, :], others < tl.num_programs(1), 0
            )
            sums += segment_counts
            sums_before += tl.where(others < segment, segment_counts, 0)
        totals = tl.sum(sums, 0)
        count_before = tl.sum(tl.where(bins[None, :] == expert, sums_before, 0))
    first = tl.sum(tl.where(bins < expert, totals, 0))

    is_match = ids == expert
    row = first + count_before + tl.cumsum(is_match.to(tl.int32), 0) - 1
    tl.store(positions + slot, row, is_match)
    tl.store(row_slots + row, slot, is_match)
    tl.store(row_tokens + row, slot // TOP_K, is_match)
    if targets is not None:
        tl.store(row_targets + row, tl.load(targets + slot, is_match), is_match)
    if expert == 0:
        tl.store(positions + slot, -1, (ids < 0) & (slot < slots))
        is_padding = (slot >= tl.sum(totals)) & (slot < rows)
        tl.store(row_slots + slot, 0, is_padding)
        tl.store(row_tokens + slot, 0, is_padding)

    if segment == 0:
        count = tl.sum(tl.where(bins == expert, totals, 0))
        if expert == 0:
            tl.store(offsets, 0)
        tl.store(offsets + expert + 1, first + count)
        tile_counts = tl.cdiv(totals, tile_rows)
        first_tile, in_use = tl.sum(tl.where(bins < expert, tile_counts, 0)), tl.sum(tile_counts)
        # The last expert also writes the unused tiles, which come out with no rows.
        last = expert == tl.num_programs(0) - 1
        tile_count = tl.where(last, max_tiles - first_tile, tl.cdiv(count, tile_rows))
        for base in range(0, tile_count, 256):
            tile = base + tl.arange(0, 256)
            entry, is_written = tiles + (first_tile + tile) * 4, tile < tile_count
            height = tl.minimum(tl.maximum(count - tile * tile_rows, 0), tile_rows)
            _store_tiles(entry, expert, first + tile * tile_rows, height, in_use, is_written)


@triton.jit
def sort_in_registers(
    outputs: tl.tuple, ids: tl.tensor, tokens: tl.tensor, max_tiles: tl.tensor,
    EXPERTS: tl.constexpr, BINS: tl.constexpr, TOP_K: tl.constexpr,
) -> None:  # fmt: skip
    """Fill `Grouping.tensors()` from one program, by comparing every slot with every other.

    ids: [padded tokens, padded top_k] int32, with -1 for no expert. There are so few tokens that
        one tile holds all the rows of an expert.
    """
    offsets, positions, row_slots, row_tokens, tiles = outputs
    index = tl.arange(0, ids.numel)
    token, choice = index // ids.shape[1], index % ids.shape[1]
    expert = tl.reshape(tl.where(ids < 0, BINS, ids), index.shape)
    has_row, slot = expert < BINS, token * TOP_K + choice

    is_same, is_lower = expert[None, :] == expert[:, None], expert[None, :] < expert[:, None]
    first, height = _count(is_lower), _count(is_same)
    place = _count(is_same & (index[None, :] < index[:, None]))
    # Slots with no expert sort last, and so fill the padding rows.
    row = first + place
    tl.store(positions + slot, tl.where(has_row, row, -1), (token < tokens) & (choice < TOP_K))
    tl.store(row_slots + row, tl.where(has_row, slot, 0), row < tokens * TOP_K)
    tl.store(row_tokens + row, tl.where(has_row, token, 0), row < tokens * TOP_K)
    bins = tl.arange(0, BINS)
    tl.store(offsets, 0)
    tl.store(offsets + 1 + bins, _count(expert[None, :] <= bins[:, None]), bins < EXPERTS)

    starts_tile = has_row & (place == 0)
    tile, in_use = _count(is_lower & starts_tile[None, :]), tl.sum(starts_tile.to(tl.int32), 0)
    _store_tiles(tiles + tile * 4, expert, first, height, in_use, starts_tile)
    _store_tiles(tiles + index * 4, 0, 0, 0, in_use, (index >= in_use) & (index < max_tiles))


@triton.jit
def _count(is_true: tl.tensor) -> tl.tensor:
    return tl.sum(is_true.to(tl.int32), 1)


@triton.jit
def _store_tiles(
    entry: tl.tensor, expert: tl.tensor, first: tl.tensor, height: tl.tensor, in_use: tl.tensor,
    mask: tl.tensor,
) -> None:  # fmt: skip
    tl.store(entry, expert, mask)
    tl.store(entry + 1, first, mask)
    tl.store(entry + 2, height, mask)
    tl.store(entry + 3, in_use, mask)


@triton.jit
def load_tile(tiles: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Load a tile's expert, first row and row count from `Grouping.tiles`."""
    entry = tiles + index * 4
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
