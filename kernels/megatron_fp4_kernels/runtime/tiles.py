"""Tile sizes. None of them changes a forward result's bits: those that do are in sizes.py."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from .sizes import KEY_BLOCK, cdiv, next_power_of_2

# Attention's tuned tiles, and its Gluon kernels for training, hold heads of up to this size.
TUNED_HEAD_DIM = 128
# The (token, query head) pairs of one job of decode attention.
DECODE_ROWS = 64
# Tile heights of the grouped GEMM: for the tiled kernel, and for the streamed one.
TILED_ROWS = 128
STREAMED_ROWS = (16, 32, 64)
# Up to this many row tiles cannot fill the GPU, so they use narrower tiles and a deeper pipeline.
SPARSE_TILES = 16
_HOPPER_SMS = 132


class Tile(NamedTuple):
    """A kernel's tile, which is M x N x K in a GEMM, and its launch options. Unused sizes are 0."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    @property
    def launch(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}

    def is_one_wave(self, rows: int, columns: int) -> bool:
        """Return whether an output of this size has tiles, but no more than a Hopper has SMs."""
        return 0 < cdiv(rows, self.rows) * cdiv(columns, self.columns) <= _HOPPER_SMS


@dataclass
class Tuning:
    """The tiles for one class of GPU.

    Grouped GEMMs have a tile for each tile height. `dense` lists (max rows, max columns, tile): a
    dense GEMM takes the first entry that fits it. Failing that, it takes `one_wave` if each SM gets
    at most one such tile, and else the tiled kernel. In attention's forward each warp must own
    whole rows, so `prefill` has 16 rows a warp.
    """

    streamed_fp4: dict[int, Tile]
    sparse_fp4: Tile
    streamed_bf16: dict[int, Tile]
    native_fp4: dict[int, Tile]
    dense: list[tuple[int, int, Tile]]
    one_wave: Tile | None
    tiled: Tile
    weight_gradient: Tile
    fp8_weight_gradient: Tile
    prefill: Tile
    decode_stages: int
    query_gradient: Tile
    key_gradient: Tile
    delta_scan: Tile
    delta_backward_scan: Tile
    delta_gradients: Tile

    def streamed_tile(self, rows: int, tiles: int, is_packed: bool) -> Tile:
        if not is_packed:
            return self.streamed_bf16[rows]
        is_sparse = tiles <= SPARSE_TILES and rows == self.sparse_fp4.rows
        return self.sparse_fp4 if is_sparse else self.streamed_fp4[rows]

    def dense_tile(self, rows: int, columns: int) -> Tile | None:
        last = self.one_wave if self.one_wave and self.one_wave.is_one_wave(rows, columns) else None
        return next((t for m, n, t in self.dense if rows <= m and columns <= n), last)


_ANY = 1 << 62
_NATIVE = {rows: Tile(rows, 128, 128, 4, 3) for rows in (*STREAMED_ROWS, TILED_ROWS)}

# For cards with 227 KiB of shared memory.
LARGE_SHARED_MEMORY = Tuning(
    streamed_fp4={
        16: Tile(16, 128, 128, 4, 3),
        32: Tile(32, 128, 128, 4, 4),
        64: Tile(64, 128, 128, 8, 3),
    },
    sparse_fp4=Tile(16, 64, 128, 4, 7),
    streamed_bf16={rows: Tile(rows, 64, 128, 4, 4) for rows in STREAMED_ROWS},
    native_fp4=_NATIVE,
    dense=[
        (64, 256, Tile(8, 16, 1024, 1, 3)),
        (1024, 256, Tile(16, 16, 256, 1, 4)),
        (_ANY, 64, Tile(64, 64, 128, 4, 4)),
        (_ANY, 256, Tile(64, 128, 64, 4, 6)),
        (8, _ANY, Tile(8, 32, 256, 2, 6)),
        (64, 2048, Tile(32, 64, 128, 4, 8)),
        (64, _ANY, Tile(64, 64, 128, 4, 4)),
        (512, 2048, Tile(64, 64, 64, 4, 6)),
    ],
    one_wave=Tile(128, 128, 64, 8, 6),
    tiled=Tile(TILED_ROWS, 256, 64, 8, 3),
    weight_gradient=Tile(128, 256, 64, 8, 5),
    fp8_weight_gradient=Tile(128, 256, 128, 8, 4),
    prefill=Tile(64, KEY_BLOCK, 0, 4, 3),
    decode_stages=3,
    query_gradient=Tile(128, 64, 0, 8, 4),
    key_gradient=Tile(64, 32, 0, 4, 3),
    delta_scan=Tile(0, 64, 0, 4, 2),
    delta_backward_scan=Tile(0, 64, 0, 4, 2),
    delta_gradients=Tile(0, 32, 0, 8, 2),
)

# For cards with 99 KiB. These fit, and have not been tuned.
SMALL_SHARED_MEMORY = Tuning(
    streamed_fp4={rows: Tile(rows, 64, 128, 4, 3) for rows in STREAMED_ROWS},
    sparse_fp4=Tile(16, 64, 128, 4, 3),
    streamed_bf16={rows: Tile(rows, 64, 64, 4, 4) for rows in STREAMED_ROWS},
    native_fp4=_NATIVE,
    dense=[(64, _ANY, Tile(16, 32, 128, 2, 4)), (_ANY, 256, Tile(64, 32, 64, 4, 4))],
    one_wave=None,
    tiled=Tile(TILED_ROWS, 128, 32, 8, 3),
    weight_gradient=Tile(128, 128, 32, 8, 3),
    fp8_weight_gradient=Tile(128, 128, 64, 8, 3),
    prefill=Tile(64, KEY_BLOCK, 0, 4, 2),
    decode_stages=2,
    query_gradient=Tile(64, 32, 0, 4, 2),
    key_gradient=Tile(64, 32, 0, 4, 2),
    delta_scan=Tile(0, 64, 0, 4, 2),
    delta_backward_scan=Tile(0, 64, 0, 4, 1),
    delta_gradients=Tile(0, 32, 0, 8, 1),
)


@functools.cache
def shared_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return 227 * 1024
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin


def tuning(device: torch.device) -> Tuning:
    return LARGE_SHARED_MEMORY if shared_memory(device) >= 227 * 1024 else SMALL_SHARED_MEMORY


def attention_tuning(device: torch.device, head_dim: int) -> Tuning:
    """Return `tuning`, but for a head size of 256 with tiles that fit and have not been tuned."""
    tuned = tuning(device)
    if head_dim <= TUNED_HEAD_DIM:
        return tuned
    stages, rows = (2, 64) if tuned is LARGE_SHARED_MEMORY else (1, 32)
    return replace(
        tuned,
        prefill=tuned.prefill._replace(stages=stages),
        decode_stages=stages,
        query_gradient=Tile(rows, 32, 0, 8, stages),
        key_gradient=Tile(32, 32, 0, 8, stages),
    )


_HOPPER_DENSE = (
    Tile(8, 64, 256, 4, 6),
    Tile(16, 64, 256, 4, 5),
    Tile(32, 64, 128, 4, 9),
    Tile(64, 64, 128, 4, 7),
    Tile(128, 64, 64, 4, 9),
)
_HOPPER_DENSE_ROWS, _HOPPER_WIDE_ROWS = 1024, 64


def hopper_dense_tile(rows: int, columns: int) -> Tile | None:
    """Return the shortest tile at which Hopper's dense GEMM has at most one program for each SM.

    For few rows and a wider matrix, such as the LM head, the tile has so few stages that several
    programs share an SM. None means that the output is too large for that kernel.
    """
    if rows > _HOPPER_DENSE_ROWS:
        return None
    # Each tile of rows reads all the weights. That is cheap only for a small matrix, the router's.
    least = min(rows, 32) if columns > 256 else 0
    for tile in _HOPPER_DENSE:
        if tile.rows >= least and tile.is_one_wave(rows, columns):
            return tile
    if 0 < rows <= _HOPPER_WIDE_ROWS:
        return Tile(max(next_power_of_2(rows), 8), 64, 128, 4, 3)
    return None


def rows_per_tile(rows: int, experts: int) -> int:
    """Return the tile height that fits most experts in one tile, if `rows` are spread evenly."""
    mean = rows / experts
    if mean > 96:
        return TILED_ROWS
    return next((height for height in STREAMED_ROWS if 2 * mean <= height), STREAMED_ROWS[-1])


def row_warps(width: int) -> int:
    """Return the warps for a kernel with one program a row.

    The number of warps fixes a row sum's reduction tree, so it must depend on the width alone.
    """
    return min(max(next_power_of_2(width) // 512, 1), 8)
