"""The experts' grouped GEMM and its two gradients, for BF16 or NVFP4 operands.

This module chooses the kernel. All kernels for BF16 tensor cores give the same bits, so the choice
may depend on the number of rows.
"""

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
from .fp8_gradient import add_fp8_weight_gradient, with_one_scale
from .hopper import hopper_gemm
from .native import native_gemm
from .reference import add_float64_gradient, float64_products
from .streamed import streamed_gemm
from .tiled import add_weight_gradient, tiled_gemm

Rows = Tensor | Quantized
Weights = Tensor | PackedWeights


def empty_weights(
    shape: tuple[int, int, int], device: torch.device, fp4_activations: bool
) -> PackedWeights:
    """Allocate [experts, N, K] NVFP4 weights, in the layout of the GEMM that will read them."""
    path = kernel_path(device)
    if path is KernelPath.REFERENCE:
        return CachedWeights(shape, device)
    if path is KernelPath.FP4_CORES and fp4_activations:
        return RowMajorWeights(shape, device)
    return ShiftMaskWeights(shape, device)


def grouped_gemm(
    x: Rows,
    weights: Weights,
    grouping: Grouping,
    *,
    gather: bool = False,
    scatter: bool = False,
    follows_gemm: bool = False,
) -> Tensor:
    """Multiply each row by its expert's transposed matrix, and return [rows, N] BF16.

    x: [rows, K] in BF16 or NVFP4, sorted by expert. With `gather` it is [tokens, K], unsorted.
    weights: [experts, N, K] in BF16 or NVFP4.
    scatter: write each result to its row of `grouping.targets`, if the grouping has targets.
    follows_gemm: whether another GEMM has been launched since `grouping` and `weights` were
        written, so that this one may read them before its PDL wait.

    Each output is the FP32 sum over K ascending of the products of unpacked values, multiplied by
    the product of the global scales, and rounded once. Padding rows are neither read nor written.
    """
    index = grouping.tokens if gather else None
    targets = grouping.targets if scatter else None
    out = grouping.offsets.new_empty(grouping.rows, weights.shape[1], dtype=torch.bfloat16)
    if grouping.rows == 0:
        return out
    tiles = tuning(out.device)
    if uses_reference(out):
        _reference(*_operand(x), *_operand(weights), grouping, index, out)
    elif isinstance(weights, RowMajorWeights) and isinstance(x, Quantized):
        assert grouping.tiles is not None
        native_gemm(x, weights, out, tiles.native_fp4[grouping.tile_rows], grouping.tiles, index)
    elif isinstance(weights, ShiftMaskWeights) and is_hopper(out.device):
        values, row_scales = _operand(x)
        arguments = (values, weights, out, grouping, index, row_scales, targets)
        if grouping.tile_rows == 16:
            few_rows_gemm(*arguments, follows_gemm=follows_gemm)
        else:
            hopper_gemm(*arguments)
        return out
    elif grouping.tile_rows == TILED_ROWS:
        # With many rows an expert, unpacking the weights once is faster than once for each tile.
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
    # The kernels that get here cannot scatter in their epilogue.
    return out if targets is None else scatter_rows(out, grouping)


def input_gradient(
    grad: Tensor | Fp8Rows, weights: Weights, grouping: Grouping, *, gather: bool = False
) -> Tensor:
    """Multiply each row of `grad` by its expert's [N, K] matrix, and return [rows, K] BF16.

    grad: [rows, N] in BF16 or FP8, or [tokens, N] with `gather`. An FP8 `grad` needs NVFP4 weights,
        which are then rounded to FP8 too.
    """
    index = grouping.tokens if gather else None
    out = grouping.offsets.new_empty(grouping.rows, weights.shape[2], dtype=torch.bfloat16)
    if grouping.rows == 0:
        return out
    if isinstance(grad, Fp8Rows):
        assert isinstance(weights, PackedWeights)
        values, row_scales = grad
        # FP8 tensor cores read only operands that are contiguous along the reduction.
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


def weight_gradient[Operand: (Tensor, Fp8Rows)](
    acc: Tensor,
    grad: Operand,
    x: Operand,
    grouping: Grouping,
    *,
    gather_x: bool,
    experts: range | None = None,
) -> None:
    """Add each expert's `grad.T @ x` to `acc` [experts, N, K] FP32. Padding rows are not read.

    With `gather_x`, `grad` is [rows, N] and `x` is [tokens, K]. Without it, `grad` is [tokens, N]
    and `x` is [rows, K]. Both are BF16, or both are FP8. `experts` limits the work to those.
    """
    experts = range(len(acc)) if experts is None else experts
    if grouping.rows == 0 or not experts:
        return
    tokens = grouping.tokens
    if uses_reference(acc):
        grad_index, x_index = (None, tokens) if gather_x else (tokens, None)
        for expert, rows in grouping.expert_rows():
            if expert in experts:
                operands = _take(grad, grad_index, rows), _take(x, x_index, rows)
                add_float64_gradient(acc[expert], *operands)
        return
    first, end = experts.start, experts.stop
    acc, offsets = acc[first:end], grouping.offsets[first : end + 1]
    if isinstance(grad, Fp8Rows):
        add_fp8_weight_gradient(acc, grad, x, offsets, tokens, gather_x=gather_x)
    else:
        add_weight_gradient(acc, grad, x, offsets, tokens, gather_x=gather_x)


def _operand(operand: Rows | Weights) -> tuple[Tensor, Tensor | None]:
    """Return the BF16 values that tensor cores multiply, and their global scales, if any."""
    if isinstance(operand, Quantized):
        return unpack(operand), operand.global_scale
    if isinstance(operand, PackedWeights):
        return operand.unpack(), operand.global_scale
    return operand, None


def _take(x: Tensor | Fp8Rows, index: Tensor | None, rows: slice) -> Tensor:
    chosen = rows if index is None else index[rows]
    return with_one_scale(x, chosen) if isinstance(x, Fp8Rows) else x[chosen].double()


def _reference(
    x: Tensor,
    row_scales: Tensor | None,
    matrices: Tensor,
    expert_scales: Tensor | None,
    grouping: Grouping,
    index: Tensor | None,
    out: Tensor,
) -> None:
    for expert, rows in grouping.expert_rows():
        for columns, acc in float64_products(_take(x, index, rows), matrices[expert]):
            if row_scales is not None:
                acc *= _take(row_scales, index, rows)[:, None]
            out[rows, columns] = acc if expert_scales is None else acc.mul_(expert_scales[expert])
