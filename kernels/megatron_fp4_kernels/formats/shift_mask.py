"""The weight layout for BF16 tensor cores: a shift and a mask turn a code into a BF16.

Matrices are cut into tiles of 64 rows by 128 columns, each contiguous. Word j of a tile's row
holds the codes of columns j, j + 32, j + 64 and j + 96:

    bit     15  14  13  12  11  10   9   8   7   6   5   4   3   2   1   0
    code     0   3   3   1   3   3   2   0   0   0   1   1   1   2   2   2
    role     s   m   s   s   e   e   s   e   e   m   e   e   m   e   e   m

Here s, e and m are a code's sign, exponent and mantissa bits. Moving the sign to bit 15 and the
other three to bits 8 to 6 gives the BF16 of the code times 2**-126. A block scale is stored as bits
11 to 4 of the BF16 of the scale times 2**118, whose top four bits are always 0x7. The product of
the two is exactly the unpacked value divided by 256, and the GEMM's epilogue multiplies by 256.

Code 3 fills the gaps between the others. One multiplication moves its bits into place: it adds
three shifted copies of them, which do not overlap.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from ..runtime.launch import quick_launch
from ..runtime.sizes import cdiv
from .nvfp4 import pack_nibbles
from .weights import FP8_DIVISOR, PackedWeights

TILE_ROWS, TILE_COLUMNS = 64, 128
_SCALE_BIAS = tl.constexpr(2.0**118)


class ShiftMaskWeights(PackedWeights):
    """NVFP4 weights in the layout that this module describes.

    words: [experts, row tiles, column tiles, 64, 32] int16, four codes in each.
    scales: [experts, row tiles, column tiles, 64, 8] uint8.
    """

    def __init__(self, shape: tuple[int, int, int], device: torch.device) -> None:
        super().__init__(shape, device)
        self.tiles = (shape[0], row_tiles(shape[1]), cdiv(shape[2], TILE_COLUMNS))
        self.words = torch.zeros(*self.tiles, TILE_ROWS, 32, dtype=torch.int16, device=device)
        self.scales = torch.zeros(*self.tiles, TILE_ROWS, 8, dtype=torch.uint8, device=device)

    def tensors(self) -> tuple[Tensor, ...]:
        return self.words, self.scales, self.global_scale

    def unpack(self) -> Tensor:
        out = torch.empty(self.shape, dtype=torch.bfloat16, device=self.words.device)
        _unpack_weights[self.tiles[::-1]](self.words, self.scales, out, *self.shape[1:], 1, False)
        return out

    def transposed_fp8(self) -> Tensor:
        experts, rows, columns = self.shape
        out = self.words.new_empty(experts, columns, rows, dtype=torch.float8_e4m3fn)
        _unpack_weights[self.tiles[::-1]](
            self.words, self.scales, out, rows, columns, FP8_DIVISOR, True
        )
        return out

    def _store_blocks(self, codes: Tensor, scales: Tensor) -> None:
        _pack_weights[self.tiles[::-1]](codes, scales, self.words, self.scales, *self.shape[1:])

    def _load_blocks(self) -> tuple[Tensor, Tensor]:
        words = self.words
        codes = [(words >> (12 - 3 * i) & 8) | (words >> (6 - 3 * i) & 7) for i in range(3)]
        codes.append((words >> 10 & 8) | (words >> 9 & 6) | (words >> 14 & 1))
        scales = (self.scales.short() << 4 | 0x7000).view(torch.bfloat16) / _SCALE_BIAS.value
        return (
            pack_nibbles(self._untile(torch.cat(codes, -1).byte(), self.shape[2])),
            self._untile(scales, self.shape[2] // 16).to(torch.float8_e4m3fn),
        )

    def _untile(self, tiles: Tensor, width: int) -> Tensor:
        matrices = tiles.transpose(2, 3).flatten(3).flatten(1, 2)
        crop = (0, width - matrices.shape[2], 0, self.shape[1] - matrices.shape[1])
        return F.pad(matrices, crop).flatten(0, 1)


@triton.constexpr_function
def row_tiles(rows: int) -> int:
    """Return a matrix's number of row tiles, made even because a GEMM program may take two."""
    return (rows + 2 * TILE_ROWS - 1) // (2 * TILE_ROWS) * 2


@triton.jit
def packed_row_index(
    expert: tl.tensor, n: tl.tensor, N: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    """Return the index of an expert's rows `n` in `words` viewed as [-1, 32].

    That locates their first 128 columns. Each further 128 columns lie 64 indices later.
    """
    return (expert.to(tl.int64) * row_tiles(N) + n // 64) * ((K + 127) // 128 * 64) + n % 64


@triton.jit
def unpack_codes(words: tl.tensor) -> tl.tensor:
    """Convert `words` [rows, 32] int16 to the codes' values times 2**-126, [rows, 8, 16] BF16."""
    first, second, third, fourth = tl.inline_asm_elementwise(
        """{.reg .b32 t;
        and.b32 $0, $4, 0x81C081C0;
        shl.b32 t, $4, 3; and.b32 $1, t, 0x81C081C0;
        shl.b32 t, $4, 6; and.b32 $2, t, 0x81C081C0;
        shr.b32 t, $4, 10; and.b32 t, t, 0x001B001B;
        mad.lo.u32 t, t, 0x1084, 0; and.b32 $3, t, 0x81C081C0;}""",
        "=&r,=&r,=&r,=&r,r",
        [words],
        (tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16), True, 2,
    )  # fmt: skip
    quarters = tl.join(tl.join(first, second), tl.join(third, fourth))
    return tl.reshape(tl.permute(quarters, (0, 3, 2, 1)), (words.shape[0], 8, 16))


@triton.jit
def unpack_scales(scales: tl.tensor) -> tl.tensor:
    """Convert stored uint8 `scales` to the block scales times 2**118, in BF16."""
    return tl.inline_asm_elementwise(
        """{.reg .b32 t, u;
        prmt.b32 t, $2, 0, 0x4140; prmt.b32 u, $2, 0, 0x4342;
        mad.lo.u32 $0, t, 16, 0x70007000; mad.lo.u32 $1, u, 16, 0x70007000;}""",
        "=r,=r,r",
        [scales],
        tl.bfloat16, True, 4,
    )  # fmt: skip


@triton.jit
def load_weights(words: tl.tensor, scales: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Load the packed `rows` [rows] as unpacked values divided by 256, [rows, 128] BF16."""
    codes = unpack_codes(tl.load(words + rows[:, None] * 32 + tl.arange(0, 32)[None, :]))
    scale = unpack_scales(tl.load(scales + rows[:, None] * 8 + tl.arange(0, 8)[None, :]))
    values = tl.reshape(codes * scale[:, :, None], (rows.shape[0], 128))
    if not cuda_capability_geq(9) or cuda_capability_geq(12):
        # For `mma.sync`, Triton reorders K across groups of 16 if it can trace an operand to a
        # narrow load. That would change the bits, so an opaque move hides the load from it.
        values = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [values], tl.bfloat16, False, 2
        )
    return values


@quick_launch
@triton.jit
def _unpack_weights(
    words: tl.tensor, scales: tl.tensor, out: tl.tensor, N: tl.constexpr, K: tl.constexpr,
    DIVISOR: tl.constexpr, TRANSPOSE: tl.constexpr,
) -> None:  # fmt: skip
    """Write one tile's unpacked values, divided by DIVISOR, in the dtype of `out`."""
    expert = tl.program_id(2)
    n = tl.program_id(1) * 64 + tl.arange(0, 64)
    k = tl.program_id(0) * 128 + tl.arange(0, 128)
    values = load_weights(words, scales, packed_row_index(expert, n, N, K) + tl.program_id(0) * 64)
    offsets = k[None, :] * N + n[:, None] if TRANSPOSE else n[:, None] * K + k[None, :]
    values = (values.to(tl.float32) * (256.0 / DIVISOR)).to(out.dtype.element_ty)
    tl.store(
        out + expert.to(tl.int64) * (N * K) + offsets, values, (n < N)[:, None] & (k < K)[None, :]
    )


@triton.jit
def _load_quarter(
    rows: tl.tensor, valid: tl.tensor, first: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    pair = first // 2 + tl.arange(0, 16)[None, :]
    pairs = tl.load(rows + pair, valid & (pair < K // 2), 0).to(tl.int32)
    return tl.interleave(pairs & 15, pairs >> 4)


@triton.jit
def _pack_weights(
    codes: tl.tensor, plain_scales: tl.tensor, words: tl.tensor, scales: tl.tensor,
    N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    """Convert one tile from row-major `codes` and `plain_scales` to `words` and `scales`."""
    expert, first = tl.program_id(2), tl.program_id(0) * 128
    n = tl.program_id(1) * 64 + tl.arange(0, 64)
    source, valid = (expert.to(tl.int64) * N + n)[:, None], (n < N)[:, None]
    target = (packed_row_index(expert, n, N, K) + tl.program_id(0) * 64)[:, None]

    code = _load_quarter(codes + source * (K // 2), valid, first + 96, K)
    word = (code & 8) << 10 | (code & 6) << 9 | (code & 1) << 14
    for i in tl.static_range(3):
        code = _load_quarter(codes + source * (K // 2), valid, first + 32 * i, K)
        word |= (code & 8) << (12 - 3 * i) | (code & 7) << (6 - 3 * i)
    tl.store(words + target * 32 + tl.arange(0, 32)[None, :], word.to(tl.int16))

    block = first // 16 + tl.arange(0, 8)[None, :]
    scale = tl.load(plain_scales + source * (K // 16) + block, valid & (block < K // 16), 0.0)
    biased = (scale.to(tl.float32) * _SCALE_BIAS).to(tl.int32, bitcast=True)
    tl.store(scales + target * 8 + tl.arange(0, 8)[None, :], (biased >> 20).to(tl.uint8))
