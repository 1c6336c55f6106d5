"""The host-side plan of the Hopper backward: which program takes which keys and heads, and when.

Each step of a program reads 32 KB of queries and adds to 32 KB of sums. From HBM that would take
longer than its arithmetic. So programs that read the same queries start one after the other, and
have few heads each. Each program then finds in L2 what the previous one has just used.
"""

import numpy as np
from numpy.typing import NDArray

from ...runtime.sizes import KEY_BLOCK
from ..sequences import Bounds

_TILE = 2 * KEY_BLOCK
# While a program's heads times its sequence's length is at most this, the next program hits in L2.
_HEAD_TOKENS_IN_L2 = 8192
# With a single head, the partial sums of dK and dV cost more than L2 saves.
_MIN_HEADS = 2
# Starting a program costs about as much as this many steps.
_START_COST = 1.5


def choose_splits(bounds: Bounds, kv_heads: int, q_heads_per_kv: int, multiprocessors: int) -> int:
    """Return among how many programs to split a KV head's query heads.

    This is the fewest that suits L2, and with which no program outlasts an SM's mean work.
    """
    sequence, _, steps = _key_tiles(bounds)
    typical_length = np.average(bounds.length[sequence], weights=steps)
    most_heads = min(
        max(_HEAD_TOKENS_IN_L2 / typical_length, _MIN_HEADS),
        1.05 * kv_heads * q_heads_per_kv * steps.sum() / multiprocessors / steps.max(),
    )
    divisors = (n for n in range(1, q_heads_per_kv) if q_heads_per_kv % n == 0)
    return next((n for n in divisors if q_heads_per_kv // n <= most_heads), q_heads_per_kv)


def plan_programs(
    bounds: Bounds, all_splits: int, heads: int, multiprocessors: int
) -> NDArray[np.int64]:
    """Return a row for each program, in launch order: its split, its key tile and its `Bounds`.

    The query heads of all KV heads are divided into `all_splits` splits, of `heads` heads each.
    """
    sequence, tile, steps = (np.repeat(column, all_splits) for column in _key_tiles(bounds))
    split = np.arange(len(tile)) % all_splits
    order = np.lexsort((tile, split, sequence, -bounds.query_length[sequence]))
    # A long program near the end moves forward, so that it does not finish after all the others.
    cost = steps[order] * heads + _START_COST
    start, end = (cost.cumsum() - cost) / multiprocessors, cost.sum() / multiprocessors
    order = order[np.argsort(np.minimum(start, end - cost), kind="stable")]
    return np.column_stack((split, tile, np.column_stack(bounds)[sequence]))[order]


def _key_tiles(bounds: Bounds) -> tuple[NDArray[np.int64], ...]:
    """Return each key tile's sequence, its index there, and the query blocks that attend to it."""
    sequence, tile = np.nonzero(bounds.length[:, None] > np.arange(0, bounds.length.max(), _TILE))
    return sequence, tile, -(-bounds.query_length[sequence] // KEY_BLOCK) - 2 * tile
