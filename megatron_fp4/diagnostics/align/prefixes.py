"""Give each token a number that identifies it in any batch, on either side.

A token's values may depend only on the tokens before it, so its prefix is its identity. It keeps
its number through packing, chunked prefill, the prefix cache, preemption and a move to another
rank.
"""

from collections.abc import Iterable
from itertools import pairwise

from torch import Tensor

from megatron_fp4.model.forward_context import ForwardContext

UNTAPPED = -1
_ROOT = -2


class Prefixes:
    """A trie that numbers the distinct prefixes of `sequences` from 0."""

    def __init__(self, sequences: Iterable[list[int]]) -> None:
        self._children: dict[tuple[int, int], int] = {}
        # The number of the token that each (page, slot) of the KV cache holds.
        self._cached: dict[tuple[int, int], int] = {}
        for sequence in sequences:
            number = _ROOT
            for token in sequence:
                number = self._children.setdefault((number, token), len(self._children))

    def __len__(self) -> int:
        return len(self._children)

    def identify(self, tokens: Tensor, context: ForwardContext) -> list[int]:
        """Return the number of each of a forward's `tokens` [tokens] int64.

        Padding, and any token that is not in the trie, gets UNTAPPED.
        """
        if context.padding is not None:
            tokens = tokens.masked_fill(context.padding, -1)
        ids = tokens.tolist()
        positions = context.positions.tolist()
        cache = context.cache
        if cache is not None:
            page_size, pages = cache.layers[0].page_size, cache.layers[0].pages.tolist()
            places = list(zip(cache.pages.tolist(), cache.slots.tolist(), strict=True))
        numbers = [UNTAPPED] * len(ids)
        edges, prefixes = context.sequences.cu_seqlens.tolist(), context.sequences.prefixes
        for sequence, (first, end) in enumerate(pairwise(edges)):
            number = _ROOT
            if prefixes and prefixes[sequence] >= 0:
                number = numbers[edges[prefixes[sequence] + 1] - 1]
            elif first < end and positions[first] > 0:
                page, slot = divmod(positions[first] - 1, page_size)
                number = self._cached.get((pages[sequence][page], slot), UNTAPPED)
            for row in range(first, end):
                number = numbers[row] = self._children.get((number, ids[row]), UNTAPPED)
                if cache is not None:
                    self._cached[places[row]] = number
        return numbers
