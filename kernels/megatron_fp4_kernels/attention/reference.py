"""The PyTorch reference for attention, which runs on padded batches of sequences."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .cache import PagedCache
from .sequences import Sequences

# Computes softmax(q @ k.T * scale) @ v. It takes q [B, KV heads, Lq * q_heads_per_kv, D], k and v
# [B, KV heads, Lk, D], a boolean mask of the visible keys, and the scale.
Core = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]
_MAX_BATCH_ELEMENTS = 1 << 24


def float64_core(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> Tensor:
    scores = (q.double() @ k.double().mT * scale).masked_fill(~visible, -torch.inf)
    probs = (scores - scores.detach().amax(-1, keepdim=True)).exp()
    return (probs @ v.double() / probs.sum(-1, keepdim=True)).to(q.dtype)


def attention_reference(
    qkv: Tensor,
    sequences: Sequences,
    scale: float,
    cache: PagedCache | None = None,
    core: Core = float64_core,
) -> Tensor:
    """Compute `paged_attention` if there is a `cache`, and otherwise `packed_attention`."""
    tokens, kv_heads, group_heads, head_dim = qkv.shape
    q_heads_per_kv = group_heads - 2
    out = qkv.new_zeros(tokens, kv_heads, q_heads_per_kv, head_dim)
    cu_seqlens, kv_lengths = sequences.cu_seqlens.long(), sequences.kv_lengths.long()
    lengths = cu_seqlens.diff() * (kv_lengths > 0)
    if cache is None:
        prefix_starts = torch.from_numpy(sequences.bounds.prefix_start).to(qkv.device)
        # Gathering from float64 makes a shared prefix's gradients add up in float64 too.
        keys_and_values = qkv[:, :, -2:].double()
    for batch in _batches(
        lengths.tolist(), kv_lengths.tolist(), kv_heads * q_heads_per_kv, head_dim
    ):
        start, length, kv_length = (
            column[batch, None] for column in (cu_seqlens, lengths, kv_lengths)
        )
        # Padding repeats a sequence's last query and key, so it reads no other sequence's.
        q_range = torch.arange(int(length.max()), device=qkv.device)
        k_range = torch.arange(int(kv_length.max()), device=qkv.device)
        q_index, k_index = q_range.minimum(length - 1), k_range.minimum(kv_length - 1)
        if cache is None:
            prefix_length = kv_length - length
            key_token = (
                torch.where(
                    k_index < prefix_length, prefix_starts[batch, None], start - prefix_length
                )
                + k_index
            )
            k, v = keys_and_values[key_token].to(qkv.dtype).unbind(-2)
        else:
            pages = cache.pages[batch].gather(1, k_index // cache.page_size)
            k, v = cache.read(pages, k_index % cache.page_size)
        q = qkv[:, :, :-2][start + q_index].transpose(1, 2).flatten(2, 3)
        position = (kv_length - length + q_index).repeat_interleave(q_heads_per_kv, 1)
        visible = (k_range <= position[:, :, None])[:, None]
        result = core(q, k.transpose(1, 2), v.transpose(1, 2), visible, scale)
        valid = q_range < length
        out[(start + q_index)[valid]] = result.unflatten(2, (-1, q_heads_per_kv)).transpose(1, 2)[
            valid
        ]
    return out


def _batches(
    lengths: list[int], kv_lengths: list[int], heads: int, head_dim: int
) -> Iterator[list[int]]:
    """Yield the indices of non-empty sequences, in batches of similar length and bounded size."""
    batch: list[int] = []
    max_length = max_kv_length = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if not lengths[index]:
            break
        size = (
            (len(batch) + 1)
            * heads
            * max(max_length, head_dim)
            * max(max_kv_length, kv_lengths[index])
        )
        if batch and (size > _MAX_BATCH_ELEMENTS or 2 * lengths[index] < max_length):
            yield batch
            batch, max_length, max_kv_length = [], 0, 0
        batch.append(index)
        max_length = max(max_length, lengths[index])
        max_kv_length = max(max_kv_length, kv_lengths[index])
    if batch:
        yield batch
