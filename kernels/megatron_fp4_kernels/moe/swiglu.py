"""SwiGLU between the experts' GEMMs, computed in FP32, rounded to BF16 and optionally quantised."""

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
from .grouping import Grouping

# A warp loads 16 bytes a thread.
_WARP_COLUMNS = 256
_MAX_PIECES, _FEW_ROWS = 4, 512


def swiglu(gate_up: Tensor) -> Tensor:
    """Return `silu(gate) * up` as [rows, I] BF16, for `gate_up` [rows, 2 * I] BF16."""
    if uses_reference(gate_up):
        return _reference(gate_up.double()).bfloat16()
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    _launch_forward(gate_up, None, None, None, out)
    return out


def swiglu_quantized(gate_up: Tensor) -> Quantized:
    """Return `quantize(swiglu(gate_up))` from one fused kernel. `gate_up` is [rows, 2 * I] BF16."""
    if uses_reference(gate_up):
        return quantize_reference(swiglu(gate_up))
    out = empty_quantized(len(gate_up), gate_up.shape[1] // 2, gate_up.device, keep_unpacked=True)
    _launch_forward(gate_up, out.codes, out.scales, out.global_scale, out.unpacked)
    return out


def _launch_forward(gate_up: Tensor, *outputs: Tensor | None) -> None:
    """Launch one program a row. The choice of shape changes no bit, since no sum is taken.

    With few rows, a row is one piece with more warps.
    """
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    blocks, warps = _piece(width, _MAX_PIECES if rows > _FEW_ROWS else 1)
    _swiglu_forward[(rows,)](
        gate_up, *outputs, width, blocks, has_fp4_cores(gate_up), num_warps=warps, launch_pdl=True
    )


def _piece(width: int, pieces: int) -> tuple[int, int]:
    """Return the NVFP4 blocks and the warps with which a row is at most about so many `pieces`.

    Several pieces waste less than padding the row to a power of 2.
    """
    warps = min(next_power_of_2(cdiv(width, pieces * _WARP_COLUMNS)), 16)
    return min(warps * _WARP_COLUMNS // BLOCK, padded_blocks(width)), warps


class SwigluGradients(NamedTuple):
    """The results of `swiglu_backward`.

    gate_up: [rows, 2 * I], the gradient of `gate_up`.
    weights: [tokens, top_k] FP32, the gradient of the routing weights.
    weighted_hidden: [rows, I], `hidden` times its routing weight, which the down projection's
        weight gradient needs.
    """

    gate_up: Tensor | Fp8Rows
    weights: Tensor
    weighted_hidden: Tensor | Fp8Rows


def swiglu_backward(
    grad: Tensor,
    gate_up: Tensor,
    quantized: Quantized | None,
    weights: Tensor,
    grouping: Grouping,
    *,
    fp8: bool = False,
) -> SwigluGradients:
    """Differentiate `weights[slot] * hidden`, where `hidden` is `swiglu(gate_up)`.

    grad: [rows, I] BF16, the gradient of that product.
    gate_up: [rows, 2 * I] BF16.
    quantized: the NVFP4 `hidden`, if the forward used it. Its gradient is straight-through.
    weights: [tokens, top_k] FP32, the routing weights.
    fp8: whether the results that have a row for each of `grad` are in FP8, rather than BF16.

    The forward applies the routing weights to an expert's output, but they commute with the down
    projection. Taking their gradient here means that the outputs, which are wider, need not be
    saved.
    """
    weights_grad = torch.zeros_like(weights)
    if uses_reference(grad):
        row_weights = weights.flatten()[grouping.slots, None].double()
        with torch.enable_grad():
            gate_up64 = gate_up.double().requires_grad_()
            hidden64 = _reference(gate_up64)
            (grad64,) = torch.autograd.grad(hidden64, gate_up64, grad * row_weights)
        hidden = (
            hidden64.detach().bfloat16() if quantized is None else dequantize(quantized)
        ).double()
        valid = slice(int(grouping.offsets[-1]))
        weights_grad.view(-1)[grouping.slots[valid]] = (grad * hidden).sum(1).float()[valid]
        rounded = to_fp8 if fp8 else Tensor.bfloat16
        return SwigluGradients(rounded(grad64), weights_grad, rounded(hidden * row_weights))
    empty, width = empty_fp8 if fp8 else torch.empty_like, grad.shape[1]
    gate_up_grad, weighted = empty(gate_up), empty(grad)
    packed = (
        (quantized.codes, quantized.scales, quantized.global_scale) if quantized else (None,) * 3
    )
    blocks, warps = _piece(width, _MAX_PIECES)
    _swiglu_backward[(len(grad),)](
        grad, gate_up, *packed, weights, grouping.slots, grouping.offsets, weights_grad,
        *_values_and_scales(gate_up_grad), *_values_and_scales(weighted),
        len(grouping.offsets) - 1, width, blocks, num_warps=warps,
    )  # fmt: skip
    return SwigluGradients(gate_up_grad, weights_grad, weighted)


def _values_and_scales(rows: Tensor | Fp8Rows) -> tuple[Tensor, Tensor | None]:
    return rows if isinstance(rows, Fp8Rows) else (rows, None)


def _reference(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


@triton.jit
def _load_gate_up(
    gate_up: tl.tensor, row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    offset = gate_up + row * (2 * WIDTH) + columns
    gate = tl.load(offset, columns < WIDTH, 0.0).to(tl.float32)
    return gate, tl.load(offset + WIDTH, columns < WIDTH, 0.0).to(tl.float32)


@quick_launch
@triton.jit
def _swiglu_forward(
    gate_up: tl.tensor, codes: tl.tensor, scales: tl.tensor, global_scales: tl.tensor,
    out: tl.tensor, WIDTH: tl.constexpr, BLOCKS: tl.constexpr, FP4_CORES: tl.constexpr,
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
        store_quantized(pieces, row, None, codes, scales, global_scales, out, WIDTH, FP4_CORES)


@quick_launch
@triton.jit
def _swiglu_backward(
    grad: tl.tensor, gate_up: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    global_scales: tl.tensor, weights: tl.tensor, slots: tl.tensor, offsets: tl.tensor,
    weights_grad: tl.tensor, gate_up_grad: tl.tensor, grad_scales: tl.tensor,
    weighted: tl.tensor, weighted_scales: tl.tensor,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Differentiate one row. Its routing weight's gradient is summed in a tree that WIDTH fixes."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    weight = tl.load(weights + slot)
    products = tl.zeros((BLOCKS, 16), tl.float32)
    grad_amax, hidden_amax = products, products
    pieces = ()  # type: tuple[tuple[tl.tensor, ...], ...]
    for piece in tl.static_range((WIDTH + 16 * BLOCKS - 1) // (16 * BLOCKS)):
        columns = block_columns(BLOCKS, piece)
        gate, up = _load_gate_up(gate_up, row, columns, WIDTH)
        dy = tl.load(grad + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        if codes is None:
            hidden = (gate * sigmoid * up).to(tl.bfloat16).to(tl.float32)
        else:
            hidden = load_unpacked(codes, scales, row, WIDTH, BLOCKS, piece)
            hidden *= tl.load(global_scales + row)
        products += dy * hidden
        scaled = dy * weight * sigmoid
        gate_grad, up_grad = scaled * up * (1 + gate * (1 - sigmoid)), scaled * gate
        grad_amax = tl.maximum(grad_amax, tl.maximum(tl.abs(gate_grad), tl.abs(up_grad)))
        hidden_amax = tl.maximum(hidden_amax, tl.abs(hidden))
        pieces += ((gate_grad, up_grad, hidden),)
    tl.store(weights_grad + slot, tl.sum(products), row < tl.load(offsets + EXPERTS))

    factor = 1.0
    if grad_scales is not None:
        factor = store_row_scale(grad_scales + row, tl.max(grad_amax))
        weight *= store_row_scale(weighted_scales + row, tl.max(hidden_amax) * tl.abs(weight))
    for piece in tl.static_range(len(pieces)):
        columns = block_columns(BLOCKS, piece)
        target, in_bounds = gate_up_grad + row * (2 * WIDTH) + columns, columns < WIDTH
        tl.store(target, pieces[piece][0] * factor, in_bounds)
        tl.store(target + WIDTH, pieces[piece][1] * factor, in_bounds)
        tl.store(weighted + row * WIDTH + columns, pieces[piece][2] * weight, in_bounds)
