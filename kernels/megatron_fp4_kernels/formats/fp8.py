"""Per-row E4M3 quantisation of gradients, for the FP8 backward."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.kernel_path import uses_reference
from ..runtime.launch import quick_launch
from ..runtime.sizes import next_power_of_2
from ..runtime.tiles import row_warps

_E4M3_MAX = tl.constexpr(448.0)
# Keeps the scale of a zero row, and its inverse, finite.
_MIN_AMAX = tl.constexpr(1e-30)


class Fp8Rows(NamedTuple):
    """Rows in FP8, which stand for `values * scales[:, None]`.

    values: [rows, K] float8_e4m3fn.
    scales: [rows] FP32.
    """

    values: Tensor
    scales: Tensor


def empty_fp8(like: Tensor) -> Fp8Rows:
    values = like.new_empty(like.shape, dtype=torch.float8_e4m3fn)
    return Fp8Rows(values, like.new_empty(len(like), dtype=torch.float32))


def to_fp8(x: Tensor) -> Fp8Rows:
    """Quantise `x` [rows, K] BF16, scaling each row's amax to E4M3's maximum."""
    if uses_reference(x):
        scales = x.abs().amax(1).double().clamp(min=_MIN_AMAX.value) / _E4M3_MAX.value
        return Fp8Rows((x / scales[:, None]).to(torch.float8_e4m3fn), scales.float())
    out, width = empty_fp8(x), x.shape[1]
    _to_fp8[(len(x),)](
        x.contiguous(), *out, width, next_power_of_2(width), num_warps=row_warps(width)
    )
    return out


@triton.jit
def store_row_scale(scale: tl.tensor, amax: tl.tensor) -> tl.tensor:
    """Store a row's scale, and return the factor that maps its values onto E4M3's range."""
    amax = tl.maximum(amax, _MIN_AMAX)
    tl.store(scale, amax / _E4M3_MAX)
    return _E4M3_MAX / amax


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
