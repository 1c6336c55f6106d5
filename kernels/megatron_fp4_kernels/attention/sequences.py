"""The sequence boundaries of a batch, and the table that assigns their tiles to programs."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from ..runtime.kernel_path import to_device
from ..runtime.sizes import KEY_BLOCK

# A shared prefix's length is a multiple of this, so that no tile of keys straddles two sequences.
PREFIX_UNIT = 2 * KEY_BLOCK


class Bounds(NamedTuple):
    """Where each sequence lies in the batch: [sequences] on the host, and scalars in a kernel.

    start, length: the sequence's own tokens.
    prefix_start, prefix_length: the shared prefix that it continues. The length is 0 without one.
    query_length: how many tokens from `start` on attend to its keys. For a shared prefix, that
        includes the sequences that continue it.
    stats_start: where its region of the backward's `row_stats` starts. The region holds those
        `query_length` tokens, padded to a multiple of PREFIX_UNIT.
    prefix_stats_start: where its own tokens lie within its prefix's region.
    group: the index of its shared prefix, or its own. A group is a prefix and its continuations.
    """

    start: NDArray[np.int64]
    length: NDArray[np.int64]
    prefix_start: NDArray[np.int64]
    prefix_length: NDArray[np.int64]
    query_length: NDArray[np.int64]
    stats_start: NDArray[np.int64]
    prefix_stats_start: NDArray[np.int64]
    group: NDArray[np.int64]


_COLUMNS = tl.constexpr(2 + len(Bounds._fields))


@dataclass(frozen=True)
class Sequences:
    """The sequences of one forward pass.

    cu_seqlens: [sequences + 1] int32, the index of each sequence's first token in the batch.
    lengths: the differences of `cu_seqlens`, on the host. None in a decode step, where all
        sequences have equally many tokens and no launch may depend on host data.
    kv_lengths: [sequences] int32, each sequence's number of keys, with those of the cache or of a
        shared prefix. In a decode step, 0 marks a padding sequence.
    jobs: the table from `plan_jobs`, in a decode step.
    prefixes: for each packed sequence, the index of the shared prefix that it continues, or -1.
    """

    cu_seqlens: Tensor
    lengths: list[int] | None
    kv_lengths: Tensor
    jobs: Tensor | None = None
    prefixes: list[int] | None = None
    _plans: dict[Hashable, Any] = field(default_factory=dict)

    @classmethod
    def whole(
        cls, lengths: list[int], device: torch.device, prefixes: list[int] | None = None
    ) -> Self:
        """Describe packed sequences that have no keys in a cache.

        A shared prefix is a sequence whose length is a multiple of PREFIX_UNIT. It has no prefix
        itself, and all the sequences that continue it follow it directly.
        """
        bounds = _bounds(lengths, prefixes)
        assert not (bounds.prefix_length % PREFIX_UNIT).any()
        cu_seqlens, kv_lengths = (
            to_device(torch.from_numpy(values.astype(np.int32)), device)
            for values in (np.cumsum([0, *lengths]), bounds.prefix_length + bounds.length)
        )
        return cls(cu_seqlens, lengths, kv_lengths, prefixes=prefixes)

    @cached_property
    def bounds(self) -> Bounds:
        assert self.lengths is not None
        return _bounds(self.lengths, self.prefixes)

    @cached_property
    def stats_length(self) -> int:
        """The number of columns of the backward's `row_stats`."""
        return int(_round_up(self.bounds.query_length).sum())

    def cached[Plan](self, key: Hashable, make: Callable[[], Plan]) -> Plan:
        """Return the result of `make`, which is called once for all the layers of a forward."""
        if key not in self._plans:
            self._plans[key] = make()
        return self._plans[key]

    def work(
        self, rows_per_token: int, tile_rows: int, *, of_keys: bool = False, padded_to: int = 1
    ) -> Tensor:
        """Return the work tiles, longest first, as [tiles, 2 + len(Bounds)] int32 on the device.

        Each row holds a sequence, a tile's index in it, and the sequence's `Bounds`. The tiles are
        of queries, where the last has the most work, or `of_keys`, where the first has. Each
        sequence's length is first rounded up to a multiple of `padded_to`.
        """
        options = rows_per_token, tile_rows, of_keys, padded_to
        return self.cached(options, partial(self._work, *options))

    def _work(self, rows_per_token: int, tile_rows: int, of_keys: bool, padded_to: int) -> Tensor:
        bounds = self.bounds
        rows = _round_up(bounds.length, padded_to) * rows_per_token
        counts = _round_up(rows, tile_rows) // tile_rows
        sequence = np.repeat(np.arange(len(counts)), counts)
        tile = np.arange(len(sequence)) - np.repeat(counts.cumsum() - counts, counts)
        first = tile * tile_rows / rows_per_token
        cost = (
            bounds.query_length[sequence] - first
            if of_keys
            else bounds.prefix_length[sequence] + first
        )
        table = np.column_stack((sequence, tile, np.column_stack(bounds)[sequence]))
        table = table[np.argsort(-cost, kind="stable")].astype(np.int32)
        return to_device(torch.from_numpy(table), self.cu_seqlens.device)


def _round_up(sizes: NDArray[np.int64], tile: int = PREFIX_UNIT) -> NDArray[np.int64]:
    return sizes + -sizes % tile


def _bounds(lengths: list[int], prefixes: list[int] | None) -> Bounds:
    length, indices = np.array(lengths, np.int64), np.arange(len(lengths))
    prefix_ids = np.full(len(lengths), -1) if prefixes is None else np.array(prefixes)
    prefix, start = np.where(prefix_ids < 0, indices, prefix_ids), length.cumsum() - length
    query_length = length.copy()
    np.add.at(query_length, prefix, length * (prefix_ids >= 0))
    stats_start = _round_up(query_length).cumsum() - _round_up(query_length)
    prefix_stats_start = stats_start[prefix] + start - start[prefix]
    prefix_length = length[prefix] * (prefix_ids >= 0)
    return Bounds(
        start, length, start[prefix], prefix_length, query_length, stats_start, prefix_stats_start,
        prefix,
    )  # fmt: skip


@triton.jit
def read_work_tile(work: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, Bounds]:
    """Load one row of `Sequences.work`: the sequence, the tile and the sequence's bounds."""
    row = work + index * _COLUMNS
    bounds = Bounds(
        tl.load(row + 2), tl.load(row + 3), tl.load(row + 4), tl.load(row + 5), tl.load(row + 6),
        tl.load(row + 7), tl.load(row + 8), tl.load(row + 9),
    )  # fmt: skip
    return tl.load(row), tl.load(row + 1), bounds


@triton.jit
def locate_keys(bounds: Bounds, position: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Find the key at `position`, which lies in the sequence itself or in its shared prefix.

    Returns the start and the length of whichever holds it, and the key's row there.
    """
    is_own = position >= bounds.prefix_length
    return (
        tl.where(is_own, bounds.start, bounds.prefix_start),
        tl.where(is_own, bounds.length, bounds.prefix_length),
        tl.where(is_own, position - bounds.prefix_length, position),
    )
