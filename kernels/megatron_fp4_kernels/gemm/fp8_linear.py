"""A linear layer's backward on FP8 tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats.fp8 import MIN_AMAX, Fp8Rows, scales_for, scales_reference, to_fp8
from ..runtime.kernel_path import uses_reference
from ..runtime.launch import quick_launch
from ..runtime.sizes import cdiv
from .fp8_gradient import add_fp8_weight_gradient, with_one_scale
from .reference import add_float64_gradient, float64_linear
from .tiled import tiled_gemm

_TILE = 64


def suits_fp8(weight: Tensor) -> bool:
    """Return whether the rows of both FP8 operands have the 16-byte alignment that TMA needs."""
    return all(size % 16 == 0 for size in weight.shape)


def fp8_input_gradient(grad: Fp8Rows, weight: Tensor) -> Tensor:
    """Return `grad` [rows, N] times `weight` [N, K] BF16, which goes to FP8 with one scale."""
    out = weight.new_empty(len(grad.values), weight.shape[1])
    amax = torch.linalg.vector_norm(weight, torch.inf, dtype=torch.float32)
    if uses_reference(weight):
        scale = scales_reference(amax.clamp(min=MIN_AMAX.value))
        rounded = (weight / scale).to(torch.float8_e4m3fn).bfloat16() * scale
        return float64_linear(grad.bfloat16(), rounded.T, out)
    transposed, scale = grad.values.new_empty(1, *weight.shape[::-1]), amax.new_empty(1)
    grid = tuple(cdiv(size, _TILE) for size in weight.shape)
    _transpose_weight[grid](weight, amax, transposed, scale, *weight.shape, _TILE)
    tiled_gemm(grad.values, transposed, out, row_scales=grad.scales, expert_scales=scale)
    return out


def add_fp8_linear_gradient(acc: Tensor, grad: Fp8Rows, x: Tensor) -> None:
    """Add `grad.T @ x` to `acc` [N, K] FP32. `x` [rows, K] BF16 is rounded to FP8."""
    if uses_reference(acc):
        add_float64_gradient(
            acc, *(with_one_scale(rows, slice(None)) for rows in (grad, to_fp8(x)))
        )
        return
    offsets = torch.arange(0, len(x) + 1, len(x), dtype=torch.int32, device=x.device)
    add_fp8_weight_gradient(acc[None], grad, to_fp8(x), offsets, None, gather_x=False)


@quick_launch
@triton.jit
def _transpose_weight(
    weight: tl.tensor, amax: tl.tensor, out: tl.tensor, out_scale: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    k = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    scale, inside = scales_for(tl.maximum(tl.load(amax), MIN_AMAX)), (n < N) & (k < K)
    values = tl.load(weight + n * K + k, inside).to(tl.float32) * (1 / scale)
    tl.store(out + k * N + n, values.to(tl.float8e4nv), inside)
    tl.store(out_scale, scale, tl.program_id(0) + tl.program_id(1) == 0)
