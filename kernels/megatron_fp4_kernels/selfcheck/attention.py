"""Attention's self-check cases. The full batch runs as in training, and parts as in a rollout."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..attention import (
    PREFIX_UNIT,
    CacheWrite,
    PagedCache,
    Sequences,
    append_to_cache,
    decode_tiling,
    packed_attention,
    paged_attention,
    plan_jobs,
)
from ..formats.fp8_kv import round_keys_and_values
from ..rowwise.rope import rope, rope_table
from ..runtime.sizes import KEY_BLOCK, cdiv
from .cases import Backward, Case, Forward, Inputs, OperatorShape, gradients

# A decode step's token and its drafts.
_STEP_TOKENS = 3


def attention_cases(shape: OperatorShape, inputs: Inputs) -> Iterator[Case]:
    rows, device = inputs.rows, inputs.device
    heads = (shape.kv_heads, shape.q_heads_per_kv + 2, shape.head_dim)
    qkv = inputs.randn(rows, *heads)
    grad = inputs.randn(rows, *heads)
    gains = inputs.randn(2, shape.head_dim)
    table = rope_table(rows, shape.head_dim, 1e4, device)
    narrow_table = rope_table(rows, shape.head_dim // 2, 1e4, device)
    positions = torch.arange(rows, device=device)

    def rotate(qkv: Tensor, q_gain: Tensor, k_gain: Tensor, table: Tensor = table) -> Tensor:
        return rope(qkv, positions[: len(qkv)], table, q_gain, k_gain, 1e-6)

    def attention_backward() -> Sequence[Tensor]:
        lengths = [rows // 3, rows - rows // 3]
        out_grad = grad[:, :, :-2].contiguous()
        (qkv_grad,) = gradients(lambda qkv: _packed(qkv, lengths), out_grad, qkv)
        return qkv_grad.split((shape.q_heads_per_kv, 1, 1), 2)

    yield Forward("RoPE", lambda n: rotate(qkv[:n], gains[0], gains[1]), rows)
    yield Forward("partial RoPE", lambda n: rotate(qkv[:n], gains[0], gains[1], narrow_table), rows)
    yield Backward("RoPE's backward", lambda: gradients(rotate, grad, qkv, *gains))
    # With the default rows, responses share a whole segment and end around the next block boundary.
    prompt = qkv[: rows * 3 // 4 // KEY_BLOCK * KEY_BLOCK]
    responses = [inputs.randn(min(rows, KEY_BLOCK) + more, *heads) for more in range(-1, 5)]
    for fp8, suffix in ((False, ""), (True, " with an FP8 cache")):
        yield _cache_write_case(f"RoPE's cache write{suffix}", qkv, table, gains, fp8)
        yield _single_sequence_case(f"attention{suffix}", qkv, fp8)
        yield _shared_prompt_case(f"attention to a shared prompt{suffix}", prompt, responses, fp8)
    yield Backward("attention's backward", attention_backward)


def _cache_write_case(name: str, qkv: Tensor, table: Tensor, gains: Tensor, fp8: bool) -> Forward:
    """Compare the learner's heads with the sampler's queries and its cached keys and values."""
    positions = torch.arange(len(qkv), device=qkv.device)
    pages, slots = positions // KEY_BLOCK, positions % KEY_BLOCK
    cache = empty_cache(qkv, pages[None, ::KEY_BLOCK].int(), fp8)

    def run(count: int) -> Tensor:
        write = CacheWrite(cache, pages[:count], slots[:count]) if count < len(qkv) else None
        out = rope(qkv[:count], positions[:count], table, gains[0], gains[1], 1e-6, write, fp8=fp8)
        if write is not None:
            out[:, :, -2:] = torch.stack(cache.read(write.pages, write.slots), 2)
        return out

    return Forward(name, run, len(qkv))


def _single_sequence_case(name: str, qkv: Tensor, fp8: bool) -> Forward:
    """Compare packed attention with prefill, whose last tokens are recomputed by decode."""
    rollout_of = functools.cache(lambda count: _Rollout(qkv, [count], 0, fp8))

    def run(count: int) -> Tensor:
        heads = _as_cached(qkv[:count], fp8)
        if count == len(qkv):
            return _packed(heads, [count])
        rollout = rollout_of(count)
        rollout.store(heads)
        return rollout.prefill(heads).index_copy_(0, rollout.last_tokens, rollout.decode(heads))

    return Forward(name, run, len(qkv))


def _shared_prompt_case(name: str, prompt: Tensor, responses: list[Tensor], fp8: bool) -> Forward:
    """Compare packed attention with a decode step whose responses share a prompt's pages.

    A row of this case is one response's last tokens.
    """
    qkv = torch.cat([part for response in responses for part in (prompt, response)])
    lengths = [len(prompt) + len(response) for response in responses]
    rollout_of = functools.cache(lambda count: _Rollout(qkv, lengths[:count], len(prompt), fp8))

    def run(count: int) -> Tensor:
        heads, rollout = _as_cached(qkv[: sum(lengths[:count])], fp8), rollout_of(count)
        if count == len(responses):
            return _packed(heads, lengths)[rollout.last_tokens].unflatten(0, (count, -1))
        rollout.store(heads)
        return rollout.decode(heads).unflatten(0, (count, -1))

    return Forward(name, run, len(responses))


def _as_cached(qkv: Tensor, fp8: bool) -> Tensor:
    return round_keys_and_values(qkv.clone()) if fp8 else qkv


def _packed(qkv: Tensor, lengths: list[int]) -> Tensor:
    """Run packed attention, with the start of a long first sequence packed as a shared prefix."""
    prefixes = [-1] * len(lengths)
    if shared := lengths[0] // 2 // PREFIX_UNIT * PREFIX_UNIT:
        lengths, prefixes = [shared, lengths[0] - shared, *lengths[1:]], [-1, 0, *prefixes[1:]]
    sequences = Sequences.whole(lengths, qkv.device, prefixes)
    return packed_attention(qkv, sequences, qkv.shape[-1] ** -0.5)


class _Rollout:
    """A paged cache and its tables, for sequences whose first `shared` tokens share pages."""

    def __init__(self, like: Tensor, lengths: list[int], shared: int, fp8: bool) -> None:
        device, count = like.device, len(lengths)
        pages = torch.arange(count * cdiv(max(lengths), KEY_BLOCK), dtype=torch.int32)
        pages = pages.view(count, -1)
        pages[1:, : shared // KEY_BLOCK] = pages[0, : shared // KEY_BLOCK]
        self.cache = empty_cache(like, pages.to(device), fp8)
        self.scale = like.shape[-1] ** -0.5

        ends = torch.tensor(lengths)
        owners = torch.arange(count).repeat_interleave(ends)
        positions = torch.cat([torch.arange(length) for length in lengths])
        self.token_pages = pages[owners, positions // KEY_BLOCK].long().to(device)
        self.token_slots = (positions % KEY_BLOCK).to(device)
        self.prompts = Sequences.whole(lengths, device)

        step_tokens = min(*lengths, _STEP_TOKENS)
        self.last_tokens = (
            (ends.cumsum(0)[:, None] + torch.arange(-step_tokens, 0)).flatten().to(device)
        )
        # With so few programs, some jobs run over several segments.
        tiling = decode_tiling(device, 1, like.shape[2] - 2, like.shape[3], fp8)._replace(
            programs=2
        )
        jobs = plan_jobs(pages.numpy(), np.array(lengths), step_tokens, KEY_BLOCK, tiling)
        starts = Sequences.whole([step_tokens] * count, device).cu_seqlens
        self.step = Sequences(
            starts, None, self.prompts.kv_lengths, torch.from_numpy(jobs).to(device)
        )

    def store(self, qkv: Tensor) -> None:
        append_to_cache(qkv, self.cache, self.token_pages, self.token_slots)

    def prefill(self, qkv: Tensor) -> Tensor:
        return paged_attention(qkv, self.prompts, self.scale, self.cache)

    def decode(self, qkv: Tensor) -> Tensor:
        return paged_attention(qkv[self.last_tokens], self.step, self.scale, self.cache)


def empty_cache(like: Tensor, pages: Tensor, fp8: bool) -> PagedCache:
    _, kv_heads, _, head_dim = like.shape
    dtype = torch.float8_e4m3fn if fp8 else torch.bfloat16
    keys, values = like.new_empty(2, pages.numel(), kv_heads, KEY_BLOCK, head_dim, dtype=dtype)
    scales = like.new_empty(pages.numel(), kv_heads, 2, KEY_BLOCK, dtype=torch.float32)
    addresses = pages.new_tensor([x.data_ptr() for x in (keys, values, scales)], dtype=torch.int64)
    return PagedCache(keys, values, addresses, pages, scales if fp8 else None)
