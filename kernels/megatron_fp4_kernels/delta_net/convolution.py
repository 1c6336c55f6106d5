"""The delta-net's short causal convolution, fused with its SiLU and the L2 norm of q and k."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.gradients import accumulate_rows, float64_weight
from ..runtime.kernel_path import multiprocessors, uses_reference
from ..runtime.launch import quick_launch
from ..runtime.sizes import cdiv
from .state import Placement, StateCache, cache_arguments, cache_pointer

_EPS = tl.constexpr(1e-6)
_TOKENS_PER_TILE = 8
_PROGRAMS_PER_SM = 16


def short_convolution(
    x: Tensor, weight: Tensor, placement: Placement, cache: StateCache | None
) -> Tensor:
    """Return `qkv`, in the shape and dtype of `x`, computed in FP32 and rounded once.

    x: [tokens, key heads, 2 + values_per_key, D] BF16.
    weight: [channels, 1, taps] BF16.

    Keys are normalised to length 1, and queries to `D ** -0.5`. The result is differentiable if
    there is no `cache`. Reduction order: the taps from oldest to newest, and a head's squares in a
    tree that D fixes.
    """
    if uses_reference(x):
        return _reference(x, weight, placement, cache)
    return _Convolution.apply(x.contiguous(), weight, placement, cache)


def _reference(x: Tensor, weight: Tensor, placement: Placement, cache: StateCache | None) -> Tensor:
    before, _, position, slot = placement.places.long().unbind(1)
    x64, taps = x.double(), float64_weight(weight).view(*x.shape[1:], -1).unbind(-1)
    total = torch.zeros_like(x64)
    for back, tap in zip(reversed(range(len(taps))), taps, strict=True):
        rows = torch.where((back <= before)[:, None, None, None], x64.roll(back, 0), 0)
        if cache is not None:
            is_cached = (back > before) & (back <= position)
            ring = (position[is_cached] - back) % cache.inputs.shape[1]
            rows[is_cached] = cache.inputs[slot[is_cached], ring].double()
        total = total + rows * tap
    q, k, v = F.silu(total).tensor_split((1, 2), 2)
    q, k = (part * torch.rsqrt(part.square().sum(-1, True) + _EPS.value) for part in (q, k))
    return torch.cat((q * x.shape[-1] ** -0.5, k, v), 2).to(x.dtype)


def _convolve(
    x: Tensor, weight: Tensor, placement: Placement, cache: StateCache | None, grad: Tensor | None
) -> Tensor:
    """Return the output, or, given the output's `grad`, the gradient before the SiLU."""
    tokens, key_heads, parts, dim = x.shape
    out = torch.empty_like(x)
    programs = min(cdiv(tokens, _TOKENS_PER_TILE), _programs_per_head(x))
    _convolution[(programs, key_heads * parts)](
        x, weight, placement.places, *cache_arguments(cache, x, "inputs"), grad, out, tokens,
        dim**-0.5, key_heads * parts, parts, dim, weight.shape[-1], _TOKENS_PER_TILE,
        enable_fp_fusion=False,
    )  # fmt: skip
    return out


def _programs_per_head(x: Tensor) -> int:
    """Return few enough programs that each loads its taps once for many tiles of tokens."""
    return cdiv(_PROGRAMS_PER_SM * multiprocessors(x.device), x.shape[1:3].numel())


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, placement: Placement, cache: StateCache | None
    ) -> Tensor:
        ctx.weight, ctx.placement = weight, placement
        ctx.save_for_backward(x)
        return _convolve(x, weight, placement, cache, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (x,), weight = ctx.saved_tensors, ctx.weight
        sum_grad = _convolve(x, weight, ctx.placement, None, grad.contiguous())
        heads, taps = x.shape[1:3].numel(), weight.shape[-1]
        programs = _programs_per_head(x)
        x_grad = torch.empty_like(x)
        partials = x.new_empty(programs, weight.numel(), dtype=torch.float32)
        _convolution_backward[(programs, heads)](
            x, weight, ctx.placement.places, sum_grad, x_grad, partials, len(x), heads, x.shape[3],
            taps, _TOKENS_PER_TILE,
        )  # fmt: skip
        return x_grad, accumulate_rows(weight, partials), None, None


@triton.jit
def _load_taps(weight: tl.tensor, channel: tl.tensor, TAPS: tl.constexpr) -> tl.tuple:
    taps = ()  # type: tuple[tl.tensor, ...]
    for tap in tl.static_range(TAPS):
        taps += (tl.load(weight + channel * TAPS + tap).to(tl.float32),)
    return taps


@quick_launch
@triton.jit(do_not_specialize=["ring", "tokens"], do_not_specialize_on_alignment=["weight"])
def _convolution(
    x: tl.tensor, weight: tl.tensor, places: tl.tensor, addresses: tl.tensor, ring: tl.int32,
    grad: tl.tensor, out: tl.tensor, tokens: tl.int32, Q_SCALE: tl.constexpr, HEADS: tl.constexpr,
    PARTS: tl.constexpr, D: tl.constexpr, TAPS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    channel, part = tl.program_id(1) * D + tl.arange(0, D)[None, :], tl.program_id(1) % PARTS
    taps, cached = _load_taps(weight, channel, TAPS), cache_pointer(addresses, tl.bfloat16)
    for first in range(tl.program_id(0) * TILE, tokens, tl.num_programs(0) * TILE):
        token = (first + tl.arange(0, TILE)).to(tl.int64)[:, None]
        valid, offset = token < tokens, token * (HEADS * D) + channel
        before = tl.load(places + 4 * token, valid, 0)
        position = tl.load(places + 4 * token + 2, valid, -1)
        slot_ring = cached + tl.load(places + 4 * token + 3, valid, 0).to(tl.int64) * ring * (
            HEADS * D
        )
        ring_row = position % ring

        total = tl.zeros((TILE, D), tl.float32)
        for tap in tl.static_range(TAPS):
            back = TAPS - 1 - tap
            cached_row = slot_ring + tl.where(
                ring_row < back, ring_row - back + ring, ring_row - back
            ) * (HEADS * D)
            row = tl.where(back <= before, x + (token - back) * (HEADS * D), cached_row)
            values = tl.load(row + channel, back <= position, 0.0).to(tl.float32)
            total = tl.fma(values, taps[tap], total)
        sigmoid = tl.sigmoid(total)
        y = total * sigmoid
        inverse_norm = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + _EPS)
        scale = tl.where(part < 2, inverse_norm * tl.where(part == 0, Q_SCALE, 1.0), 1.0)
        if grad is None:
            tl.store(out + offset, y * scale, valid)
        else:
            dy = tl.load(grad + offset, valid, 0.0).to(tl.float32)
            projection = tl.sum(dy * y, 1, keep_dims=True) * inverse_norm * inverse_norm
            dy -= y * tl.where(part < 2, projection, 0.0)
            tl.store(out + offset, dy * scale * (sigmoid + y * (1 - sigmoid)), valid)


@quick_launch
@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["weight"])
def _convolution_backward(
    x: tl.tensor, weight: tl.tensor, places: tl.tensor, sum_grad: tl.tensor, x_grad: tl.tensor,
    partials: tl.tensor, tokens: tl.int32, HEADS: tl.constexpr, D: tl.constexpr,
    TAPS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Each program sums the taps' gradients over its tiles, ascending, into its `partials`."""
    channel = tl.program_id(1) * D + tl.arange(0, D)[None, :]
    taps = _load_taps(weight, channel, TAPS)
    tap_grads = (tl.zeros((TILE, D), tl.float32),) * TAPS
    for first in range(tl.program_id(0) * TILE, tokens, tl.num_programs(0) * TILE):
        token = (first + tl.arange(0, TILE)).to(tl.int64)[:, None]
        valid, offset = token < tokens, token * (HEADS * D) + channel
        after = tl.load(places + 4 * token + 1, valid, -1)
        values = tl.load(x + offset, valid, 0.0).to(tl.float32)
        total = tl.zeros((TILE, D), tl.float32)
        sums = ()  # type: tuple[tl.tensor, ...]
        for tap in tl.static_range(TAPS):
            ahead = TAPS - 1 - tap
            later_grad = tl.load(sum_grad + offset + ahead * (HEADS * D), ahead <= after, 0.0).to(
                tl.float32
            )
            total += later_grad * taps[tap]
            sums += (tap_grads[tap] + later_grad * values,)
        tap_grads = sums
        tl.store(x_grad + offset, total, valid)
    target = partials + (tl.program_id(0) * (HEADS * D) + channel) * TAPS
    for tap in tl.static_range(TAPS):
        tl.store(target + tap, tl.sum(tap_grads[tap], 0, keep_dims=True))
