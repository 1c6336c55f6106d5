"""Kernels that quantise rows to NVFP4 and unpack them. They equal the references bit for bit."""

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
    """Quantise `x` [rows, K] BF16 to NVFP4.

    global_scale: [rows] FP32. By default each row's comes from its own amax.
    keep_unpacked: also write the unpacked values, if the GEMMs run on BF16 tensor cores.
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
    """Return code times block scale, [rows, K] BF16, which is exact."""
    if rows.unpacked is not None:
        return rows.unpacked
    return unpack_reference(rows) if uses_reference(rows.codes) else _launch_unpack(rows, None)


def dequantize(rows: Quantized) -> Tensor:
    """Return code times block scale times global scale, rounded to [rows, K] BF16."""
    if uses_reference(rows.codes):
        return (unpack_reference(rows).float() * rows.global_scale[:, None]).bfloat16()
    return _launch_unpack(rows, rows.global_scale)


def has_fp4_cores(x: Tensor) -> bool:
    return kernel_path(x.device) is KernelPath.FP4_CORES


def padded_blocks(width: int) -> int:
    """Return a row's number of NVFP4 blocks, rounded up to a power of 2 for Triton."""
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
    """Return the column indices [BLOCKS, 16] of a row's PIECE-th run of BLOCKS blocks."""
    return (tl.arange(0, BLOCKS) + PIECE * BLOCKS)[:, None] * 16 + tl.arange(0, 16)[None, :]


@triton.jit
def _divide_blocks(x: tl.tensor, divisors: tl.tensor) -> tl.tensor:
    """Return the correctly rounded `x / divisors[:, None]`, with one true division a block.

    Multiplying by the rounded reciprocal, and correcting once with the exact remainder, gives that
    quotient. Tiny operands are scaled up first, so that the reciprocal cannot overflow and the
    remainder cannot underflow.
    """
    prescale = tl.where(divisors < 2.0**-64, 2.0**64, 1.0)
    divisors *= prescale
    x, inverse = x * prescale[:, None], tl.div_rn(1.0, divisors)[:, None]
    quotient = x * inverse
    return tl.fma(tl.fma(quotient, -divisors[:, None], x), inverse, quotient)


@triton.jit
def _block_amax_bits(x: tl.tensor) -> tl.tensor:
    # Magnitudes sort like their bit patterns. As integers a NaN is the largest, so it propagates.
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)


@triton.jit
def store_quantized(
    pieces: tl.tuple, row: tl.tensor, given_scales: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, global_scales: tl.tensor, unpacked: tl.tensor,
    K: tl.constexpr, FP4_CORES: tl.constexpr,
) -> None:  # fmt: skip
    """Quantise one row and store it. Its `pieces` are [blocks, 16] FP32 each, with zeros past K.

    The only reductions are maxima, so the division into pieces does not change the result.
    """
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
        _store_blocks(
            pieces[piece], piece, row, global_scale, codes, scales, unpacked, K, FP4_CORES
        )


@triton.jit
def _store_blocks(
    x: tl.tensor, PIECE: tl.constexpr, row: tl.tensor, global_scale: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, unpacked: tl.tensor, K: tl.constexpr,
    FP4_CORES: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = x.shape[0]
    scale = tl.div_rn(_block_amax_bits(x).to(tl.float32, bitcast=True), 6.0 * global_scale)
    scale = tl.clamp(tl.where(scale == 0, 1.0, scale), 2.0**-9, 448.0).to(tl.float8e4nv)
    scaled = _divide_blocks(x, scale.to(tl.float32) * global_scale)

    if FP4_CORES:
        even, odd = tl.split(tl.reshape(tl.where(scaled == 0, 0.0, scaled), (BLOCKS, 8, 2)))
        pairs = tl.inline_asm_elementwise(
            "{.reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, $1, $2; cvt.u32.u8 $0, pair;}",
            "=r,f,f", [odd, even], tl.int32, True, 1,
        )  # fmt: skip
    else:
        # Adding and subtracting a number whose ulp is the E2M1 step rounds to the grid, ties to
        # even.
        magnitude = tl.minimum(tl.abs(scaled), 6.0)
        binade = tl.maximum(magnitude.to(tl.int32, bitcast=True) & 0x7F800000, 0x3F800000)
        rounder = (binade + (22 << 23)).to(tl.float32, bitcast=True)
        magnitude = (magnitude + rounder) - rounder
        # Scaled down, the exponent and mantissa bits of an FP32 are those of the E2M1.
        code = (magnitude * (1 / _E2M1_TO_FP32)).to(tl.int32, bitcast=True) >> 22
        even, odd = tl.split(tl.reshape(tl.where(scaled < 0, code | 8, code), (BLOCKS, 8, 2)))
        pairs = even | odd << 4
        if unpacked is not None:
            values = tl.where(scaled < 0, -magnitude, magnitude) * scale.to(tl.float32)[:, None]
            columns = block_columns(BLOCKS, PIECE)
            tl.store(unpacked + row * K + columns, values.to(tl.bfloat16), columns < K)

    block = tl.arange(0, BLOCKS) + PIECE * BLOCKS
    pair = block[:, None] * 8 + tl.arange(0, 8)[None, :]
    tl.store(codes + row * (K // 2) + pair, pairs.to(tl.uint8), (block < K // 16)[:, None])
    tl.store(scales + row * (K // 16) + block, scale, block < K // 16)


@triton.jit
def load_unpacked(
    codes: tl.tensor, scales: tl.tensor, row: tl.tensor, K: tl.constexpr, BLOCKS: tl.constexpr,
    PIECE: tl.constexpr = 0,
) -> tl.tensor:  # fmt: skip
    """Load a row's codes times their block scales at `block_columns`, as [BLOCKS, 16] FP32."""
    # A thread loads a word of eight codes, which matches one 16-byte access to BF16 values.
    word = tl.arange(0, 2 * BLOCKS) + PIECE * 2 * BLOCKS
    words = codes.to(tl.pointer_type(tl.int32)) + row * (K // 8) + word
    code = tl.load(words, word < K // 8, 0)[:, None] >> (tl.arange(0, 8) * 4)[None, :]
    unscaled = ((code & 8) << 28 | (code & 7) << 22).to(tl.float32, bitcast=True)
    scale = tl.load(scales + row * (K // 16) + word // 2, word < K // 8, 0.0).to(tl.float32)
    return tl.reshape(unscaled * _E2M1_TO_FP32 * scale[:, None], (BLOCKS, 16))


@quick_launch
@triton.jit
def _quantize_rows(
    x: tl.tensor, given_scales: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, global_scales: tl.tensor, unpacked: tl.tensor,
    K: tl.constexpr, BLOCKS: tl.constexpr, FP4_CORES: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    columns = block_columns(BLOCKS)
    values = tl.load(x + row * K + columns, columns < K, 0.0).to(tl.float32)
    store_quantized(
        (values,), row, given_scales, codes, scales, global_scales, unpacked, K, FP4_CORES
    )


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
