"""Choose the sampler's EP size, which trades KV cache memory against all-to-all traffic.

With `rollout.ep` below `parallel.ep`, each rank gathers copies of more experts for the duration of
a rollout. Tokens then travel less, but the copies take memory from the KV cache.
"""

from collections.abc import Sequence

from megatron_fp4.config.schema import Config
from megatron_fp4.errors import UserError
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.plan.card import CACHE_SHARE, rollout_limit
from megatron_fp4.plan.sizes import GIB
from megatron_fp4.plan.stage import Stage, stages_of

# A smaller EP size must leave this share of the largest possible KV cache. With a third of the
# cache, a rollout takes 2.4 times as long.
USEFUL_CACHE_SHARE = 2 / 3


class UnsuitableRolloutEP(UserError):
    """The configured `rollout.ep` does not divide `parallel.ep`, or does not fit the GPU."""


def choose_rollout_ep(
    architecture: Architecture,
    config: Config,
    ranks: int,
    card_bytes: int | None,
    *,
    trainable: bool,
) -> int:
    """Validate `rollout.ep`. If it is unset, return the smallest size that leaves enough cache.

    `card_bytes` is the GPU's total memory, or None for no limit. A model that is not `trainable`
    has no optimizer and no BF16 copy of its NVFP4 experts.
    """
    return choose_for_stages(stages_of(architecture, config, ranks, trainable), card_bytes)


def choose_for_stages(stages: Sequence[Stage], card_bytes: int | None) -> int:
    """Apply `choose_rollout_ep` to stages that are already built."""
    config = stages[0].config
    given, largest = config.rollout.ep, config.parallel.ep
    valid = [size for size in range(1, largest + 1) if largest % size == 0]
    if given is not None and given not in valid:
        raise UnsuitableRolloutEP(
            f"rollout.ep={given} does not divide parallel.ep={largest}. "
            f"Valid sizes: {_listed(valid)}."
        )
    if given is None and not config.precision.aligned:
        # An unaligned recipe's bits depend on the layout, so it samples in the learner's.
        return largest
    if card_bytes is None:
        return given or 1

    fitting = [size for size in valid if _fits(stages, size, card_bytes)]
    if given is None:
        useful = USEFUL_CACHE_SHARE * cache_pages(stages, largest, card_bytes)
        return next((n for n in fitting if cache_pages(stages, n, card_bytes) >= useful), largest)
    # At `parallel.ep` nothing is gathered, so no other `rollout.ep` could cure a shortage.
    if given < largest and given not in fitting:
        gathered = max(stage.gathered_bytes(given) for stage in stages)
        raise UnsuitableRolloutEP(
            f"At rollout.ep={given} each rank would gather {gathered / GIB:.3g} GiB of experts, "
            f"which leaves too little memory for the rollout. "
            f"Valid sizes: {_listed(fitting or [largest])}."
        )
    return given


def cache_pages(stages: Sequence[Stage], rollout_ep: int, card_bytes: int | None) -> int:
    """Return the KV cache's pages: as many as the batch can use and every stage can hold."""
    sizes = stages[0].sizes
    pages = sizes.requests * sizes.pages_per_request + 1
    for stage in (stage for stage in stages if stage.page_bytes):
        if given := stage.config.rollout.kv_cache_gb:
            pages = min(pages, int(given * GIB // stage.page_bytes))
        elif card_bytes is not None:
            held = sum(stage.resident.values()) + stage.gathered_bytes(rollout_ep)
            held += stage.slots_bytes
            free = max(rollout_limit(card_bytes) - held, 0)
            pages = min(pages, int(free * CACHE_SHARE // stage.page_bytes))
    return pages


def _fits(stages: Sequence[Stage], rollout_ep: int, card_bytes: int) -> bool:
    """Return whether a rollout fits the GPU with room for one full-length sequence."""
    pages = cache_pages(stages, rollout_ep, card_bytes)
    peak = max(sum(stage.rollout(rollout_ep, pages).values()) for stage in stages)
    return pages >= stages[0].sizes.pages_per_request and peak <= rollout_limit(card_bytes)


def _listed(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes))
