"""The delta-net's batch metadata, and the cache of each request's recurrent state."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.kernel_path import uses_reference
from ..runtime.sizes import DELTA_CHUNK as CHUNK
from ..runtime.sizes import cdiv

_NEVER_CACHED = 1 << 30
_APPEND_COLUMNS = 2048
_MAX_PROGRAMS_PER_HEAD = 128


class Placement(NamedTuple):
    """Where each sequence and token of one forward lies, in the batch and in a `StateCache`.

    spans: [sequences, 4] int32. For each sequence: its first token in the batch, its number of
        tokens in the batch, its number of cached tokens, and its cache slot. Padding has 0 tokens.
    places: [tokens, 4] int32. For each token: how many tokens of its sequence precede it and follow
        it in the batch, its position, and its cache slot.
    longest: an upper bound on any sequence's tokens in the batch.
    """

    spans: Tensor
    places: Tensor
    longest: int

    @classmethod
    def of(
        cls, cu_seqlens: Tensor, kv_lengths: Tensor, slots: Tensor | None, tokens: int, longest: int
    ) -> Self:
        """Build a placement without a host sync.

        cu_seqlens, kv_lengths: [sequences + 1] and [sequences], as in attention's `Sequences`.
        slots: [sequences], each sequence's slot in the cache, or None without a cache.
        """
        starts = cu_seqlens.int().contiguous()
        lengths = starts.diff() * (kv_lengths > 0)
        slots = torch.zeros_like(lengths) if slots is None else slots.int()
        spans = torch.stack((starts[:-1], lengths, kv_lengths - lengths, slots), 1)
        token = torch.arange(tokens, dtype=torch.int32, device=starts.device)
        # Padding tokens after the last sequence belong to an extra, empty sequence.
        sequence = torch.searchsorted(starts[1:], token, right=True)
        start, length, past_length, slot = torch.nn.functional.pad(spans, (0, 0, 0, 1))[
            sequence
        ].unbind(1)
        before = (token - start) * (length > 0)
        after = torch.where(length > 0, length - 1 - before, _NEVER_CACHED)
        places = torch.stack((before, after, past_length + before, slot), 1)
        return cls(spans, places, longest)

    def max_chunks(self, chunk: int) -> int:
        """Return an upper bound on the chunks of this size that one sequence touches."""
        return cdiv(self.longest + chunk - 1, chunk)

    def chunk_table_rows(self, chunk: int) -> int:
        """Return the rows of a table that has one for each chunk, in `read_sequence`'s order."""
        return len(self.places) // chunk + 2 * len(self.spans)

    def chunk_grid(self, heads: int, chunk: int) -> tuple[int, int, int]:
        """Return the grid of a kernel whose programs stride over each sequence's chunks."""
        return len(self.spans), heads, min(self.max_chunks(chunk), _MAX_PROGRAMS_PER_HEAD)


@dataclass(frozen=True)
class StateCache:
    """One layer's state for each request. A slot needs no clearing before the next request.

    Each tensor is a ring buffer over positions, with extra room for a step's drafts. A decode step
    overwrites nothing that it reads, so it can be retried, and its drafts can be rejected.

    inputs: [slots, taps + drafts, key heads, 2 + values_per_key, D] BF16, the convolution's inputs.
    qkv: [slots, CHUNK + drafts, key heads, 2 + values_per_key, D] BF16, its outputs.
    gates: [slots, CHUNK + drafts, value heads, 2] FP32.
    states: [slots, 2, value heads, D, D] FP32, at the last even and the last odd chunk boundary.
    addresses: [4] int64, the data pointers of those four. Kernels read the pointers from here, so a
        CUDA graph stays valid when the cache is freed and reallocated.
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
        """Allocate a cache and fill in `addresses`. `heads` is `qkv.shape[1:]`."""
        assert drafts < CHUNK, "A decode step may cross only one chunk boundary."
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
        """Append each sequence's last rows to the rings. Call this after the forward has read them.

        `inputs`, `qkv` and `gates` are [tokens, ...], with the trailing shapes of their rings.
        """
        rings = (self.inputs, self.qkv, self.gates)
        for part, (ring, rows) in enumerate(zip(rings, (inputs, qkv, gates), strict=True)):
            size, width = ring.shape[1], ring.shape[2:].numel()
            if uses_reference(rows):
                _, after, position, slot = placement.places.long().unbind(1)
                is_recent = after < size
                ring[slot[is_recent], position[is_recent] % size] = rows[is_recent]
            else:
                _append_rows[(len(rows), cdiv(width, _APPEND_COLUMNS))](
                    rows.contiguous(), placement.places, self.addresses, part, size, width,
                    _APPEND_COLUMNS,
                )  # fmt: skip


def cache_arguments(cache: StateCache | None, like: Tensor, part: str) -> tuple[Tensor, int]:
    """Return the cache's addresses and the size of the ring named `part`.

    Without a cache the addresses are null, and the kernels never dereference them.
    """
    if cache is None:
        return like.new_zeros(4, dtype=torch.int64), 1
    return cache.addresses, getattr(cache, part).shape[1]


@triton.jit
def cache_pointer(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(DTYPE)), 16)


@triton.jit(do_not_specialize=["part", "size"])
def _append_rows(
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
