"""The memory of the sampler's cache, laid out as each layer's mixer describes it.

Attention keeps keys and values in pages, and a delta-net keeps its recurrent state in one slot for
each running sequence. The scheduler decides which sequence has which page and slot.
"""

import torch
from torch import Tensor

from megatron_fp4.families.cache_layout import CacheTensor
from megatron_fp4.families.drafter import DrafterShape
from megatron_fp4.model.forward_context import CacheContext
from megatron_fp4.model.policy import Policy
from megatron_fp4.parallel import world
from megatron_fp4_kernels.attention import PagedCache
from megatron_fp4_kernels.delta_net import StateCache


class Cache:
    """The cache of this rank's layers and heads. It holds no memory until `allocate`.

    `page_bytes` and `slot_bytes` are the sizes of one page and of one slot, over all those layers.
    A slot has room for a decode step with `drafts` draft tokens. With a learned `drafter`, each
    page also holds the keys and values of all its heads.
    """

    def __init__(self, policy: Policy, drafts: int, drafter: DrafterShape | None = None) -> None:
        tp, kv_cache = policy.config.tensor_model_parallel_size, policy.precision.kv_cache
        mixers = policy.architecture.mixers
        layouts = [mixers[layer].cache_layout(tp, kv_cache, drafts) for layer in policy.operators]
        drafter_layouts = [drafter.attention.cache_layout(1, kv_cache)] if drafter else []
        self.page_bytes = sum(layout.page_bytes for layout in (*layouts, *drafter_layouts))
        self.slot_bytes = sum(layout.slot_bytes for layout in layouts)
        self._pages = _Pool([layout.page for layout in layouts if layout.page])
        self._slots = _Pool([layout.slot for layout in layouts if layout.slot])
        self._drafter_pages = _Pool([layout.page for layout in drafter_layouts])

    @property
    def nbytes(self) -> int:
        """The bytes that are allocated now."""
        pools = (self._pages, self._slots, self._drafter_pages)
        return sum(tensor.nbytes for pool in pools for tensor in pool.tensors)

    def allocate(self, pages: int, slots: int) -> None:
        """Allocate uninitialised memory. No kernel reads a place before it has been written."""
        self._pages.allocate(pages)
        self._slots.allocate(slots)
        self._drafter_pages.allocate(pages)

    def free(self) -> None:
        self._pages.tensors, self._slots.tensors, self._drafter_pages.tensors = [], [], []

    def step(
        self, page_table: Tensor, pages: Tensor, offsets: Tensor, state_slots: Tensor
    ) -> CacheContext:
        """Return the views through which one forward reads and writes the cache.

        page_table: [sequences, max pages] int32, each sequence's pages in order.
        pages, offsets: [tokens] int64, the page and the place in it to which each token writes.
        state_slots: [sequences] int32, each sequence's slot.
        """
        states = [StateCache(*tensors) for tensors in self._slots.layers()]
        return CacheContext(_paged(self._pages, page_table), pages, offsets, states, state_slots)

    def drafter_layer(self, page_table: Tensor) -> PagedCache:
        """Return the learned drafter's keys and values. `page_table` is as in `step`."""
        return _paged(self._drafter_pages, page_table)[0]


class _Pool:
    """The pages, or the slots, of layers that all have the same layout.

    Kernels find a layer's tensors through its row of `_addresses` [layers, 4] int64. That table is
    never reallocated, so a CUDA graph stays valid when the memory is freed and allocated again.
    """

    def __init__(self, layouts: list[tuple[CacheTensor, ...]]) -> None:
        (self._layout,) = set(layouts) or {()}
        self._addresses = torch.zeros(len(layouts), 4, dtype=torch.int64, device=world.device())
        self.tensors: list[Tensor] = []

    def allocate(self, entries: int) -> None:
        """Allocate each tensor of the layout as [layers, entries, ...], and note its addresses."""
        addresses = self._addresses
        self.tensors = [
            addresses.new_empty((len(addresses), entries, *shape), dtype=getattr(torch, dtype))
            for shape, dtype in self._layout
        ]
        for column, tensor in enumerate(self.tensors):
            addresses[:, column] = torch.tensor([layer.data_ptr() for layer in tensor])

    def layers(self) -> list[tuple[Tensor, ...]]:
        """Return each layer's tensors, followed by its row of addresses."""
        return list(zip(*self.tensors, self._addresses, strict=True))


def _paged(pool: _Pool, page_table: Tensor) -> list[PagedCache]:
    return [
        PagedCache(keys, values, addresses, page_table, *fp8_scales)
        for keys, values, *fp8_scales, addresses in pool.layers()
    ]
