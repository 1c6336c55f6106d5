"""Size the sampler's batches and its KV cache for a rollout."""

import os
from dataclasses import dataclass
from typing import NamedTuple

import psutil
import torch

from megatron_fp4.config.sampling import RolloutConfig
from megatron_fp4.errors import UserError
from megatron_fp4.families.cache_layout import PAGE_TOKENS
from megatron_fp4.families.drafter import DrafterShape
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world
from megatron_fp4.plan.card import CACHE_SHARE
from megatron_fp4.sampler.cache import Cache
from megatron_fp4_kernels.runtime.sizes import cdiv, round_up


class Capacity(NamedTuple):
    """What a rollout asks of a replica's sampler.

    requests: how many it would decode at a time.
    tokens: the longest sequence, which the KV cache must hold.
    optional_tokens: a greater length to allow as far as the KV cache holds it.
    """

    requests: int
    tokens: int
    optional_tokens: int = 0


@dataclass(frozen=True)
class Limits:
    """The sizes for which a scheduler and its model runner are built.

    sequences: the most that are admitted at a time.
    batch_tokens: the most tokens in one prefill.
    length: the longest sequence that the page table can describe.
    drafts: the most draft tokens of one sequence in a decode step.
    pages: the size of the KV cache. Padding tokens write to its last page.
    """

    sequences: int
    batch_tokens: int
    length: int
    drafts: int
    pages: int

    @property
    def cache_tokens(self) -> int:
        return self.padding_page * PAGE_TOKENS

    @property
    def padding_page(self) -> int:
        return self.pages - 1

    @property
    def page_table_width(self) -> int:
        return cdiv(self.length + self.drafts, PAGE_TOKENS)


def fit_limits(
    policy: Policy, config: RolloutConfig, capacity: Capacity, drafter: DrafterShape | None
) -> Limits:
    """Return the limits that serve `capacity` in the free memory. Every rank must call this."""
    tp = policy.config.tensor_model_parallel_size
    batch_tokens = round_up(config.max_batch_tokens, tp)
    sequences = min(round_up(capacity.requests, tp), batch_tokens)
    length = max(capacity.tokens, capacity.optional_tokens)
    # Under `naive-nvfp4` a token depends on its neighbours in the batch, so drafts would change it.
    drafts = policy.architecture.limit_drafts(config.draft_tokens) * policy.precision.aligned

    cache = Cache(policy, drafts, drafter)
    page_bytes, state_bytes = cache.page_bytes, sequences * cache.slot_bytes
    free = (_free_bytes() - state_bytes) * CACHE_SHARE
    allowed = config.kv_cache_gb * 2**30 if config.kv_cache_gb else free
    # Each sequence has one more page for its last drafts, and padding has a page too.
    wanted = sequences * (cdiv(length, PAGE_TOKENS) + 1) + 1
    # A pipeline stage that has only delta-nets needs no memory for its pages.
    own_pages = min(wanted, int(allowed // page_bytes)) if page_bytes else wanted
    page_counts, unmet = zip(*world.gather((own_pages, state_bytes * (free < 0))), strict=True)
    if max(unmet):
        raise UserError(
            f"The delta-nets' states for {sequences} requests need {max(unmet) / 2**30:.3g} GiB, "
            "which is more than is free. Lower rollout.max_requests, or raise parallel.tp."
        )
    pages, needed = min(page_counts), cdiv(capacity.tokens, PAGE_TOKENS) + 1
    if pages < needed:
        raise UserError(
            f"The KV cache has {pages * page_bytes / 2**30:.3g} GiB, but a sequence of "
            f"{capacity.tokens} tokens needs {needed * page_bytes / 2**30:.3g}. Raise "
            "rollout.kv_cache_gb or parallel.tp, or lower rollout.max_new_tokens."
        )
    return Limits(sequences, batch_tokens, length, drafts, pages)


def _free_bytes() -> int:
    """Return this rank's share of the free memory on its GPU, or of half the host's."""
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not torch.cuda.is_available():
        return psutil.virtual_memory().available // (2 * local_ranks)
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0] // cdiv(local_ranks, torch.cuda.device_count())
