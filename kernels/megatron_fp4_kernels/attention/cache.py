"""One layer's view of the paged KV cache, in BF16 or FP8."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import fp8_kv
from ..runtime.kernel_path import uses_reference
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs


@dataclass(frozen=True)
class PagedCache:
    """The keys and values of one layer. Unused slots may hold anything.

    keys, values: [pages, KV heads, page size, D] BF16, or float8_e4m3fn.
    addresses: [3] int64, where `keys`, `values` and `scales` start. Kernels read them from here,
        so a CUDA graph stays valid when the cache is freed and allocated again.
    pages: [sequences, most pages] int32, each sequence's pages in order.
    scales: [pages, KV heads, 2, page size] FP32, of FP8 keys and values. None in BF16.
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
        """The keys and the values in these places, [..., KV heads, D] BF16."""
        keys, values = self.keys[pages, :, slots], self.values[pages, :, slots]
        if self.scales is None:
            return keys, values
        key_scales, value_scales = self.scales[pages, :, :, slots].unbind(-1)
        return fp8_kv.decode_reference(keys, key_scales), fp8_kv.decode_reference(
            values, value_scales
        )


def append_to_cache(qkv: Tensor, cache: PagedCache, pages: Tensor, slots: Tensor) -> None:
    """Write each token's key and value to its slot in its page; both are [tokens] integers."""
    if not uses_reference(qkv):
        _append_to_cache[qkv.shape[:2]](
            qkv, cache.addresses, pages, slots, cache.page_size, *qkv.shape[1:], cache.is_fp8,
            num_warps=1, launch_pdl=True,
        )  # fmt: skip
        return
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
    """Where the keys, the values and their scales start."""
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
    """A sequence's keys and values from position `first` on, [BN, D] BF16, zero past its end."""
    keys, values, scales = pointers
    page, n = tl.load(pages + first // PAGE).to(tl.int64), tl.arange(0, BN)
    written = first + n < kv_length
    block = ((page * KV_HEADS + head) * PAGE + first % PAGE) * D
    within = n[:, None] * D + tl.arange(0, D)[None, :]
    k = tl.load(keys + block + within, written[:, None], 0)
    v = tl.load(values + block + within, written[:, None], 0)
    if k.dtype == tl.uint8:
        at = scales + (page * KV_HEADS + head) * (2 * PAGE) + first % PAGE + n
        k = fp8_kv.decode(k, tl.load(at, written, 0.0))
        v = fp8_kv.decode(v, tl.load(at + PAGE, written, 0.0))
    return k, v


@quick_launch
@triton.jit
def _append_to_cache(
    qkv: tl.tensor, addresses: tl.tensor, pages: tl.tensor, slots: tl.tensor,
    PAGE: tl.constexpr, KV_HEADS: tl.constexpr, SLOTS: tl.constexpr, D: tl.constexpr,
    FP8: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    page, slot, d = tl.load(pages + token).to(tl.int64), tl.load(slots + token), tl.arange(0, D)
    pointers = cache_pointers(addresses, FP8)
    source = qkv + ((token * KV_HEADS + head) * SLOTS + SLOTS - 2) * D + d[None, :]
    heads = tl.load(source), tl.load(source + D)
    for part in tl.static_range(2):
        new = heads[part]
        if FP8:
            codes, scale = fp8_kv.encode(new)
            at = ((page * KV_HEADS + head) * 2 + part) * PAGE + slot
            tl.store(pointers[2] + at, tl.max(scale))
            new = codes.to(tl.uint8, bitcast=True)
        tl.store(pointers[part] + ((page * KV_HEADS + head) * PAGE + slot) * D + d[None, :], new)
