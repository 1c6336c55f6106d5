"""How both Gluon GEMMs for Hopper find their rows of `x` and unpack their weights."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..formats.shift_mask import unpack_codes, unpack_scales


@gluon.jit
def indexed_rows(
    index: gl.tensor, first: gl.tensor, height: gl.tensor, ROWS: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """Return `index[row]` for a tile's ROWS rows, or the rows themselves if `index` is None.

    Rows past the tile's `height` repeat its last one, so that loads from them need no mask.
    """
    rows = first + gl.minimum(gl.arange(0, ROWS, LAYOUT), height - 1)
    return rows if index is None else gl.load(index + rows)


@gluon.jit
def unpack_operand(
    words: gl.shared_memory_descriptor, scales: gl.shared_memory_descriptor, LAYOUT: gl.constexpr
) -> gl.tensor:
    """Return one tile's unpacked weights divided by 256, as [64, 128] BF16 in LAYOUT.

    words, scales: [64, 32] int16 and [64, 8] uint8, in the layout of `ShiftMaskWeights`.
    """
    codes = unpack_codes(words.load(LAYOUT))
    block_scales = unpack_scales(scales.load(gl.SliceLayout(2, codes.type.layout)))
    return gl.convert_layout(gl.reshape(codes * block_scales[:, :, None], (64, 128)), LAYOUT, True)
