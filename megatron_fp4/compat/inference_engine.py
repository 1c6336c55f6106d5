"""Megatron's inference engine and its context, with the operations that the scheduler lacks.

Upstream's engine runs a whole step by itself, and returns to the host after every token. Our
scheduler takes only its queue, chunked prefill, prefix cache, page allocator and preemption.
Public methods to advance a request by several tokens, to abort one, and to cache the pages of
sampled tokens would make this file unnecessary.
"""

import asyncio
from collections.abc import Sequence
from itertools import takewhile
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from megatron.core.inference.config import AsyncScheduleMode, InferenceConfig
from megatron.core.inference.contexts import DynamicInferenceContext
from megatron.core.inference.engines import DynamicInferenceEngine
from megatron.core.inference.engines.dynamic.requests import _weight_scoped_salt
from megatron.core.inference.inference_request import compute_block_hashes_batched
from megatron.core.inference.model_inference_wrappers.gpt.gpt_inference_wrapper import (
    GPTInferenceWrapper,
)
from megatron.core.inference.text_generation_controllers.text_generation_controller import (
    TextGenerationController,
)
from numpy.typing import NDArray


class PageTableContext(DynamicInferenceContext):
    """A request table and a page allocator, whose user holds the pages' memory.

    Upstream allocates one cache in the model's dtype, and on suspending either keeps it or drops
    the CUDA graphs. No request stays paused here, so the running requests are the first rows.
    """

    # Upstream divides a size in GiB by a page's bytes. With this value, that size is a page count.
    block_size_bytes = property(lambda _: 2**30, lambda *_: None)

    def _allocate_memory_buffer(self) -> None:
        self.memory_buffer = torch.empty(0)

    def _initialize_mha_value_pages(self, block_ids: Any) -> None:
        """Upstream zeroes new pages. Our kernels mask the slots that were never written."""

    def deallocate_inference_state_buffers(self) -> None:
        """The context holds nothing large."""

    def reinitialize_inference_state_buffers(self) -> None:
        """Forget all cached prefixes, since older weights computed them."""
        self.reset()
        self.prefix_cache_prefill_skipped_tokens = 0

    @property
    def page_table(self) -> NDArray[np.int32]:
        """A view of the running requests' pages: [requests, max pages], with -1 for no page."""
        return self.request_to_kv_block_ids[: self.total_request_count].numpy()

    def can_reserve_pages(self, kv_lengths: NDArray[np.int64]) -> bool:
        return self.kv_block_allocator.is_memory_available(int(self._missing(kv_lengths).sum()))

    def reserve_pages(self, kv_lengths: NDArray[np.int64]) -> None:
        """Give each running request the pages for so many keys. Upstream adds one at a time."""
        if (missing := self._missing(kv_lengths)).any():
            pages = self.kv_block_allocator.allocate_memory_blocks(int(missing.sum()))
            self.page_table[missing] = pages.numpy()

    def set_kv_lengths(self, kv_lengths: NDArray[np.int64]) -> None:
        """Put the rows in the state that a one-token step ending at `kv_lengths` keys leaves.

        The pages beyond those keys are released. `update_requests` must follow.
        """
        rows, table, last = slice(self.total_request_count), self.page_table, kv_lengths - 1
        columns, slots = np.divmod(last, self.block_size_tokens)
        is_unused = (np.arange(table.shape[1]) > columns[:, None]) & (table >= 0)
        self.kv_block_allocator.release_memory_blocks(torch.from_numpy(table[is_unused]))
        table[is_unused] = -1
        self.request_kv_block_counts[rows] = torch.from_numpy(columns + 1)
        self.request_kv_length_offsets[rows] = torch.from_numpy(last)
        self.request_last_kv_block_id[rows] = torch.from_numpy(table[np.arange(len(last)), columns])
        self.request_last_kv_block_offset[rows] = torch.from_numpy(slots)

    def _missing(self, kv_lengths: NDArray[np.int64]) -> NDArray[np.bool_]:
        table = self.page_table
        starts = np.arange(table.shape[1]) * self.block_size_tokens
        return (starts < kv_lengths[:, None]) & (table < 0)


class Engine(DynamicInferenceEngine):
    """An engine that only schedules, over `pages` pages. It starts suspended."""

    def __init__(self, model: Any, pages: int, **settings: Any) -> None:
        config = InferenceConfig(
            buffer_size_gb=pages,
            enable_chunked_prefill=True,
            async_sched_mode=AsyncScheduleMode.LEGACY,
            start_suspended=True,
            gc_mode="default",
            **settings,
        )
        context = PageTableContext(model_config=model.config, inference_config=config)
        # The engine requires a controller, but this one is never asked to run a step.
        wrapper, tokenizer = GPTInferenceWrapper(model, context), SimpleNamespace(eod=None)
        super().__init__(TextGenerationController(wrapper, tokenizer), context)

    def drop_request(self, request_id: int) -> None:
        """Forget a request that is queued, partly prefilled, or no longer in the context."""
        context = self.context
        del self.requests[request_id]
        if request_id in self.waiting_request_ids:
            self.waiting_request_ids.remove(request_id)
        if request_id == context.chunked_prefill_request_id:
            # Between two chunks, its row is hidden just past the running requests.
            row = torch.tensor([context.total_request_count])
            context.release_memory_blocks_from_request_indexes(row)
            context.chunked_prefill_request_id = -1

    def suspend(self) -> None:
        """Suspend, and drop the unfinished requests that upstream would take up again."""
        self.requests.clear()
        self.waiting_request_ids.clear()
        # Scheduling leaves notifications on a global event loop, which would keep the model and
        # its process groups alive until they have run.
        self._run_coroutine_sync(asyncio.sleep(0))
        super().suspend()

    def cache_pages(self, token_ids: Sequence[int], pages: Sequence[int]) -> None:
        """Enter the full `pages` of `token_ids` in the prefix cache, which takes only prompts.

        One hash must never name two pages. So this stops short of any page that the engine will
        enter by itself, for the request that is between two chunks of its prefill.
        """
        context, hashes = self.context, self._page_hashes(token_ids)
        chunked = context.chunked_prefill_request_id
        reserved = set(self.get_request(chunked).precomputed_block_hashes if chunked >= 0 else ())
        cached = context.prefix_cache_registry.kv_hash_to_block_id
        missing = (index for index, hash_ in enumerate(hashes) if hash_ not in cached)
        indices = list(takewhile(lambda index: hashes[index] not in reserved, missing))
        parents = [0, *hashes]
        context.kv_block_allocator.register_kv_block_hashes(
            [int(pages[index]) for index in indices],
            [hashes[index] for index in indices],
            [parents[index] for index in indices],
        )

    def mark_evictable(self, token_ids: Sequence[int], first_page: int) -> None:
        """Make the cached pages of `token_ids`, from `first_page` on, the first to be reused."""
        cached = self.context.prefix_cache_registry.kv_hash_to_block_id
        pages = [cached[h] for h in self._page_hashes(token_ids)[first_page:] if h in cached]
        state = self.context.kv_block_allocator.pc_state
        state.update_timestamps(torch.tensor(pages, dtype=torch.int64), -1)

    def _page_hashes(self, token_ids: Sequence[int]) -> list[int]:
        ids = torch.tensor(token_ids, dtype=torch.int64)
        salt = _weight_scoped_salt(self._weight_epoch, None)
        return compute_block_hashes_batched(ids, self.context.block_size_tokens, salt)
