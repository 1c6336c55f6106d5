"""Where a forward's tokens stand in their sequences, and what a request keeps between forwards."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.kernel_path import uses_reference
from ..runtime.sizes import cdiv
from ..runtime.tiles import DELTA_CHUNK as CHUNK

_NEVER_KEPT = 1 << 30
_KEPT_COLUMNS = 2048
_MOST_PROGRAMS_PER_HEAD = 128


class Placement(NamedTuple):
    """The sequences of one forward. Each continues what its slot of a `StateCache` holds.

    spans: [sequences, 4] int32: its first token in the batch, its tokens there, the tokens that
        came earlier, and its slot. Padding has no tokens.
    places: [tokens, 4] int32: how many of its sequence's tokens in the batch come before it and
        after it, its position, and its slot.
    longest: no sequence has more tokens in the batch.
    """

    spans: Tensor
    places: Tensor
    longest: int

    @classmethod
    def of(
        cls, cu_seqlens: Tensor, kv_lengths: Tensor, slots: Tensor | None, tokens: int, longest: int
    ) -> Self:
        """The first two are as attention takes them. Nothing here waits for the device."""
        edges = cu_seqlens.int().contiguous()
        lengths = edges.diff() * (kv_lengths > 0)
        slots = torch.zeros_like(lengths) if slots is None else slots.int()
        spans = torch.stack((edges[:-1], lengths, kv_lengths - lengths, slots), 1)
        token = torch.arange(tokens, dtype=torch.int32, device=edges.device)
        # Tokens past the last sequence fall to one more, which is empty.
        owner = torch.searchsorted(edges[1:], token, right=True)
        start, length, earlier, slot = torch.nn.functional.pad(spans, (0, 0, 0, 1))[owner].unbind(1)
        before = (token - start) * (length > 0)
        after = torch.where(length > 0, length - 1 - before, _NEVER_KEPT)
        places = torch.stack((before, after, earlier + before, slot), 1)
        return cls(spans, places, longest)

    def most_chunks(self, chunk: int) -> int:
        """No sequence touches more chunks of this size."""
        return cdiv(self.longest + chunk - 1, chunk)

    def chunk_room(self, chunk: int) -> int:
        """The rows of a table with one for each chunk. `chunks.read_span` gives their order."""
        return len(self.places) // chunk + 2 * len(self.spans)

    def chunk_grid(self, heads: int, chunk: int) -> tuple[int, int, int]:
        """For a kernel whose programs take each sequence's chunks in turn."""
        return len(self.spans), heads, min(self.most_chunks(chunk), _MOST_PROGRAMS_PER_HEAD)


@dataclass(frozen=True)
class StateCache:
    """One layer's memory of each request. Nothing in it needs clearing for the next request.

    Each part is a ring over positions, with room for a step's drafts. A decode step overwrites
    nothing that it reads, so it may be done again, and its drafts may be rejected.

    inputs: [slots, taps + drafts, key heads, 2 + values_per_key, D] BF16, before the convolution.
    qkv: [slots, CHUNK + drafts, ...] likewise, after it.
    gates: [slots, CHUNK + drafts, value heads, 2] FP32.
    states: [slots, 2, value heads, D, D] FP32, at the last even and the last odd chunk edge.
    addresses: [4] int64, where those start. Kernels read them from here, so a CUDA graph stays
        valid when the cache is freed and allocated again.
    """

    inputs: Tensor
    qkv: Tensor
    gates: Tensor
    states: Tensor
    addresses: Tensor

    @classmethod
    def allocate(
        cls, addresses: Tensor, slots: int, heads: tuple[int, int, int], taps: int, drafts: int
    ) -> Self:
        """`heads` is the shape of a token's queries, keys and values. This fills `addresses`."""
        assert drafts < CHUNK, "A step may pass only one edge."
        key_heads, parts, dim = heads
        value_heads = key_heads * (parts - 2)
        tensors = (
            addresses.new_empty((slots, taps + drafts, *heads), dtype=torch.bfloat16),
            addresses.new_empty((slots, CHUNK + drafts, *heads), dtype=torch.bfloat16),
            addresses.new_empty((slots, CHUNK + drafts, value_heads, 2), dtype=torch.float32),
            addresses.new_empty((slots, 2, value_heads, dim, dim), dtype=torch.float32),
        )
        addresses.copy_(torch.tensor([tensor.data_ptr() for tensor in tensors]))
        return cls(*tensors, addresses)

    def keep(self, placement: Placement, inputs: Tensor, qkv: Tensor, gates: Tensor) -> None:
        """Enter a forward's last rows, once it has read the earlier ones."""
        rings = (self.inputs, self.qkv, self.gates)
        for part, (ring, rows) in enumerate(zip(rings, (inputs, qkv, gates), strict=True)):
            size, width = ring.shape[1], ring.shape[2:].numel()
            if uses_reference(rows):
                _, after, position, slot = placement.places.long().unbind(1)
                kept = after < size
                ring[slot[kept], position[kept] % size] = rows[kept]
            else:
                _keep_rows[(len(rows), cdiv(width, _KEPT_COLUMNS))](
                    rows.contiguous(), placement.places, self.addresses, part, size, width,
                    _KEPT_COLUMNS,
                )  # fmt: skip


def cache_arguments(cache: StateCache | None, like: Tensor, part: str) -> tuple[Tensor, int]:
    """The addresses, and the size of the ring `part`. With no cache, kernels follow no address."""
    if cache is None:
        return like.new_zeros(4, dtype=torch.int64), 1
    return cache.addresses, getattr(cache, part).shape[1]


@triton.jit
def cache_pointer(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(DTYPE)), 16)


@triton.jit(do_not_specialize=["part", "size"])
def _keep_rows(
    rows: tl.tensor, places: tl.tensor, addresses: tl.tensor, part: tl.int32, size: tl.int32,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    place, column = places + 4 * token, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    if tl.load(place + 1) < size:
        ring = cache_pointer(addresses + part, rows.dtype.element_ty)
        target = tl.load(place + 3).to(tl.int64) * size + tl.load(place + 2) % size
        values = tl.load(rows + token * WIDTH + column, column < WIDTH)
        tl.store(ring + target * WIDTH + column, values, column < WIDTH)
