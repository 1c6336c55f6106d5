"""How a batch's tokens divide into sequences, and the sequences' tiles among programs."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from ..runtime.kernel_path import to_device
from ..runtime.tiles import KEY_BLOCK

# A shared prefix is whole tiles of keys, so that no tile lies in two sequences.
PREFIX_UNIT = 2 * KEY_BLOCK


class Spans(NamedTuple):
    """Where each sequence's tokens are in the batch. A kernel reads the same of its one sequence.

    prefix_start, prefix_length: the tokens that come before its own.
    reach: how many tokens from `start` on attend to its keys.
    terms, prefix_terms: where the backward keeps its rows' terms, for its own keys and for its
        prefix's. The first is padded to whole tiles.
    """

    start: NDArray[np.int64]
    length: NDArray[np.int64]
    prefix_start: NDArray[np.int64]
    prefix_length: NDArray[np.int64]
    reach: NDArray[np.int64]
    terms: NDArray[np.int64]
    prefix_terms: NDArray[np.int64]


_COLUMNS = tl.constexpr(2 + len(Spans._fields))


@dataclass(frozen=True)
class Sequences:
    """The sequences of one forward.

    cu_seqlens: [sequences + 1] int32, each sequence's first token in the batch.
    lengths: the differences of `cu_seqlens`, on the host. None in a decode step, where all
        sequences have equally many tokens and nothing on the host may shape the launch.
    kv_lengths: [sequences] int32, each sequence's keys, those of a cache or a prefix included.
        In a decode step, 0 marks a sequence that is only padding.
    jobs: a decode step's, from `plan_jobs`.
    prefixes: for each packed sequence, the one that it continues, or -1.
    """

    cu_seqlens: Tensor
    lengths: list[int] | None
    kv_lengths: Tensor
    jobs: Tensor | None = None
    prefixes: list[int] | None = None
    _work: dict[tuple[int, int, bool, int], Tensor] = field(default_factory=dict)

    @classmethod
    def whole(
        cls, lengths: list[int], device: torch.device, prefixes: list[int] | None = None
    ) -> Self:
        """Sequences of which nothing is cached.

        A prefix is a multiple of PREFIX_UNIT long, has no prefix itself, and is followed directly
        by all that continue it.
        """
        spans = _spans(lengths, prefixes)
        assert not (spans.prefix_length % PREFIX_UNIT).any()
        cu_seqlens, kv_lengths = (
            to_device(torch.from_numpy(values.astype(np.int32)), device)
            for values in (np.cumsum([0, *lengths]), spans.prefix_length + spans.length)
        )
        return cls(cu_seqlens, lengths, kv_lengths, prefixes=prefixes)

    @cached_property
    def spans(self) -> Spans:
        assert self.lengths is not None
        return _spans(self.lengths, self.prefixes)

    @cached_property
    def padded_terms(self) -> int:
        return int(_whole_tiles(self.spans.reach).sum())

    @cached_property
    def key_tile_work(self) -> tuple[int, int]:
        """The tiles of queries that attend to a tile of keys: summed over those, and at most."""
        keys, queries = (
            _whole_tiles(tokens) // PREFIX_UNIT for tokens in (self.spans.length, self.spans.reach)
        )
        return int((keys * queries - keys * (keys - 1) // 2).sum()), int(queries.max())

    def work(
        self, rows_per_token: int, tile_rows: int, *, of_keys: bool = False, padded_to: int = 1
    ) -> Tensor:
        """A row for each program, which `read_work` opens. The longest job comes first.

        A late tile of queries has the most keys, and an early tile of keys the most queries.
        """
        key = (rows_per_token, tile_rows, of_keys, padded_to)
        if key not in self._work:
            spans = self.spans
            rows = _whole_tiles(spans.length, padded_to) * rows_per_token
            counts = _whole_tiles(rows, tile_rows) // tile_rows
            sequence = np.repeat(np.arange(len(counts)), counts)
            tile = np.arange(len(sequence)) - np.repeat(counts.cumsum() - counts, counts)
            first = tile * tile_rows / rows_per_token
            seen = (
                spans.reach[sequence] - first if of_keys else spans.prefix_length[sequence] + first
            )
            table = np.column_stack((sequence, tile, np.column_stack(spans)[sequence]))
            table = table[np.argsort(-seen, kind="stable")].astype(np.int32)
            self._work[key] = to_device(torch.from_numpy(table), self.cu_seqlens.device)
        return self._work[key]


def _whole_tiles(sizes: NDArray[np.int64], tile: int = PREFIX_UNIT) -> NDArray[np.int64]:
    return sizes + -sizes % tile


def _spans(lengths: list[int], prefixes: list[int] | None) -> Spans:
    length, own = np.array(lengths, np.int64), np.arange(len(lengths))
    given = np.full(len(lengths), -1) if prefixes is None else np.array(prefixes)
    prefix, start = np.where(given < 0, own, given), length.cumsum() - length
    reach = length.copy()
    np.add.at(reach, prefix, length * (given >= 0))
    terms = _whole_tiles(reach).cumsum() - _whole_tiles(reach)
    prefix_terms = terms[prefix] + start - start[prefix]
    prefix_length = length[prefix] * (given >= 0)
    return Spans(start, length, start[prefix], prefix_length, reach, terms, prefix_terms)


@triton.jit
def read_work(work: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, Spans]:
    """The sequence, the tile and the spans of one row of `Sequences.work`."""
    row = work + index * _COLUMNS
    spans = Spans(
        tl.load(row + 2), tl.load(row + 3), tl.load(row + 4), tl.load(row + 5), tl.load(row + 6),
        tl.load(row + 7), tl.load(row + 8),
    )  # fmt: skip
    return tl.load(row), tl.load(row + 1), spans


@triton.jit
def locate_keys(spans: Spans, position: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The start and length of the sequence that holds the key at `position`, and its row there."""
    is_own = position >= spans.prefix_length
    return (
        tl.where(is_own, spans.start, spans.prefix_start),
        tl.where(is_own, spans.length, spans.prefix_length),
        tl.where(is_own, position - spans.prefix_length, position),
    )
