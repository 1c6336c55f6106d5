"""Keeps rows compressed in memory, since millions of Python objects would take gigabytes."""

import pickle
from collections.abc import Iterable, Iterator
from itertools import batched

import pyarrow as pa

_BLOCK_ITEMS = 64


class CompressedList[T]:
    """A read-only list in LZ4 blocks. Each read decompresses a block and returns a copy.

    Each item is pickled separately, so that a read unpickles one item and not its whole block.
    """

    def __init__(self, items: Iterable[T]) -> None:
        self._codec = pa.Codec("lz4_raw")
        self._blocks: list[tuple[bytes, int]] = []
        self._length = 0
        for block in batched(map(pickle.dumps, items), _BLOCK_ITEMS):
            pickled = pickle.dumps(block)
            self._blocks.append((self._codec.compress(pickled, asbytes=True), len(pickled)))
            self._length += len(block)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        for block in range(len(self._blocks)):
            yield from map(pickle.loads, self._decompress(block))

    def __getitem__(self, index: int) -> T:
        block, offset = divmod(range(self._length)[index], _BLOCK_ITEMS)
        return pickle.loads(self._decompress(block)[offset])

    def _decompress(self, block: int) -> tuple[bytes, ...]:
        return pickle.loads(self._codec.decompress(*self._blocks[block]))
