"""The weight gradient of a grouped GEMM on FP8 tensor cores.

The gradient sums over rows, so a row's scale cannot wait for the epilogue. Each expert's rows are
therefore shifted to the largest of their scales. Those are powers of two, so only values below
2^-14 of the expert's largest lose a bit. The same pass transposes them, since FP8 tensor cores read
only operands that are contiguous along the reduction.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats.fp8 import Fp8Rows
from ..runtime.descriptors import tile_descriptor
from ..runtime.launch import quick_launch
from ..runtime.sizes import cdiv, next_power_of_2
from ..runtime.tiles import tuning
from .tiled import halves

# The transposed operands are blocks of this many rows of one expert.
_ROWS = tl.constexpr(128)
_COLUMNS = tl.constexpr(128)
_SCALES_AT_ONCE = tl.constexpr(4096)
# Hopper sums FP8 products in about 14 bits, so a sum moves to FP32 after this many blocks at most.
_LONGEST_SUM = tl.constexpr(48)


def add_fp8_weight_gradient(
    acc: Tensor,
    grad: Fp8Rows,
    x: Fp8Rows,
    offsets: Tensor,
    gather: Tensor | None,
    *,
    gather_x: bool,
) -> None:
    """Like `add_weight_gradient`, but for operands in FP8. Without `gather`, both have all rows."""
    assert acc.dtype == torch.float32
    (experts, columns, depth), tile = acc.shape, tuning(acc.device).fp8_weight_gradient
    count = len((grad if gather_x else x).values)
    left, left_scales = _transposed(grad, offsets, None if gather_x else gather, count)
    right, right_scales = _transposed(x, offsets, gather if gather_x else None, count)
    _fp8_weight_gradient[(cdiv(depth, tile.columns), cdiv(columns, tile.rows), experts)](
        acc, tile_descriptor(left, (1, tile.rows, tile.depth)), left_scales,
        tile_descriptor(right, (1, tile.columns, tile.depth)), right_scales, offsets,
        columns, depth, tile.rows, tile.columns, tile.depth, **tile.launch,
    )  # fmt: skip


def with_one_scale(rows: Fp8Rows, index: Tensor | slice) -> Tensor:
    """Return one expert's `rows[index]` as the kernel multiplies them, in float64."""
    values, scales = rows.values.view(torch.uint8)[index], rows.scales[index, None]
    shifted = values.view(rows.values.dtype).float() * (scales / scales.max())
    return shifted.to(rows.values.dtype).double() * scales.max()


def _transposed(
    rows: Fp8Rows, offsets: Tensor, gather: Tensor | None, count: int
) -> tuple[Tensor, Tensor]:
    """Return `rows[gather]` as [blocks, width, _ROWS] FP8, and each expert's scale in FP32.

    An expert's blocks start at `_first_block`, and its last one is padded with zeros.
    """
    experts, width = len(offsets) - 1, rows.values.shape[1]
    blocks = rows.values.new_empty(count // _ROWS.value + experts, width, _ROWS.value)
    scales = rows.scales.new_empty(experts)
    _largest_scales[(experts,)](rows.scales, gather, offsets, scales, num_warps=16)
    _transpose[(len(blocks) * cdiv(width, _COLUMNS.value),)](
        *rows, gather, offsets, scales, blocks, experts, next_power_of_2(experts), width
    )
    return blocks, scales


@triton.jit
def _first_block(first_row: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """Return where an expert's blocks start. This leaves room for padding, with no prefix sum."""
    return first_row // _ROWS + expert


@quick_launch
@triton.jit(do_not_specialize_on_alignment=["offsets"])
def _largest_scales(
    scales: tl.tensor, gather: tl.tensor, offsets: tl.tensor, largest: tl.tensor
) -> None:
    expert = tl.program_id(0)
    end, found = tl.load(offsets + expert + 1), tl.zeros((_SCALES_AT_ONCE,), tl.float32)
    for start in range(tl.load(offsets + expert), end, _SCALES_AT_ONCE):
        row = start + tl.arange(0, _SCALES_AT_ONCE)
        source = row if gather is None else tl.load(gather + row, row < end, 0)
        found = tl.maximum(found, tl.load(scales + source, row < end, 0.0))
    tl.store(largest + expert, tl.max(found))


@quick_launch
@triton.jit(do_not_specialize_on_alignment=["offsets"])
def _transpose(
    values: tl.tensor, scales: tl.tensor, gather: tl.tensor, offsets: tl.tensor,
    largest: tl.tensor, blocks: tl.tensor,
    EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Write _COLUMNS columns of one block, unless no expert uses that block."""
    TILES: tl.constexpr = (WIDTH + _COLUMNS - 1) // _COLUMNS
    block, each = tl.program_id(0) // TILES, tl.arange(0, PADDED_EXPERTS)
    starts = _first_block(tl.load(offsets + each, each < EXPERTS, 0), each)
    expert = tl.max(tl.where((each < EXPERTS) & (starts <= block), each, 0))
    first, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    start = first + (block - _first_block(first, expert)) * _ROWS
    if start < first or start >= end:
        return
    # A thread packs four rows of a column into a word, since words transpose faster than bytes.
    word = tl.arange(0, _ROWS // 4)[:, None]
    column = tl.program_id(0) % TILES * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    words, inverse = tl.zeros((_ROWS // 4, _COLUMNS), tl.uint32), 1 / tl.load(largest + expert)
    for byte in tl.static_range(4):
        row = start + 4 * word + byte
        source = row if gather is None else tl.load(gather + row, row < end, 0)
        shift = (tl.load(scales + source, row < end, 0.0) * inverse).to(tl.float16)
        tile = tl.load(
            values + source.to(tl.int64) * WIDTH + column, (row < end) & (column < WIDTH), 0.0
        )
        codes = (tile.to(tl.float16) * shift).to(tl.float8e4nv).to(tl.uint8, bitcast=True)
        words |= codes.to(tl.uint32) << 8 * byte
    target = blocks.to(tl.pointer_type(tl.uint32)) + (block.to(tl.int64) * WIDTH + column) * (
        _ROWS // 4
    )
    tl.store(target + word, words, column < WIDTH)


@quick_launch
@triton.jit(do_not_specialize_on_alignment=["offsets"])
def _fp8_weight_gradient(
    out: tl.tensor, left: tl.tensor, left_scales: tl.tensor, right: tl.tensor,
    right_scales: tl.tensor, offsets: tl.tensor, N: tl.constexpr, K: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Add one tile of an expert's gradient. Reduction order: its rows ascending."""
    STEPS: tl.constexpr = _ROWS.value // DEPTH
    k, n, expert = tl.program_id(0) * BK, tl.program_id(1) * BN, tl.program_id(2)
    first = tl.load(offsets + expert)
    blocks = tl.cdiv(tl.load(offsets + expert + 1) - first, _ROWS)
    if blocks == 0:
        return
    base, length = _first_block(first, expert), tl.cdiv(blocks, tl.cdiv(blocks, _LONGEST_SUM))
    scale = tl.load(left_scales + expert) * tl.load(right_scales + expert)
    row, column = n + tl.arange(0, BN)[:, None], k + tl.arange(0, BK // 2)[None, :]
    target = out + (expert.to(tl.int64) * N + row) * K + column
    for start in range(0, blocks, length):
        acc = tl.zeros((BN, BK), tl.float32)
        for step in range(start * STEPS, tl.minimum(start + length, blocks) * STEPS):
            block, m = base + step // STEPS, step % STEPS * DEPTH
            grad = left.load([block, n, m]).reshape(BN, DEPTH)
            acc = tl.dot(grad, right.load([block, k, m]).reshape(BK, DEPTH).T, acc)
        # One thread owns each element, so the atomic adds do not race and the result repeats.
        low, high = halves(acc * scale)
        tl.atomic_add(target, low, (row < N) & (column < K), sem="relaxed")
        tl.atomic_add(target + BK // 2, high, (row < N) & (column + BK // 2 < K), sem="relaxed")
