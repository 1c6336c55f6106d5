"""The experts' GEMM and its two gradients, for BF16 or NVFP4 operands on either side."""

import torch
from torch import Tensor

from ..formats.fp8 import Fp8Rows
from ..formats.nvfp4 import Quantized
from ..formats.quantize import unpack
from ..formats.shift_mask import ShiftMaskWeights
from ..formats.weights import FP8_DIVISOR, CachedWeights, PackedWeights, RowMajorWeights
from ..moe.grouping import Grouping, scatter_rows
from ..runtime.kernel_path import KernelPath, is_hopper, kernel_path, uses_reference
from ..runtime.tiles import TILED_ROWS, tuning
from .few_rows import few_rows_gemm
from .hopper import hopper_gemm
from .native import native_gemm
from .reference import add_float64_gradient, float64_products
from .streamed import streamed_gemm
from .tiled import add_weight_gradient, tiled_gemm

Rows = Tensor | Quantized
Weights = Tensor | PackedWeights
# By the height of a tile. At the others, the portable kernels are faster.
_HOPPER_GEMMS = {16: few_rows_gemm, 64: hopper_gemm, TILED_ROWS: hopper_gemm}


def empty_weights(
    shape: tuple[int, int, int], device: torch.device, fp4_activations: bool
) -> PackedWeights:
    """Room for [experts, N, K] NVFP4 weights, laid out for the GEMM that will read them."""
    path = kernel_path(device)
    if path is KernelPath.REFERENCE:
        return CachedWeights(shape, device)
    if path is KernelPath.FP4_CORES and fp4_activations:
        return RowMajorWeights(shape, device)
    return ShiftMaskWeights(shape, device)


def grouped_gemm(
    x: Rows, weights: Weights, grouping: Grouping, *, gather: bool = False, scatter: bool = False
) -> Tensor:
    """Each row times its expert's [N, K] matrix, transposed: [rows, N] BF16.

    `x` is [rows, K], or with `gather` [tokens, K]. An output is the FP32 sum over K ascending of
    products of unpacked values, times the product of the global scales, rounded once. Spare rows
    are neither read nor written. With `scatter`, rows go to the grouping's targets if it has any.
    """
    index = grouping.tokens if gather else None
    targets = grouping.targets if scatter else None
    out = grouping.offsets.new_empty(grouping.rows, weights.shape[1], dtype=torch.bfloat16)
    if grouping.rows == 0:
        return out
    tiles = tuning(out.device)
    on_hopper = _HOPPER_GEMMS.get(grouping.tile_rows)
    if uses_reference(out):
        _reference(*_operand(x), *_operand(weights), grouping, index, out)
    elif isinstance(weights, RowMajorWeights) and isinstance(x, Quantized):
        assert grouping.tiles is not None
        native_gemm(x, weights, out, tiles.native_fp4[grouping.tile_rows], grouping.tiles, index)
    elif on_hopper and isinstance(weights, ShiftMaskWeights) and is_hopper(out.device):
        values, row_scales = _operand(x)
        on_hopper(values, weights, out, grouping, index, row_scales, targets)
        return out
    elif grouping.tile_rows == TILED_ROWS:
        # With many rows to an expert, unpacking its weights once beats doing so for each tile.
        (values, row_scales), (matrices, expert_scales) = _operand(x), _operand(weights)
        tiled_gemm(values, matrices, out, grouping.tiles, index, row_scales, expert_scales)
    else:
        assert isinstance(weights, Tensor | ShiftMaskWeights)
        assert grouping.tiles is not None
        is_packed = isinstance(weights, ShiftMaskWeights)
        tile = tiles.streamed_tile(grouping.tile_rows, len(grouping.tiles), is_packed)
        values, row_scales = _operand(x)
        streamed_gemm(values, weights, out, tile, grouping.tiles, index, row_scales, targets)
        return out
    # These store whole tiles.
    return out if targets is None else scatter_rows(out, grouping)


def input_gradient(
    grad: Tensor | Fp8Rows, weights: Weights, grouping: Grouping, *, gather: bool = False
) -> Tensor:
    """Each row of `grad` [rows or tokens, N] times its expert's matrix: [rows, K] BF16.

    Rows in FP8 need packed weights, which are then rounded to FP8 too.
    """
    index = grouping.tokens if gather else None
    out = grouping.offsets.new_empty(grouping.rows, weights.shape[2], dtype=torch.bfloat16)
    if grouping.rows == 0:
        return out
    if isinstance(grad, Fp8Rows):
        assert isinstance(weights, PackedWeights)
        values, row_scales = grad
        # FP8 tensor cores read only operands that are contiguous along the sum.
        matrices, expert_scales = weights.transposed_fp8(), weights.global_scale * FP8_DIVISOR
        if uses_reference(out):
            _reference(values.float(), row_scales, matrices, expert_scales, grouping, index, out)
        else:
            tiled_gemm(values, matrices, out, grouping.tiles, index, row_scales, expert_scales)
        return out
    matrices, scales = _operand(weights)
    if uses_reference(out):
        _reference(grad, None, matrices.mT, scales, grouping, index, out)
    else:
        tiled_gemm(grad, matrices, out, grouping.tiles, index, None, scales, transpose=False)
    return out


def weight_gradient(
    acc: Tensor, grad: Tensor, x: Tensor, grouping: Grouping, *, gather_x: bool
) -> None:
    """Add each expert's `grad.T @ x` to `acc` [experts, N, K] FP32. Spare rows are not read.

    One operand has a row for each token: `x` if `gather_x`, and else `grad`.
    """
    if grouping.rows == 0:
        return
    if not uses_reference(grad):
        add_weight_gradient(acc, grad, x, grouping.offsets, grouping.tokens, gather_x=gather_x)
        return
    grad_index, x_index = (None, grouping.tokens) if gather_x else (grouping.tokens, None)
    for expert, rows in grouping.spans():
        add_float64_gradient(acc[expert], _take(grad, grad_index, rows), _take(x, x_index, rows))


def _operand(operand: Rows | Weights) -> tuple[Tensor, Tensor | None]:
    """The BF16 values that tensor cores multiply, and their global scales."""
    if isinstance(operand, Quantized):
        return unpack(operand), operand.global_scale
    if isinstance(operand, PackedWeights):
        return operand.unpack(), operand.global_scale
    return operand, None


def _take(x: Tensor, index: Tensor | None, rows: slice) -> Tensor:
    return (x[rows] if index is None else x[index[rows]]).double()


def _reference(
    x: Tensor,
    row_scales: Tensor | None,
    matrices: Tensor,
    expert_scales: Tensor | None,
    grouping: Grouping,
    index: Tensor | None,
    out: Tensor,
) -> None:
    for expert, rows in grouping.spans():
        for columns, acc in float64_products(_take(x, index, rows), matrices[expert]):
            if row_scales is not None:
                acc *= _take(row_scales, index, rows)[:, None]
            out[rows, columns] = acc if expert_scales is None else acc.mul_(expert_scales[expert])
