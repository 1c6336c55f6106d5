"""The NVFP4 format, and its reference quantiser.

A value is an E2M1 code, times the E4M3 scale of its block of 16, times an FP32 global scale. Code
times block scale is exact in BF16, and this package calls that product the "unpacked" value. The
"dequantised" value includes the global scale too, and is rounded.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

BLOCK = 16
CODE_MAX = 6.0
SCALE_MAX = 448.0
SCALE_MIN = 2.0**-9
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Quantized:
    """A matrix in NVFP4, with a global scale for each row.

    codes: [rows, K / 2] uint8, with the even element in the low nibble.
    scales: [rows, K / 16] float8_e4m3fn, the block scales.
    global_scale: [rows] FP32.
    unpacked: [rows, K] BF16, the unpacked values, if the quantiser wrote them too.
    """

    codes: Tensor
    scales: Tensor
    global_scale: Tensor
    unpacked: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * 2

    def packed(self) -> "Quantized":
        """Return the same rows without `unpacked`, so that they take 4.5 bits a value."""
        return Quantized(self.codes, self.scales, self.global_scale)


def check_width(width: int) -> None:
    """Raise a ValueError unless `width` is a whole number of NVFP4 blocks."""
    if width % BLOCK:
        below = width // BLOCK * BLOCK
        nearest = f"{below} or {below + BLOCK}" if below else f"{BLOCK}"
        raise ValueError(f"NVFP4 needs a multiple of {BLOCK}, such as {nearest}, not {width}")


def global_scale_for(amax: Tensor) -> Tensor:
    """Return the FP32 global scale for each largest magnitude in `amax`. An amax of 0 gives 1."""
    amax = amax.float()
    # The divisor is a tensor because, on CUDA, PyTorch turns division by a Python number into an
    # inexact multiplication.
    return torch.where(amax == 0, 1.0, amax / torch.full_like(amax, CODE_MAX * SCALE_MAX))


def scale_blocks(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return the block scales of `x` [rows, K], and `x` divided by both scales.

    The results are [rows, K / 16] float8_e4m3fn and [rows, K] FP32. `global_scale` is [rows] FP32.
    """
    blocks = x.float().unflatten(-1, (-1, BLOCK))
    scales = blocks.abs().amax(-1) / (CODE_MAX * global_scale[:, None])
    scales = torch.where(scales == 0, 1.0, scales).clamp(SCALE_MIN, SCALE_MAX)
    scales = scales.to(torch.float8_e4m3fn)
    return scales, (blocks / (scales.float() * global_scale[:, None])[..., None]).flatten(-2)


def pack_nibbles(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | codes[..., 1::2] << 4


def split_nibbles(codes: Tensor) -> Tensor:
    return torch.stack((codes & 15, codes >> 4), -1).flatten(-2)


def quantize_reference(x: Tensor, global_scale: Tensor | None = None) -> Quantized:
    """Quantise `x` [rows, K] in PyTorch. `global_scale` [rows] defaults to each row's own."""
    if global_scale is None:
        global_scale = global_scale_for(x.abs().amax(-1))
    scales, scaled = scale_blocks(x, global_scale)
    magnitude = scaled.abs()
    # A code counts steps on the E2M1 grid, which are 0.5 below 2, 1 below 4, and 2 above. Ties
    # round to the even code.
    codes = magnitude.clamp(max=2).mul_(2).round_()
    codes += magnitude.clamp(2, 4).round_().sub_(2)
    codes += magnitude.clamp_(4, 6).div_(2).round_().sub_(2)
    return Quantized(pack_nibbles(codes.byte() | (scaled < 0).byte() << 3), scales, global_scale)


def unpack_reference(rows: Quantized) -> Tensor:
    """Return code times block scale, [rows, K] BF16, in PyTorch."""
    codes = rows.codes.unflatten(-1, (-1, BLOCK // 2)).int()
    codes += rows.scales.view(torch.uint8).int()[..., None] << 8
    pairs = _pair_values(codes.device).index_select(0, codes.flatten())
    return pairs.view(torch.bfloat16).view(rows.shape)


@functools.cache
def _pair_values(device: torch.device) -> Tensor:
    """Return a lookup table [256 * 256] int32, by a block scale's byte and then a byte of codes.

    Each entry is the two unpacked values in BF16. On a CPU, this is faster than multiplying.
    """
    grid = torch.tensor(_MAGNITUDES, dtype=torch.bfloat16, device=device)
    every_byte = torch.arange(256, device=device)
    values = torch.cat((grid, -grid))[split_nibbles(every_byte)]
    scales = every_byte.byte().view(torch.float8_e4m3fn).bfloat16()
    return (values * scales[:, None]).view(torch.int32).flatten()
