"""Balance items of different sizes over a number of bins."""

import heapq
from collections.abc import Sequence


def balance(sizes: Sequence[int], bins: int) -> list[list[int]]:
    """Split the indices of `sizes` into `bins` lists with similar totals.

    This is the greedy LPT rule: the largest remaining item goes to the emptiest bin.
    """
    contents: list[list[int]] = [[] for _ in range(bins)]
    totals = [(0, index) for index in range(bins)]
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        total, index = totals[0]
        contents[index].append(item)
        heapq.heapreplace(totals, (total + sizes[item], index))
    return [sorted(content) for content in contents]
