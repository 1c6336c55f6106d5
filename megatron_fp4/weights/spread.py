"""Spread the trainable weights of an NVFP4 model inside their quantisation cells.

A cell is the range of values that round to one code. BF16 weights lie all over their cells, so even
a small update moves some of them into the next. Dequantised weights lie at the centres, and at a
learning rate of 1e-6 no code would change for over a thousand steps. So each is redrawn uniformly
from its cell. The forward reads only the codes and scales, which stay as they were.
"""

import torch
from torch import Tensor

from megatron_fp4.seeds import derive_seed
from megatron_fp4.weights.shards import Shard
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


def spread_in_cells(shard: Shard, seed: int) -> None:
    """Redraw the parameter of `shard`, if it was dequantised from codes that the forward uses.

    Each expert has its own seed, so the result is the same at every parallel layout.
    """
    if (imported := shard.module.imported_codes()) is None:
        return
    parts = (imported.codes, imported.scales, imported.global_scale)
    weight = shard.weight.detach()
    experts = zip(weight, *(part.chunk(len(weight)) for part in parts), strict=True)
    generator = torch.Generator(weight.device)
    for expert, (matrix, *stored) in enumerate(experts, shard.rows.start):
        generator.manual_seed(derive_seed(seed, "spread", shard.parameter.name, expert))
        matrix.copy_(_spread(matrix, Quantized(*stored), generator))


def _spread(centres: Tensor, stored: Quantized, generator: torch.Generator) -> Tensor:
    """Return a matrix that requantises to `stored`. It and `centres` are [N, K] BF16.

    A value stays at its centre if its draw would requantise differently. That happens next to an
    edge, through rounding to BF16, and in a block whose scale our quantiser would not choose.
    """
    amax = centres.abs().amax()
    drawn = _draw(centres, stored, amax, generator).to(centres.dtype)
    global_scale = global_scale_for(amax).repeat(len(centres))
    again = quantize(drawn, global_scale, keep_unpacked=False)
    steps, codes = _steps(stored), _block_codes(stored)
    keeps_scale = torch.isclose(_steps(again), steps, rtol=_SCALE_TOLERANCE, atol=0)
    is_same = keeps_scale & (_block_codes(again) == codes)
    # Only a value below zero requantises to the code of -0.
    just_below_zero = (steps * -(2**-16)).to(centres.dtype)
    fallback = torch.where(codes == _SIGN, just_below_zero, centres.view(codes.shape))
    return torch.where(is_same, drawn.view(codes.shape), fallback).flatten(1)


def _draw(centres: Tensor, stored: Quantized, amax: Tensor, generator: torch.Generator) -> Tensor:
    """Draw each value from its cell, as [N, K] FP32.

    A block's maximum decides the block's scale, so it is drawn from the range that rounds to that
    scale. The matrix's maximum, `amax`, decides the global scale, so it does not move.
    """

    def uniform(low: Tensor, high: Tensor) -> Tensor:
        return low.lerp(high, torch.rand(low.shape, generator=generator, device=low.device))

    def halfway_to_next_scale(direction: int) -> Tensor:
        scale_bytes = stored.scales.view(torch.uint8).int() + direction
        neighbour = scale_bytes.clamp(0, _LARGEST_SCALE_BYTE).byte().view(stored.scales.dtype)
        return (steps + _steps(Quantized(stored.codes, neighbour, stored.global_scale))) / 2

    steps, codes = _steps(stored), _block_codes(stored)
    old_maximum, position = centres.float().abs().view(codes.shape).max(-1, keepdim=True)
    new_maximum = CODE_MAX * uniform(halfway_to_next_scale(-1), halfway_to_next_scale(1))
    is_movable = (old_maximum < amax) & (codes.gather(-1, position) & 7 == 7)
    maximum = torch.where(is_movable, new_maximum.clamp(max=amax), old_maximum)

    edges, cell = steps.new_tensor(_CELL_EDGES), (codes & 7).long()
    magnitudes = uniform(edges[cell] * steps, torch.minimum(edges[cell + 1] * steps, maximum))
    magnitudes.scatter_(-1, position, maximum)
    return torch.where(codes >= _SIGN, -magnitudes, magnitudes).flatten(1)


def _steps(matrix: Quantized) -> Tensor:
    """Return the value of a code of 1 in each block, [N, K / 16, 1] FP32."""
    return (matrix.scales.float() * matrix.global_scale[:, None])[..., None]


def _block_codes(matrix: Quantized) -> Tensor:
    """Return the codes as [N, K / 16, 16] uint8: a magnitude of 0 to 7, plus `_SIGN`."""
    return split_nibbles(matrix.codes).unflatten(1, (-1, BLOCK))
