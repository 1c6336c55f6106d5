"""Megatron's inference context and engine, as far as they have only private seams."""

import asyncio
from typing import Any

import torch
from megatron.core.inference.contexts import DynamicInferenceContext
from megatron.core.inference.engines.dynamic.requests import _weight_scoped_salt


class CachelessContext(DynamicInferenceContext):
    """A request table and page allocator that leaves the pages' memory to its user.

    Upstream allocates one cache in the model's type, and on suspending either keeps it or drops
    the CUDA graphs. A cache that could be handed in would make this unnecessary.
    """

    def _allocate_memory_buffer(self) -> None:
        self.memory_buffer = torch.empty(0)

    def _initialize_mha_value_pages(self, block_ids: Any) -> None:
        """Upstream zeroes new pages. Our kernels mask what was never written instead."""

    def deallocate_inference_state_buffers(self) -> None:
        """There is nothing large to free."""

    def reinitialize_inference_state_buffers(self) -> None:
        """Forget all prefixes, which other weights computed."""
        self.reset()


def finish_notifications(engine: Any) -> None:
    """Run the tasks that a last prefill, or a resume with no step, has left on the event loop.

    Upstream's loop is a global, so they would keep the model and its process groups alive.
    """
    engine._run_coroutine_sync(asyncio.sleep(0))


def prefix_salt(engine: Any) -> str | None:
    """What the engine mixes into its prefixes' hashes until it is next resumed.

    A prefix cache that took in sampled tokens itself would make this unnecessary.
    """
    return _weight_scoped_salt(engine._weight_epoch, None)


def take_prefix_tokens(engine: Any) -> int:
    """The prompt tokens that the prefix cache has served since the last call.

    Upstream counts them, but reports them only in its log.
    """
    tokens, engine._prefill_tokens_skipped = engine._prefill_tokens_skipped, 0
    return tokens
