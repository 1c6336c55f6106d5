"""Size and assemble Megatron's inference engine."""

import os
from dataclasses import dataclass

import psutil
import torch
from megatron.core.inference.config import AsyncScheduleMode, InferenceConfig
from megatron.core.inference.engines import DynamicInferenceEngine

from megatron_fp4.compat.inference_context import CachelessContext
from megatron_fp4.config.sampling import RolloutConfig
from megatron_fp4.errors import UserError
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world
from megatron_fp4.parallel.experts import ExpertNetwork
from megatron_fp4.plan.sizes import most_drafts
from megatron_fp4.sampler.bursts import MOST_STEPS, Bursts
from megatron_fp4.sampler.controller import Controller
from megatron_fp4.sampler.decode import Burst, DecodeBatch
from megatron_fp4.sampler.draft_budget import DraftBudget
from megatron_fp4.sampler.drafts import Drafter, NgramDrafter
from megatron_fp4.sampler.kv_cache import PAGE_TOKENS, KVCache
from megatron_fp4.sampler.states import RequestStates
from megatron_fp4_kernels.runtime.sizes import cdiv, round_up

# Of the free memory, the rest being for the prefill's activations and the logits.
CACHE_SHARE = 0.8


@dataclass(frozen=True)
class Capacity:
    """How many responses a replica decodes at a time, and the longest sequence.

    Sequences may be as long as `wished_tokens` too, if the KV cache turns out to hold one.
    """

    requests: int
    tokens: int
    wished_tokens: int = 0

    @property
    def most_tokens(self) -> int:
        return max(self.tokens, self.wished_tokens)


def build_engine(
    policy: Policy,
    config: RolloutConfig,
    stop_ids: tuple[int, ...],
    capacity: Capacity,
    network: ExpertNetwork,
    drafter: Drafter | None = None,
) -> DynamicInferenceEngine:
    """A suspended engine, whose KV cache is not allocated. By default n-grams make the drafts."""
    tp = policy.config.tensor_model_parallel_size
    batch_tokens = round_up(config.max_batch_tokens, tp)
    requests = min(round_up(capacity.requests, tp), batch_tokens)
    # The control's attention waits for the host, and its tokens depend on their neighbours.
    is_aligned = policy.precision.aligned
    drafts = most_drafts(policy.architecture, config.draft_tokens) if is_aligned else 0
    cache = KVCache(policy)
    states = RequestStates(policy, requests, drafts)
    pages = _cache_pages(config, cache.page_bytes(), states, capacity)
    context = CachelessContext(
        model_config=policy.config,
        inference_config=InferenceConfig(
            block_size_tokens=PAGE_TOKENS,
            buffer_size_gb=pages * cache.page_bytes(in_bf16=True) / 2**30,
            max_requests=requests,
            max_tokens=batch_tokens,
            max_sequence_length=capacity.most_tokens + drafts,
            enable_chunked_prefill=True,
            enable_prefix_caching=config.prefix_cache,
            async_sched_mode=AsyncScheduleMode.LEGACY,
            start_suspended=True,
            gc_mode="default",
        ),
    )
    batch = DecodeBatch(
        policy,
        cache,
        states,
        network,
        (drafter or NgramDrafter(requests * capacity.tokens)) if drafts else None,
        stop_ids,
        largest=Burst(MOST_STEPS, requests, drafts),
        page_table_width=context.max_kv_block_count,
        spare_page=context.kv_block_allocator.dummy_block_idx,
    )
    budget = DraftBudget(policy.architecture, policy.precision, drafts)
    bursts = Bursts(batch, budget, fixed_shapes=config.cuda_graphs and is_aligned)
    return DynamicInferenceEngine(Controller(context, bursts, stop_ids), context)


def _cache_pages(
    config: RolloutConfig, page: int, states: RequestStates, capacity: Capacity
) -> int:
    requests, free = states.slots, (_free_bytes() - states.nbytes) * CACHE_SHARE
    # One more page for each request takes its last drafts, and one takes the padding.
    wanted = requests * (cdiv(capacity.most_tokens, PAGE_TOKENS) + 1) + 1
    tokens = capacity.tokens
    per_request = cdiv(tokens, PAGE_TOKENS)
    allowed = config.kv_cache_gb * 2**30 if config.kv_cache_gb else free
    # A pipeline stage that has only delta-nets needs no memory for its pages.
    held = min(wanted, int(allowed // page)) if page else wanted
    counts, lacking = zip(*world.gather((held, states.nbytes * (free < 0))), strict=True)
    if max(lacking):
        raise UserError(
            f"The delta-nets' states for {requests} requests need {max(lacking) / 2**30:.3g} GiB, "
            "which is more than is free. Lower rollout.max_requests, or raise parallel.tp."
        )
    pages = min(counts)
    if pages < per_request + 1:
        raise UserError(
            f"The KV cache has {pages * page / 2**30:.3g} GiB, but a sequence of {tokens} tokens "
            f"needs {(per_request + 1) * page / 2**30:.3g}. Raise rollout.kv_cache_gb or "
            "parallel.tp, or lower rollout.max_new_tokens."
        )
    return pages


def _free_bytes() -> int:
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not torch.cuda.is_available():
        return psutil.virtual_memory().available // (2 * local_ranks)
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0] // cdiv(local_ranks, torch.cuda.device_count())
