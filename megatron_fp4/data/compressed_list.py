"""A list that stays compressed: millions of rows as Python objects would take gigabytes."""

import pickle
from collections.abc import Iterable, Iterator
from itertools import batched

import pyarrow as pa

_BLOCK_ITEMS = 64


class CompressedList[T]:
    """A read-only list in LZ4 blocks. Every read unpacks one block and returns a fresh copy."""

    def __init__(self, items: Iterable[T]) -> None:
        self._codec = pa.Codec("lz4_raw")
        self._blocks: list[tuple[bytes, int]] = []
        self._length = 0
        for block in batched(items, _BLOCK_ITEMS):
            pickled = pickle.dumps(block)
            self._blocks.append((self._codec.compress(pickled, asbytes=True), len(pickled)))
            self._length += len(block)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        return (item for block in range(len(self._blocks)) for item in self._unpack(block))

    def __getitem__(self, index: int) -> T:
        block, offset = divmod(range(self._length)[index], _BLOCK_ITEMS)
        return self._unpack(block)[offset]

    def _unpack(self, block: int) -> tuple[T, ...]:
        return pickle.loads(self._codec.decompress(*self._blocks[block]))
