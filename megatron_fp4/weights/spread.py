"""Spread the trainable weights of an NVFP4 model inside their quantisation cells.

A cell is the range of values that round to one code. BF16 weights lie all over their cells, so even
a small update moves some of them into the next. Dequantised weights lie at the centres, and at a
learning rate of 1e-6 no code would change for over a thousand steps. So each is redrawn uniformly
from its cell. The forward reads only the codes and scales, which stay as they were.

A LoRA checkpoint stores no copy of its base, and repeats these draws whenever it is loaded. So they
are a part of that format, and must never change.
"""

import torch
from torch import Tensor

from megatron_fp4.seeds import derive_seed
from megatron_fp4_kernels.formats.nvfp4 import (
    BLOCK,
    CODE_MAX,
    Quantized,
    global_scale_for,
    split_nibbles,
)
from megatron_fp4_kernels.formats.quantize import quantize

# The edges of the cells of E2M1's eight magnitudes. The last cell ends at its block's maximum.
_CELL_EDGES = (0.0, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, torch.inf)
_SIGN = 8
_LARGEST_SCALE_BYTE = 0x7E
# A global scale is recomputed from a BF16 maximum, so it may differ this much from the stored one.
_SCALE_TOLERANCE = 2**-7
_LOW_32_BITS = 0xFFFFFFFF
# Odd numbers with well-mixed bits. They are below 2^31, so no product overflows an int64.
_HASH_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97, 0x2C1B3C6D)


def spread_in_cells(weight: Tensor, stored: Quantized, name: str, first: int, seed: int) -> None:
    """Redraw `weight` [experts, N, K] BF16, which was dequantised from `stored`, in place.

    These are the experts of the parameter `name` from `first` on. Each has its own seed, so the
    result is the same at every parallel layout.
    """
    parts = (stored.codes, stored.scales, stored.global_scale)
    experts = zip(weight, *(part.chunk(len(weight)) for part in parts), strict=True)
    for expert, (matrix, *own) in enumerate(experts, first):
        matrix.copy_(_spread(matrix, Quantized(*own), derive_seed(seed, "spread", name, expert)))


def _spread(centres: Tensor, stored: Quantized, seed: int) -> Tensor:
    """Return a matrix that requantises to `stored`. It and `centres` are [N, K] BF16.

    A value stays at its centre if its draw would requantise differently. That happens next to an
    edge, through rounding to BF16, and in a block whose scale our quantiser would not choose.
    """
    amax = centres.abs().amax()
    drawn = _draw(centres, stored, amax, seed).to(centres.dtype)
    global_scale = global_scale_for(amax).repeat(len(centres))
    again = quantize(drawn, global_scale, keep_unpacked=False)
    steps, codes = _steps(stored), _block_codes(stored)
    keeps_scale = torch.isclose(_steps(again), steps, rtol=_SCALE_TOLERANCE, atol=0)
    is_same = keeps_scale & (_block_codes(again) == codes)
    # Only a value below zero requantises to the code of -0.
    just_below_zero = (steps * -(2**-16)).to(centres.dtype)
    fallback = torch.where(codes == _SIGN, just_below_zero, centres.view(codes.shape))
    return torch.where(is_same, drawn.view(codes.shape), fallback).flatten(1)


def _draw(centres: Tensor, stored: Quantized, amax: Tensor, seed: int) -> Tensor:
    """Draw each value from its cell, as [N, K] FP32.

    A block's maximum decides the block's scale, so it is drawn from the range that rounds to that
    scale. The matrix's maximum, `amax`, decides the global scale, so it does not move.
    """

    def halfway_to_next_scale(direction: int) -> Tensor:
        scale_bytes = stored.scales.view(torch.uint8).int() + direction
        neighbour = scale_bytes.clamp(0, _LARGEST_SCALE_BYTE).byte().view(stored.scales.dtype)
        return (steps + _steps(Quantized(stored.codes, neighbour, stored.global_scale))) / 2

    steps, codes = _steps(stored), _block_codes(stored)
    old_maximum, position = centres.float().abs().view(codes.shape).max(-1, keepdim=True)
    scale_range = halfway_to_next_scale(-1), halfway_to_next_scale(1)
    new_maximum = CODE_MAX * _uniform(*scale_range, derive_seed(seed, "maxima"))
    is_movable = (old_maximum < amax) & (codes.gather(-1, position) & 7 == 7)
    maximum = torch.where(is_movable, new_maximum.clamp(max=amax), old_maximum)

    edges, cell = steps.new_tensor(_CELL_EDGES), (codes & 7).long()
    ends = torch.minimum(edges[cell + 1] * steps, maximum)
    magnitudes = _uniform(edges[cell] * steps, ends, seed)
    magnitudes.scatter_(-1, position, maximum)
    return torch.where(codes >= _SIGN, -magnitudes, magnitudes).flatten(1)


def _steps(matrix: Quantized) -> Tensor:
    """Return the value of a code of 1 in each block, [N, K / 16, 1] FP32."""
    return (matrix.scales.float() * matrix.global_scale[:, None])[..., None]


def _block_codes(matrix: Quantized) -> Tensor:
    """Return the codes as [N, K / 16, 16] uint8: a magnitude of 0 to 7, plus `_SIGN`."""
    return split_nibbles(matrix.codes).unflatten(1, (-1, BLOCK))


def _uniform(low: Tensor, high: Tensor, seed: int) -> Tensor:
    """Draw from [low, high) by hashing each element's index, as every device does alike."""
    bits = torch.arange(low.numel(), device=low.device).add_(seed & _LOW_32_BITS)
    for multiplier in _HASH_MULTIPLIERS:
        bits &= _LOW_32_BITS
        bits = (bits ^ (bits >> 15)).mul_(multiplier)
    fractions = ((bits & _LOW_32_BITS) >> 8).float().mul_(2**-24).view(low.shape)
    return low + (high - low) * fractions
