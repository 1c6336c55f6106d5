"""Assign sequences to micro-batches, balanced over the data-parallel replicas."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from megatron_fp4.parallel.balance import balance
from megatron_fp4.rollouts.record import Rollout
from megatron_fp4_kernels.attention import PREFIX_UNIT
from megatron_fp4_kernels.runtime.sizes import cdiv

# plan[replica][micro_batch] is a list of rollout indices.
BatchPlan = list[list[list[int]]]


def shareable_tokens(rollout: Rollout) -> int:
    """Return the length of the prompt prefix that a micro-batch can compute once for a group."""
    return (len(rollout.prompt_ids) - 1) // PREFIX_UNIT * PREFIX_UNIT


def group_by_prefix(
    rollouts: Sequence[Rollout], indices: Iterable[int], shares_prefixes: bool
) -> list[list[int]]:
    """Group the `indices` whose rollouts have the same shareable prefix.

    Groups are in order of first appearance. Without `shares_prefixes`, each index is a group.
    """
    if not shares_prefixes:
        return [[index] for index in indices]
    found: dict[bytes | int, list[int]] = defaultdict(list)
    for index in indices:
        prefix = rollouts[index].prompt_ids[: shareable_tokens(rollouts[index])]
        found[prefix.tobytes() or index].append(index)
    return list(found.values())


def packed_tokens(rollouts: Sequence[Rollout], members: list[int], shares_prefixes: bool) -> int:
    """Return the tokens in a micro-batch of the rollouts at the indices `members`."""
    groups = group_by_prefix(rollouts, members, shares_prefixes)
    saved = sum((len(same) - 1) * shareable_tokens(rollouts[same[0]]) for same in groups)
    return sum(rollouts[index].input_length for index in members) - saved


def plan_micro_batches(
    rollouts: Sequence[Rollout], limit: int, replicas: int, shares_prefixes: bool = True
) -> BatchPlan:
    """Split `rollouts` into micro-batches, with equally many for each replica.

    A micro-batch has at most `limit` tokens, unless it is a single longer sequence. Keeping a group
    together computes its prompt once, but single sequences pack more evenly. Both are tried. The
    plan with fewer micro-batches wins, or else the one with fewer tokens on the busiest replica.
    """

    def tokens(members: list[int]) -> int:
        return packed_tokens(rollouts, members, shares_prefixes)

    def plan_for(units: list[list[int]]) -> BatchPlan:
        bins = _pack_bins(list(map(tokens, units)), limit, replicas)
        batches = [sorted(index for unit in bin_ for index in units[unit]) for bin_ in bins]
        # Micro-batches of similar size run at the same time, so replicas wait little.
        batches.sort(key=tokens, reverse=True)
        return [batches[replica::replicas] for replica in range(replicas)]

    group_parts = []
    for group in group_by_prefix(rollouts, range(len(rollouts)), shares_prefixes):
        shared = shareable_tokens(rollouts[group[0]])
        own = [rollouts[index].input_length - shared for index in group]
        parts = _pack_bins(own, max(limit - shared, 1), 1)
        group_parts += [[group[member] for member in part] for part in parts if part]
    plans = [plan_for([[index] for index in range(len(rollouts))])]
    if len(group_parts) < len(rollouts):
        plans.append(plan_for(group_parts))
    return min(plans, key=lambda plan: (len(plan[0]), sum(map(tokens, plan[0]))))


def _pack_bins(sizes: Sequence[int], limit: int, multiple: int) -> list[list[int]]:
    """Pack the indices of `sizes` into few bins, whose number is a multiple of `multiple`.

    Each bin holds a total size of at most `limit`, or a single item.
    """
    count = max(cdiv(sum(min(size, limit) for size in sizes), limit * multiple), 1)
    while True:
        bins = balance(sizes, count * multiple)
        if all(len(bin_) <= 1 or sum(sizes[i] for i in bin_) <= limit for bin_ in bins):
            return bins
        count += 1 + count // 32
