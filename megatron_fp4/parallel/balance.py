"""Share work evenly."""

import heapq
from collections.abc import Sequence


def balance(sizes: Sequence[int], bins: int) -> list[list[int]]:
    """The indices of `sizes` in `bins` lists of similar total: largest first, into the emptiest."""
    shares: list[list[int]] = [[] for _ in range(bins)]
    totals = [(0, index) for index in range(bins)]
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        total, index = totals[0]
        shares[index].append(item)
        heapq.heapreplace(totals, (total + sizes[item], index))
    return [sorted(share) for share in shares]
