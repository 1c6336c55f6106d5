"""Per-row E4M3 quantisation, for the FP8 backward."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.kernel_path import uses_reference
from ..runtime.launch import quick_launch
from ..runtime.sizes import next_power_of_2
from ..runtime.tiles import row_warps

# Added to an FP32's bits, this carries into the exponent if the mantissa is above 448's.
_CARRY = tl.constexpr(0x1FFFFF)
# Keeps the scale of a zero row, and its inverse, finite.
MIN_AMAX = tl.constexpr(1e-30)


class Fp8Rows(NamedTuple):
    """Rows in FP8, which stand for `values * scales[:, None]`.

    values: [rows, K] float8_e4m3fn.
    scales: [rows] FP32, each a power of two.
    """

    values: Tensor
    scales: Tensor

    def bfloat16(self) -> Tensor:
        return self.values.bfloat16().mul_(self.scales[:, None])


def empty_fp8(like: Tensor) -> Fp8Rows:
    values = like.new_empty(like.shape, dtype=torch.float8_e4m3fn)
    return Fp8Rows(values, like.new_empty(len(like), dtype=torch.float32))


def to_fp8(x: Tensor) -> Fp8Rows:
    """Quantise `x` [rows, K] BF16, with the smallest scale at which a row's amax fits."""
    if uses_reference(x):
        scales = scales_reference(x.abs().amax(1).float().clamp(min=MIN_AMAX.value))
        return Fp8Rows((x / scales[:, None]).to(torch.float8_e4m3fn), scales)
    out, width = empty_fp8(x), x.shape[1]
    _to_fp8[(len(x),)](
        x.contiguous(), *out, width, next_power_of_2(width), num_warps=row_warps(width)
    )
    return out


def scales_reference(amax: Tensor) -> Tensor:
    """Return the smallest powers of two that bring each `amax` FP32 down to 448, E4M3's largest."""
    return (amax.view(torch.int32) + _CARRY.value & 0x7F800000).view(torch.float32) / 256


@triton.jit
def scales_for(amax: tl.tensor) -> tl.tensor:
    """Compute `scales_reference` in a kernel."""
    bits = amax.to(tl.int32, bitcast=True)
    return (bits + _CARRY & 0x7F800000).to(tl.float32, bitcast=True) * (1 / 256)


@triton.jit
def store_row_scale(scale: tl.tensor, amax: tl.tensor) -> tl.tensor:
    """Store a row's scale, and return the factor that maps its values onto E4M3's range."""
    value = scales_for(tl.maximum(amax, MIN_AMAX))
    tl.store(scale, value)
    return 1 / value


@quick_launch
@triton.jit
def _to_fp8(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, K: tl.constexpr, PADDED: tl.constexpr
) -> None:
    """Quantise one row. The only reduction is a maximum, so its order does not matter."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    x_fp32 = tl.load(x + row * K + column, column < K, 0.0).to(tl.float32)
    factor = store_row_scale(scales + row, tl.max(tl.abs(x_fp32)))
    tl.store(values + row * K + column, (x_fp32 * factor).to(tl.float8e4nv), column < K)
