"""Gradient rows in E4M3, with one FP32 scale each, for the FP8 backward."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.kernel_path import uses_reference
from ..runtime.launch import quick_launch
from ..runtime.sizes import next_power_of_2
from ..runtime.tiles import row_warps

_LARGEST = tl.constexpr(448.0)
# Keeps the scale of a zero row, and its inverse, finite.
_LEAST_AMAX = tl.constexpr(1e-30)


class Fp8Rows(NamedTuple):
    """values: [rows, K] float8_e4m3fn. scales: [rows] FP32."""

    values: Tensor
    scales: Tensor


def empty_fp8(like: Tensor) -> Fp8Rows:
    values = like.new_empty(like.shape, dtype=torch.float8_e4m3fn)
    return Fp8Rows(values, like.new_empty(len(like), dtype=torch.float32))


def to_fp8(x: Tensor) -> Fp8Rows:
    """Round `x` [rows, K] BF16, with each row's largest magnitude at the top of E4M3's range."""
    if uses_reference(x):
        scales = x.abs().amax(1).double().clamp(min=_LEAST_AMAX.value) / _LARGEST.value
        return Fp8Rows((x / scales[:, None]).to(torch.float8_e4m3fn), scales.float())
    out, width = empty_fp8(x), x.shape[1]
    _to_fp8[(len(x),)](
        x.contiguous(), *out, width, next_power_of_2(width), num_warps=row_warps(width)
    )
    return out


@triton.jit
def store_row_scale(scale: tl.tensor, amax: tl.tensor) -> tl.tensor:
    """Store a row's scale, and return the factor that takes its values to E4M3's range."""
    amax = tl.maximum(amax, _LEAST_AMAX)
    tl.store(scale, amax / _LARGEST)
    return _LARGEST / amax


@quick_launch
@triton.jit
def _to_fp8(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, K: tl.constexpr, PADDED: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    wide = tl.load(x + row * K + column, column < K, 0.0).to(tl.float32)
    factor = store_row_scale(scales + row, tl.max(tl.abs(wide)))
    tl.store(values + row * K + column, (wide * factor).to(tl.float8e4nv), column < K)
