"""SwiGLU between the experts' GEMMs: FP32 inside, rounded once to BF16, then maybe quantised."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..formats.fp8 import Fp8Rows, empty_fp8, store_row_scale, to_fp8
from ..formats.nvfp4 import BLOCK, Quantized, quantize_reference
from ..formats.quantize import (
    block_columns,
    dequantize,
    empty_quantized,
    has_fp4_cores,
    load_unpacked,
    padded_blocks,
    store_quantized,
)
from ..runtime.kernel_path import uses_reference
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs
from ..runtime.sizes import cdiv, next_power_of_2
from ..runtime.tiles import row_warps
from .grouping import Grouping

# A warp loads 16 bytes a thread.
_WARP_COLUMNS = 256
_MOST_PIECES, _FEW_ROWS = 4, 512


def swiglu(gate_up: Tensor) -> Tensor:
    """`silu(gate) * up` for `gate_up` [rows, 2 * I] BF16, as [rows, I] BF16."""
    if uses_reference(gate_up):
        return _reference(gate_up.double()).bfloat16()
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    _launch_forward(gate_up, None, None, None, out)
    return out


def swiglu_quantized(gate_up: Tensor) -> Quantized:
    """`quantize(swiglu(gate_up))` in one pass."""
    if uses_reference(gate_up):
        return quantize_reference(swiglu(gate_up))
    out = empty_quantized(len(gate_up), gate_up.shape[1] // 2, gate_up.device, keep_unpacked=True)
    _launch_forward(gate_up, out.codes, out.scales, out.global_scale, out.unpacked)
    return out


def _launch_forward(gate_up: Tensor, *outputs: Tensor | None) -> None:
    """Many rows go in pieces, which pad them less than a power of 2 would. Few take more warps."""
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    pieces = _MOST_PIECES if rows > _FEW_ROWS else 1
    warps = min(next_power_of_2(cdiv(width, pieces * _WARP_COLUMNS)), 16)
    blocks = min(warps * _WARP_COLUMNS // BLOCK, padded_blocks(width))
    _swiglu_forward[(rows,)](
        gate_up, *outputs, width, blocks, has_fp4_cores(gate_up), num_warps=warps, launch_pdl=True
    )


class SwigluGradients(NamedTuple):
    """The gradients of `gate_up` and `weights`, and the weighted `hidden` [rows, I] BF16."""

    gate_up: Tensor
    weights: Tensor
    weighted_hidden: Tensor
    gate_up_fp8: Fp8Rows | None


def swiglu_backward(
    grad: Tensor,
    gate_up: Tensor,
    quantized: Quantized | None,
    weights: Tensor,
    grouping: Grouping,
    *,
    fp8: bool = False,
) -> SwigluGradients:
    """The backward of `weights[slot] * hidden`, where `hidden` is `quantized` or the SwiGLU itself.

    The routing weights [tokens, top_k] FP32 scale an expert's output, but commute with its last
    GEMM. Taking their gradient here means that the outputs, which are wider, need not be saved.
    With `fp8`, the gradient of `gate_up` is also given in FP8.
    """
    weights_grad = torch.zeros_like(weights)
    if uses_reference(grad):
        row_weights = weights.flatten()[grouping.slots, None].double()
        with torch.enable_grad():
            wide = gate_up.double().requires_grad_()
            exact = _reference(wide)
            (gate_up_grad,) = torch.autograd.grad(exact, wide, grad * row_weights)
        hidden = (
            exact.detach().bfloat16() if quantized is None else dequantize(quantized)
        ).double()
        real = slice(int(grouping.offsets[-1]))
        weights_grad.view(-1)[grouping.slots[real]] = (grad * hidden).sum(1).float()[real]
        weighted, narrow = (hidden * row_weights).bfloat16(), to_fp8(gate_up_grad) if fp8 else None
        return SwigluGradients(gate_up_grad.bfloat16(), weights_grad, weighted, narrow)
    gate_up_grad, weighted, width = torch.empty_like(gate_up), torch.empty_like(grad), grad.shape[1]
    packed = (
        (quantized.codes, quantized.scales, quantized.global_scale) if quantized else (None,) * 3
    )
    narrow = empty_fp8(gate_up) if fp8 else None
    _swiglu_backward[(len(grad),)](
        grad, gate_up, *packed, weights, grouping.slots, grouping.offsets, gate_up_grad,
        weights_grad, weighted, *(narrow or (None, None)), len(grouping.offsets) - 1, width,
        padded_blocks(width), num_warps=2 * row_warps(width),
    )  # fmt: skip
    return SwigluGradients(gate_up_grad, weights_grad, weighted, narrow)


def _reference(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


@triton.jit
def _load_gate_up(
    gate_up: tl.tensor, row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    at = gate_up + row * (2 * WIDTH) + columns
    gate = tl.load(at, columns < WIDTH, 0.0).to(tl.float32)
    return gate, tl.load(at + WIDTH, columns < WIDTH, 0.0).to(tl.float32)


@quick_launch
@triton.jit
def _swiglu_forward(
    gate_up: tl.tensor, codes: tl.tensor, scales: tl.tensor, global_scales: tl.tensor,
    out: tl.tensor, WIDTH: tl.constexpr, BLOCKS: tl.constexpr, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    pieces = ()  # type: tuple[tl.tensor, ...]
    for piece in tl.static_range((WIDTH + 16 * BLOCKS - 1) // (16 * BLOCKS)):
        columns = block_columns(BLOCKS, piece)
        gate, up = _load_gate_up(gate_up, row, columns, WIDTH)
        hidden = (gate * tl.sigmoid(gate) * up).to(tl.bfloat16)
        if codes is None:
            tl.store(out + row * WIDTH + columns, hidden, columns < WIDTH)
        pieces += (hidden.to(tl.float32),)
    if codes is not None:
        store_quantized(pieces, row, None, codes, scales, global_scales, out, WIDTH, NATIVE)


@quick_launch
@triton.jit
def _swiglu_backward(
    grad: tl.tensor, gate_up: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    global_scales: tl.tensor, weights: tl.tensor, slots: tl.tensor, offsets: tl.tensor,
    gate_up_grad: tl.tensor, weights_grad: tl.tensor, weighted: tl.tensor,
    fp8_values: tl.tensor, fp8_scales: tl.tensor,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), block_columns(BLOCKS)
    inside = columns < WIDTH
    gate, up = _load_gate_up(gate_up, row, columns, WIDTH)
    incoming = tl.load(grad + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    slot = tl.load(slots + row)
    weight = tl.load(weights + slot)
    sigmoid = tl.sigmoid(gate)
    if codes is None:
        hidden = (gate * sigmoid * up).to(tl.bfloat16).to(tl.float32)
    else:
        hidden = load_unpacked(codes, scales, row, WIDTH, BLOCKS) * tl.load(global_scales + row)
    tl.store(weighted + row * WIDTH + columns, hidden * weight, inside)
    scaled, at = incoming * weight * sigmoid, row * (2 * WIDTH) + columns
    gate_grad, up_grad = scaled * up * (1 + gate * (1 - sigmoid)), scaled * gate
    tl.store(gate_up_grad + at, gate_grad, inside)
    tl.store(gate_up_grad + at + WIDTH, up_grad, inside)
    if fp8_values is not None:
        amax = tl.max(tl.maximum(tl.abs(gate_grad), tl.abs(up_grad)))
        factor = store_row_scale(fp8_scales + row, amax)
        tl.store(fp8_values + at, (gate_grad * factor).to(tl.float8e4nv), inside)
        tl.store(fp8_values + at + WIDTH, (up_grad * factor).to(tl.float8e4nv), inside)
    tl.store(weights_grad + slot, tl.sum(incoming * hidden), row < tl.load(offsets + EXPERTS))
