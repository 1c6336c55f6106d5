"""Quantise rows to NVFP4, and unpack them. The kernels equal the references bit for bit."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.kernel_path import KernelPath, kernel_path, uses_reference
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs
from ..runtime.sizes import next_power_of_2
from ..runtime.tiles import row_warps
from .nvfp4 import BLOCK, Quantized, check_width, quantize_reference, unpack_reference

# An FP32 with the exponent and mantissa bits of an E2M1 is smaller than it by this factor.
_E2M1_TO_FP32 = tl.constexpr(2.0**126)


def quantize(
    x: Tensor, global_scale: Tensor | None = None, *, keep_unpacked: bool = True
) -> Quantized:
    """Quantise `x` [rows, K] BF16, with a `global_scale` [rows] given or found for each row.

    `keep_unpacked` also writes the operand that BF16 tensor cores read, where they are in use.
    """
    rows, width = x.shape
    check_width(width)
    if uses_reference(x):
        return quantize_reference(x, global_scale)
    out = empty_quantized(rows, width, x.device, keep_unpacked)
    _quantize_rows[(rows,)](
        x.contiguous(), global_scale, out.codes, out.scales, out.global_scale, out.unpacked,
        width, padded_blocks(width), has_fp4_cores(x), num_warps=row_warps(width), launch_pdl=True,
    )  # fmt: skip
    return out


def unpack(rows: Quantized) -> Tensor:
    """Code times block scale, [rows, K] BF16. It is exact."""
    if rows.unpacked is not None:
        return rows.unpacked
    return unpack_reference(rows) if uses_reference(rows.codes) else _launch_unpack(rows, None)


def dequantize(rows: Quantized) -> Tensor:
    """The values that `rows` stand for, rounded to BF16."""
    if uses_reference(rows.codes):
        return (unpack_reference(rows).float() * rows.global_scale[:, None]).bfloat16()
    return _launch_unpack(rows, rows.global_scale)


def has_fp4_cores(x: Tensor) -> bool:
    return kernel_path(x.device) is KernelPath.FP4_CORES


def padded_blocks(width: int) -> int:
    return next_power_of_2(width // BLOCK)


def empty_quantized(rows: int, width: int, device: torch.device, keep_unpacked: bool) -> Quantized:
    keep_unpacked &= kernel_path(device) is KernelPath.BF16_CORES
    return Quantized(
        torch.empty(rows, width // 2, dtype=torch.uint8, device=device),
        torch.empty(rows, width // BLOCK, dtype=torch.float8_e4m3fn, device=device),
        torch.empty(rows, dtype=torch.float32, device=device),
        torch.empty(rows, width, dtype=torch.bfloat16, device=device) if keep_unpacked else None,
    )


def _launch_unpack(rows: Quantized, global_scale: Tensor | None) -> Tensor:
    count, width = rows.shape
    out = torch.empty(count, width, dtype=torch.bfloat16, device=rows.codes.device)
    _unpack_rows[(count,)](
        rows.codes, rows.scales, global_scale, out, width, padded_blocks(width),
        num_warps=row_warps(width), launch_pdl=True,
    )  # fmt: skip
    return out


@triton.jit
def block_columns(BLOCKS: tl.constexpr, PIECE: tl.constexpr = 0) -> tl.tensor:
    """The columns of a row, or of one of its pieces, as [BLOCKS, 16]."""
    return (tl.arange(0, BLOCKS) + PIECE * BLOCKS)[:, None] * 16 + tl.arange(0, 16)[None, :]


@triton.jit
def _divide_blocks(x: tl.tensor, divisors: tl.tensor) -> tl.tensor:
    """The correctly rounded `x / divisors[:, None]`, with one real division for each block.

    A product with the rounded reciprocal, corrected once by its exact remainder, is that quotient.
    Tiny operands are first scaled up, so that neither reciprocal nor remainder leaves the range.
    """
    lift = tl.where(divisors < 2.0**-64, 2.0**64, 1.0)
    divisors *= lift
    x, inverse = x * lift[:, None], tl.div_rn(1.0, divisors)[:, None]
    guess = x * inverse
    return tl.fma(tl.fma(guess, -divisors[:, None], x), inverse, guess)


@triton.jit
def _block_amax_bits(x: tl.tensor) -> tl.tensor:
    # Magnitudes order as their bits do, and in that order a NaN wins and so reaches the output.
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)


@triton.jit
def store_quantized(
    pieces: tl.tuple, row: tl.tensor, given_scales: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, global_scales: tl.tensor, unpacked: tl.tensor,
    K: tl.constexpr, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    """Quantise one row, whose `pieces` are [blocks, 16] FP32 each, with zeros past K."""
    if given_scales is None:
        bits = _block_amax_bits(pieces[0])
        for piece in tl.static_range(1, len(pieces)):
            bits = tl.maximum(bits, _block_amax_bits(pieces[piece]))
        amax = tl.max(bits, 0).to(tl.float32, bitcast=True)
        global_scale = tl.where(amax == 0, 1.0, tl.div_rn(amax, 6.0 * 448.0))
    else:
        global_scale = tl.load(given_scales + row)
    tl.store(global_scales + row, global_scale)
    for piece in tl.static_range(len(pieces)):
        _store_blocks(pieces[piece], piece, row, global_scale, codes, scales, unpacked, K, NATIVE)


@triton.jit
def _store_blocks(
    x: tl.tensor, PIECE: tl.constexpr, row: tl.tensor, global_scale: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, unpacked: tl.tensor, K: tl.constexpr, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = x.shape[0]
    scale = tl.div_rn(_block_amax_bits(x).to(tl.float32, bitcast=True), 6.0 * global_scale)
    scale = tl.clamp(tl.where(scale == 0, 1.0, scale), 2.0**-9, 448.0).to(tl.float8e4nv)
    scaled = _divide_blocks(x, scale.to(tl.float32) * global_scale)

    if NATIVE:
        even, odd = tl.split(tl.reshape(tl.where(scaled == 0, 0.0, scaled), (BLOCKS, 8, 2)))
        pairs = tl.inline_asm_elementwise(
            "{.reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, $1, $2; cvt.u32.u8 $0, pair;}",
            "=r,f,f", [odd, even], tl.int32, True, 1,
        )  # fmt: skip
    else:
        # Adding a number whose last place is the grid's step rounds to the grid, ties to even.
        size = tl.minimum(tl.abs(scaled), 6.0)
        binade = tl.maximum(size.to(tl.int32, bitcast=True) & 0x7F800000, 0x3F800000)
        rounder = (binade + (22 << 23)).to(tl.float32, bitcast=True)
        size = (size + rounder) - rounder
        # Scaled down, the exponent and mantissa bits of an FP32 are those of the E2M1.
        code = (size * (1 / _E2M1_TO_FP32)).to(tl.int32, bitcast=True) >> 22
        even, odd = tl.split(tl.reshape(tl.where(scaled < 0, code | 8, code), (BLOCKS, 8, 2)))
        pairs = even | odd << 4
        if unpacked is not None:
            values = tl.where(scaled < 0, -size, size) * scale.to(tl.float32)[:, None]
            columns = block_columns(BLOCKS, PIECE)
            tl.store(unpacked + row * K + columns, values.to(tl.bfloat16), columns < K)

    block = tl.arange(0, BLOCKS) + PIECE * BLOCKS
    pair = block[:, None] * 8 + tl.arange(0, 8)[None, :]
    tl.store(codes + row * (K // 2) + pair, pairs.to(tl.uint8), (block < K // 16)[:, None])
    tl.store(scales + row * (K // 16) + block, scale, block < K // 16)


@triton.jit
def load_unpacked(
    codes: tl.tensor, scales: tl.tensor, row: tl.tensor, K: tl.constexpr, BLOCKS: tl.constexpr
) -> tl.tensor:
    """One row's codes times their block scales, as [BLOCKS, 16] FP32."""
    # Eight codes to a word, so that a thread's codes are those of one 16-byte BF16 access.
    word = tl.arange(0, 2 * BLOCKS)
    words = codes.to(tl.pointer_type(tl.int32)) + row * (K // 8) + word
    code = tl.load(words, word < K // 8, 0)[:, None] >> (tl.arange(0, 8) * 4)[None, :]
    tiny = ((code & 8) << 28 | (code & 7) << 22).to(tl.float32, bitcast=True)
    scale = tl.load(scales + row * (K // 16) + word // 2, word < K // 8, 0.0).to(tl.float32)
    return tl.reshape(tiny * _E2M1_TO_FP32 * scale[:, None], (BLOCKS, 16))


@quick_launch
@triton.jit
def _quantize_rows(
    x: tl.tensor, given_scales: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, global_scales: tl.tensor, unpacked: tl.tensor,
    K: tl.constexpr, BLOCKS: tl.constexpr, NATIVE: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    columns = block_columns(BLOCKS)
    values = tl.load(x + row * K + columns, columns < K, 0.0).to(tl.float32)
    store_quantized((values,), row, given_scales, codes, scales, global_scales, unpacked, K, NATIVE)


@quick_launch
@triton.jit
def _unpack_rows(
    codes: tl.tensor, scales: tl.tensor, global_scales: tl.tensor, out: tl.tensor,
    K: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    values = load_unpacked(codes, scales, row, K, BLOCKS)
    if global_scales is not None:
        values *= tl.load(global_scales + row)
    columns = block_columns(BLOCKS)
    tl.store(out + row * K + columns, values.to(tl.bfloat16), columns < K)
