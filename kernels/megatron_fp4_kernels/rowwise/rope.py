"""RoPE on queries and keys, in FP32 and rounded once.

Its kernel also does the steps on either side: the optional RMSNorm of each head, the rounding of
keys and values for an FP8 cache, and the write to the cache.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention.cache import CacheWrite, append_to_cache, cache_pointers
from ..formats import fp8_kv
from ..runtime.gradients import accumulate_rows
from ..runtime.kernel_path import multiprocessors, uses_reference
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs
from ..runtime.reductions import pairwise_sum
from ..runtime.sizes import cdiv
from .rms_norm import as_gain, rms_norm_reference

_HEADS_PER_TILE, _HEADS_PER_BACKWARD_TILE = 16, 32


@functools.cache
@torch.inference_mode(False)  # A rollout may fill the cache, and autograd saves this later.
def rope_table(
    positions: int,
    dims: int,
    base: float,
    device: torch.device,
    frequency_scales: tuple[float, ...] | None = None,
    amplitude: float = 1.0,
) -> Tensor:
    """Return [positions, dims] FP32: the cosines of each position's angles, then their sines."""
    frequencies = base ** -(torch.arange(0, dims, 2, dtype=torch.float64) / dims)
    if frequency_scales is not None:
        frequencies *= frequencies.new_tensor(frequency_scales)
    angles = torch.arange(positions, dtype=torch.float64)[:, None] * frequencies
    return (torch.cat((angles.cos(), angles.sin()), 1) * amplitude).to(device, torch.float32)


def rope(
    qkv: Tensor,
    positions: Tensor,
    table: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    write: CacheWrite | None = None,
    *,
    zero_centered: bool = False,
    fp8: bool = False,
) -> Tensor:
    """Normalise and rotate the queries and keys of `qkv`, and copy its values.

    qkv: [tokens, KV heads, q_heads_per_kv + 2, D] BF16: each KV head's queries, key and value.
    positions: [tokens] integers.
    table: [positions, dims] FP32, from `rope_table`. Only a head's first `dims` columns are
        rotated.
    q_weight, k_weight: [D] BF16, the gains of the per-head RMSNorm, or None for no norm.
    write: where to store the resulting keys and values, in the sampler.
    fp8: fake-quantise the keys and values as an FP8 cache does, with a straight-through gradient.

    Reduction order: the two squares of each rotated pair are added, and those sums pairwise.
    """
    assert write is None or write.cache.is_fp8 == fp8
    arguments = (positions, table, q_weight, k_weight, eps, zero_centered)
    if not uses_reference(qkv):
        return _Rope.apply(qkv.contiguous(), *arguments, write, fp8)
    out = rope_reference(qkv, *arguments)
    out = fp8_kv.round_keys_and_values(out) if fp8 else out
    if write is not None:
        append_to_cache(out, *write)
    return out


def rope_reference(
    qkv: Tensor,
    positions: Tensor,
    table: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    zero_centered: bool = False,
) -> Tensor:
    queries, key, value = qkv.double().split((qkv.shape[2] - 2, 1, 1), 2)
    if q_weight is not None and k_weight is not None:
        queries = rms_norm_reference(queries, q_weight, eps, zero_centered)
        key = rms_norm_reference(key, k_weight, eps, zero_centered)
    cos, sin = table[positions].double()[:, None, None].chunk(2, -1)
    pairs = cos.shape[-1]
    low, high, rest = torch.cat((queries, key), 2).tensor_split((pairs, 2 * pairs), -1)
    rotated = torch.cat((low * cos - high * sin, high * cos + low * sin, rest), -1)
    return torch.cat((rotated, value), 2).to(qkv.dtype)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        positions: Tensor,
        table: Tensor,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        eps: float,
        zero_centered: bool,
        write: CacheWrite | None,
        fp8: bool,
    ) -> Tensor:
        out, heads = torch.empty_like(qkv), qkv.shape[:3].numel()
        cache = (write.cache.addresses, write.pages, write.slots) if write else (None, None, None)
        _rope_forward[(cdiv(heads, _HEADS_PER_TILE),)](
            qkv, positions, table, q_weight, k_weight, out, *cache, heads, eps, *qkv.shape[1:],
            table.shape[1], _HEADS_PER_TILE, zero_centered, fp8,
            write.cache.page_size if write else 0, enable_fp_fusion=False, launch_pdl=True,
        )  # fmt: skip
        ctx.weights, ctx.eps, ctx.zero_centered = (q_weight, k_weight), eps, zero_centered
        ctx.save_for_backward(None if q_weight is None else qkv, positions, table)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, positions, table = ctx.saved_tensors
        grad, programs = grad.contiguous(), 4 * multiprocessors(grad.device)
        qkv_grad = torch.empty_like(grad)
        partials = grad.new_empty(programs, 2, grad.shape[3], dtype=torch.float32)
        _rope_backward[(programs,)](
            qkv, positions, table, *ctx.weights, grad, qkv_grad, partials,
            grad.shape[:3].numel(), ctx.eps, *grad.shape[1:], table.shape[1],
            _HEADS_PER_BACKWARD_TILE, ctx.zero_centered, num_warps=8,
        )  # fmt: skip
        if qkv is None:
            return qkv_grad, *[None] * 8
        q_grad, k_grad = map(accumulate_rows, ctx.weights, partials.unbind(1))
        return qkv_grad, None, None, q_grad, k_grad, *[None] * 4


@triton.jit
def _pairs(D: tl.constexpr, ROTATED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the two columns of each of a head's D / 2 pairs. Unrotated columns are paired too."""
    low = tl.arange(0, D // 2)[None, :]
    high = low + D // 2
    if ROTATED < D:
        is_rotated = low < ROTATED // 2
        low, high = (
            tl.where(is_rotated, low, low + ROTATED // 2),
            tl.where(is_rotated, low + ROTATED // 2, high),
        )
    return low, high


@triton.jit
def _load_halves(row: tl.tensor, valid: tl.tensor, pairs: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    low, high = tl.load(row + pairs[0], valid, 0.0), tl.load(row + pairs[1], valid, 0.0)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def _store_halves(
    row: tl.tensor, low: tl.tensor, high: tl.tensor, valid: tl.tensor, pairs: tl.tuple
) -> None:
    tl.store(row + pairs[0], low, valid)
    tl.store(row + pairs[1], high, valid)


@triton.jit
def _load_angles(
    row: tl.tensor, valid: tl.tensor, D: tl.constexpr, ROTATED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Load each pair's cosine and sine. An unrotated pair has the angle 0."""
    pair = tl.arange(0, D // 2)[None, :]
    if ROTATED < D:
        valid &= pair < ROTATED // 2
    return tl.load(row + pair, valid, 1.0), tl.load(row + ROTATED // 2 + pair, valid, 0.0)


@triton.jit
def _gains(
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    is_key: tl.tensor,
    pairs: tl.tuple,
    ZERO_CENTERED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    low = tl.where(is_key, tl.load(k_weight + pairs[0]), tl.load(q_weight + pairs[0]))
    high = tl.where(is_key, tl.load(k_weight + pairs[1]), tl.load(q_weight + pairs[1]))
    return as_gain(low, ZERO_CENTERED), as_gain(high, ZERO_CENTERED)


@quick_launch
@triton.jit(do_not_specialize=["heads"])
def _rope_forward(
    qkv: tl.tensor, positions: tl.tensor, table: tl.tensor,
    q_weight: tl.tensor, k_weight: tl.tensor, out: tl.tensor,
    addresses: tl.tensor, pages: tl.tensor, slots: tl.tensor, heads: tl.int32, EPS: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP_HEADS: tl.constexpr, D: tl.constexpr, ROTATED: tl.constexpr,
    TILE: tl.constexpr, ZERO_CENTERED: tl.constexpr, FP8: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    pairs = _pairs(D, ROTATED)
    head = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    token, valid = head // (KV_HEADS * GROUP_HEADS), head < heads
    is_key = head % GROUP_HEADS == GROUP_HEADS - 2
    is_value = head % GROUP_HEADS == GROUP_HEADS - 1
    # Only `qkv` comes from the kernels just before this one.
    position = tl.load(positions + token, valid, 0)
    cos, sin = _load_angles(table + position * ROTATED, valid, D, ROTATED)
    if q_weight is not None:
        gain_low, gain_high = _gains(q_weight, k_weight, is_key, pairs, ZERO_CENTERED)
    if addresses is not None:
        keys, values, scales = cache_pointers(addresses, FP8)
        page, slot = tl.load(pages + token, valid, 0), tl.load(slots + token, valid, 0)
    await_inputs()

    x_low, x_high = _load_halves(qkv + head.to(tl.int64) * D, valid, pairs)
    low, high = x_low, x_high
    if q_weight is not None:
        rstd = tl.rsqrt(pairwise_sum(low * low + high * high) / D + EPS)
        low, high = low * rstd * gain_low, high * rstd * gain_high
    low, high = (
        tl.where(is_value, x_low, low * cos - high * sin).to(tl.bfloat16),
        tl.where(is_value, x_high, high * cos + low * sin).to(tl.bfloat16),
    )
    is_cached, cached_low, cached_high = valid & (is_key | is_value), low, high
    if FP8:
        low_codes, high_codes, scale = fp8_kv.encode(low, high)
        low = tl.where(is_cached, (low_codes.to(tl.float32) * scale).to(tl.bfloat16), low)
        high = tl.where(is_cached, (high_codes.to(tl.float32) * scale).to(tl.bfloat16), high)
        cached_low = low_codes.to(tl.uint8, bitcast=True)
        cached_high = high_codes.to(tl.uint8, bitcast=True)
    _store_halves(out + head.to(tl.int64) * D, low, high, valid, pairs)
    if addresses is not None:
        block = page.to(tl.int64) * KV_HEADS + head // GROUP_HEADS % KV_HEADS
        row = (block * PAGE + slot) * D
        _store_halves(keys + row, cached_low, cached_high, valid & is_key, pairs)
        _store_halves(values + row, cached_low, cached_high, valid & is_value, pairs)
        if FP8:
            tl.store(scales + (2 * block + is_value) * PAGE + slot, scale, is_cached)


@quick_launch
@triton.jit(do_not_specialize=["heads"])
def _rope_backward(
    qkv: tl.tensor, positions: tl.tensor, table: tl.tensor,
    q_weight: tl.tensor, k_weight: tl.tensor, grad: tl.tensor, qkv_grad: tl.tensor,
    partials: tl.tensor, heads: tl.int32, EPS: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP_HEADS: tl.constexpr, D: tl.constexpr, ROTATED: tl.constexpr,
    TILE: tl.constexpr, ZERO_CENTERED: tl.constexpr,
) -> None:  # fmt: skip
    """Each program sums the gains' gradients over its tiles, ascending, into its `partials`."""
    pairs = _pairs(D, ROTATED)
    # A program's stride is a whole number of KV heads, so a lane stays a query, key or value.
    stride = tl.num_programs(0) * TILE // GROUP_HEADS * GROUP_HEADS
    lane = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    is_key, is_value = lane % GROUP_HEADS == GROUP_HEADS - 2, lane % GROUP_HEADS == GROUP_HEADS - 1
    acc_low = tl.zeros((TILE, D // 2), tl.float32)
    acc_high = tl.zeros((TILE, D // 2), tl.float32)
    for base in range(0, heads, stride):
        head = base + lane
        valid, offset = (head < heads) & (lane < stride), head.to(tl.int64) * D
        grad_low, grad_high = _load_halves(grad + offset, valid, pairs)
        position = tl.load(positions + head // (KV_HEADS * GROUP_HEADS), valid, 0)
        cos, sin = _load_angles(table + position * ROTATED, valid, D, ROTATED)
        low, high = grad_low * cos + grad_high * sin, grad_high * cos - grad_low * sin
        if q_weight is not None:
            x_low, x_high = _load_halves(qkv + offset, valid, pairs)
            squares = tl.sum(x_low * x_low + x_high * x_high, 1, keep_dims=True)
            rstd = tl.rsqrt(squares / D + EPS)
            x_low, x_high = x_low * rstd, x_high * rstd
            acc_low += low * x_low
            acc_high += high * x_high
            gain_low, gain_high = _gains(q_weight, k_weight, is_key, pairs, ZERO_CENTERED)
            low, high = low * gain_low, high * gain_high
            projection = tl.sum(low * x_low + high * x_high, 1, keep_dims=True) / D
            low, high = (low - x_low * projection) * rstd, (high - x_high * projection) * rstd
        low, high = tl.where(is_value, grad_low, low), tl.where(is_value, grad_high, high)
        _store_halves(qkv_grad + offset, low, high, valid, pairs)
    for part in tl.static_range(2):
        chosen = is_key if part else ~(is_key | is_value)
        _store_halves(
            partials + (tl.program_id(0) * 2 + part) * D,
            tl.sum(tl.where(chosen, acc_low, 0.0), 0, keep_dims=True),
            tl.sum(tl.where(chosen, acc_high, 0.0), 0, keep_dims=True),
            True, pairs,
        )  # fmt: skip
