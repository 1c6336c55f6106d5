"""RoPE on queries and keys, after their optional per-head RMSNorm. FP32 inside, rounded once."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.gradients import accumulate_rows
from ..runtime.kernel_path import multiprocessors, uses_reference
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs
from ..runtime.sizes import cdiv
from .rms_norm import as_gain, rms_norm_reference

# A fixed tile, so that the order of a head's sum does not follow the heads that a rank holds.
_HEADS_PER_TILE = 32


@functools.cache
@torch.inference_mode(False)  # A rollout may ask first, and training must save it for backward.
def rope_table(
    positions: int,
    dims: int,
    base: float,
    device: torch.device,
    frequency_scales: tuple[float, ...] | None = None,
    amplitude: float = 1.0,
) -> Tensor:
    """[positions, dims] FP32: the cosines of a position's `dims / 2` angles, then their sines."""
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
    zero_centered: bool = False,
) -> Tensor:
    """Rotate `qkv` [tokens, KV heads, q_heads_per_kv + 2, D] BF16 by `positions` [tokens].

    Each KV head's queries come first, then its key, then its value, which is only copied. If
    `table` is narrower than D, the rest of each head is not rotated.
    """
    if uses_reference(qkv):
        return rope_reference(qkv, positions, table, q_weight, k_weight, eps, zero_centered)
    return _Rope.apply(qkv.contiguous(), positions, table, q_weight, k_weight, eps, zero_centered)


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
    ) -> Tensor:
        out, heads = torch.empty_like(qkv), qkv.shape[:3].numel()
        _rope_forward[(cdiv(heads, _HEADS_PER_TILE),)](
            qkv, positions, table, q_weight, k_weight, out, heads, eps, *qkv.shape[1:],
            table.shape[1], _HEADS_PER_TILE, zero_centered, enable_fp_fusion=False,
            launch_pdl=True,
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
            grad.shape[:3].numel(), ctx.eps, *grad.shape[1:], table.shape[1], _HEADS_PER_TILE,
            ctx.zero_centered, num_warps=8,
        )  # fmt: skip
        if qkv is None:
            return qkv_grad, None, None, None, None, None, None
        q_grad, k_grad = map(accumulate_rows, ctx.weights, partials.unbind(1))
        return qkv_grad, None, None, q_grad, k_grad, None, None


@triton.jit
def _pairs(D: tl.constexpr, ROTATED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The columns of a head's D / 2 pairs. Those past the rotated ones are paired up too."""
    low = tl.arange(0, D // 2)[None, :]
    high = low + D // 2
    if ROTATED < D:
        turns = low < ROTATED // 2
        low, high = (
            tl.where(turns, low, low + ROTATED // 2),
            tl.where(turns, low + ROTATED // 2, high),
        )
    return low, high


@triton.jit
def _load_halves(row: tl.tensor, real: tl.tensor, pairs: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    low, high = tl.load(row + pairs[0], real, 0.0), tl.load(row + pairs[1], real, 0.0)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def _store_halves(
    row: tl.tensor, low: tl.tensor, high: tl.tensor, real: tl.tensor, pairs: tl.tuple
) -> None:
    tl.store(row + pairs[0], low, real)
    tl.store(row + pairs[1], high, real)


@triton.jit
def _load_angles(
    row: tl.tensor, real: tl.tensor, D: tl.constexpr, ROTATED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each pair's cosine and sine. A pair that is not rotated has the angle 0."""
    pair = tl.arange(0, D // 2)[None, :]
    if ROTATED < D:
        real &= pair < ROTATED // 2
    return tl.load(row + pair, real, 1.0), tl.load(row + ROTATED // 2 + pair, real, 0.0)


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
    q_weight: tl.tensor, k_weight: tl.tensor, out: tl.tensor, heads: tl.int32, EPS: tl.constexpr,
    KV_HEADS: tl.constexpr, SLOTS: tl.constexpr, D: tl.constexpr, ROTATED: tl.constexpr,
    TILE: tl.constexpr, ZERO_CENTERED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    pairs = _pairs(D, ROTATED)
    head = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    real, is_key, is_value = head < heads, head % SLOTS == SLOTS - 2, head % SLOTS == SLOTS - 1
    x_low, x_high = _load_halves(qkv + head.to(tl.int64) * D, real, pairs)
    position = tl.load(positions + head // (KV_HEADS * SLOTS), real, 0)
    cos, sin = _load_angles(table + position * ROTATED, real, D, ROTATED)
    low, high = x_low, x_high
    if q_weight is not None:
        inverse = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / D + EPS)
        gain_low, gain_high = _gains(q_weight, k_weight, is_key, pairs, ZERO_CENTERED)
        low, high = low * inverse * gain_low, high * inverse * gain_high
    _store_halves(
        out + head.to(tl.int64) * D,
        tl.where(is_value, x_low, low * cos - high * sin),
        tl.where(is_value, x_high, high * cos + low * sin),
        real, pairs,
    )  # fmt: skip


@quick_launch
@triton.jit(do_not_specialize=["heads"])
def _rope_backward(
    qkv: tl.tensor, positions: tl.tensor, table: tl.tensor,
    q_weight: tl.tensor, k_weight: tl.tensor, grad: tl.tensor, qkv_grad: tl.tensor,
    partials: tl.tensor, heads: tl.int32, EPS: tl.constexpr,
    KV_HEADS: tl.constexpr, SLOTS: tl.constexpr, D: tl.constexpr, ROTATED: tl.constexpr,
    TILE: tl.constexpr, ZERO_CENTERED: tl.constexpr,
) -> None:  # fmt: skip
    pairs = _pairs(D, ROTATED)
    # A program's stride is a whole number of KV heads, so a lane stays a query, key or value.
    stride = tl.num_programs(0) * TILE // SLOTS * SLOTS
    lane = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    is_key, is_value = lane % SLOTS == SLOTS - 2, lane % SLOTS == SLOTS - 1
    acc_low = tl.zeros((TILE, D // 2), tl.float32)
    acc_high = tl.zeros((TILE, D // 2), tl.float32)
    for base in range(0, heads, stride):
        head = base + lane
        real, at = (head < heads) & (lane < stride), head.to(tl.int64) * D
        grad_low, grad_high = _load_halves(grad + at, real, pairs)
        position = tl.load(positions + head // (KV_HEADS * SLOTS), real, 0)
        cos, sin = _load_angles(table + position * ROTATED, real, D, ROTATED)
        low, high = grad_low * cos + grad_high * sin, grad_high * cos - grad_low * sin
        if q_weight is not None:
            x_low, x_high = _load_halves(qkv + at, real, pairs)
            squares = tl.sum(x_low * x_low + x_high * x_high, 1, keep_dims=True)
            inverse = tl.rsqrt(squares / D + EPS)
            x_low, x_high = x_low * inverse, x_high * inverse
            acc_low += low * x_low
            acc_high += high * x_high
            gain_low, gain_high = _gains(q_weight, k_weight, is_key, pairs, ZERO_CENTERED)
            low, high = low * gain_low, high * gain_high
            along = tl.sum(low * x_low + high * x_high, 1, keep_dims=True) / D
            low, high = (low - x_low * along) * inverse, (high - x_high * along) * inverse
        low, high = tl.where(is_value, grad_low, low), tl.where(is_value, grad_high, high)
        _store_halves(qkv_grad + at, low, high, real, pairs)
    for part in tl.static_range(2):
        chosen = is_key if part else ~(is_key | is_value)
        _store_halves(
            partials + (tl.program_id(0) * 2 + part) * D,
            tl.sum(tl.where(chosen, acc_low, 0.0), 0, keep_dims=True),
            tl.sum(tl.where(chosen, acc_high, 0.0), 0, keep_dims=True),
            True, pairs,
        )  # fmt: skip
