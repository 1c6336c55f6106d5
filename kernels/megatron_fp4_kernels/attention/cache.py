"""One layer's view of the paged KV cache, in BF16 or FP8."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import fp8_kv


@dataclass(frozen=True)
class PagedCache:
    """The keys and values of one layer. Unused slots may hold anything, even NaN.

    keys, values: [pages, KV heads, page size, D] BF16 or float8_e4m3fn.
    addresses: [3] int64, the data pointers of `keys`, `values` and `scales`. Kernels read the
        pointers from here, so a CUDA graph stays valid when the cache is freed and reallocated.
    pages: [sequences, max pages] int32, the page table: each sequence's pages in order.
    scales: [pages, KV heads, 2, page size] FP32, the scales of FP8 keys and values. None in BF16.
    """

    keys: Tensor
    values: Tensor
    addresses: Tensor
    pages: Tensor
    scales: Tensor | None = None

    @property
    def page_size(self) -> int:
        return self.keys.shape[2]

    @property
    def is_fp8(self) -> bool:
        return self.scales is not None

    def read(self, pages: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and values at `pages` and `slots` [...], each [..., KV heads, D] BF16."""
        keys, values = self.keys[pages, :, slots], self.values[pages, :, slots]
        if self.scales is None:
            return keys, values
        key_scales, value_scales = self.scales[pages, :, :, slots].unbind(-1)
        return fp8_kv.decode_reference(keys, key_scales), fp8_kv.decode_reference(
            values, value_scales
        )


class CacheWrite(NamedTuple):
    """Where a forward's new keys and values go: the last arguments of `append_to_cache`."""

    cache: PagedCache
    pages: Tensor
    slots: Tensor


def append_to_cache(qkv: Tensor, cache: PagedCache, pages: Tensor, slots: Tensor) -> None:
    """Write each token's key and value to the cache. An FP8 cache quantises them.

    qkv: [tokens, KV heads, q_heads_per_kv + 2, D] BF16.
    pages, slots: [tokens] integers, each token's page and its offset in that page.

    This is the reference. The RoPE kernel does the same in its epilogue.
    """
    heads = qkv[:, :, -2:]
    if cache.scales is not None:
        heads, cache.scales[pages, :, :, slots] = fp8_kv.encode_reference(heads)
    for stored, new in zip((cache.keys, cache.values), heads.unbind(2), strict=True):
        stored.view(torch.uint8)[pages, :, slots] = new.view(torch.uint8)


@triton.jit
def _pointer(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def cache_pointers(
    addresses: tl.tensor, FP8: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Load the pointers to the keys, the values and the scales from `PagedCache.addresses`."""
    DTYPE: tl.constexpr = tl.uint8 if FP8 else tl.bfloat16
    return (
        _pointer(addresses, DTYPE),
        _pointer(addresses + 1, DTYPE),
        _pointer(addresses + 2, tl.float32),
    )


@triton.jit
def load_cached_block(
    pointers: tl.tuple, pages: tl.tensor, first: tl.tensor, kv_length: tl.tensor, head: tl.tensor,
    KV_HEADS: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, BN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Load a sequence's keys and values from position `first` on, each [BN, D] BF16.

    `pages` points to the sequence's row of the page table. Positions from `kv_length` on are zero.
    """
    keys, values, scales = pointers
    page, n = tl.load(pages + first // PAGE).to(tl.int64), tl.arange(0, BN)
    written = first + n < kv_length
    block = ((page * KV_HEADS + head) * PAGE + first % PAGE) * D
    offsets = n[:, None] * D + tl.arange(0, D)[None, :]
    k = tl.load(keys + block + offsets, written[:, None], 0)
    v = tl.load(values + block + offsets, written[:, None], 0)
    if k.dtype == tl.uint8:
        scale_at = scales + (page * KV_HEADS + head) * (2 * PAGE) + first % PAGE + n
        k = fp8_kv.decode(k, tl.load(scale_at, written, 0.0))
        v = fp8_kv.decode(v, tl.load(scale_at + PAGE, written, 0.0))
    return k, v
