"""Tile sizes, tuned on an H100. Only KEY_BLOCK changes a forward result's bits."""

import functools
from typing import NamedTuple

import torch
import triton

# Attention folds keys in blocks of this size at fixed absolute positions.
KEY_BLOCK = 64


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    @property
    def launch(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


# Grouped GEMMs stream the weights past a few rows, or tile both operands, by rows per tile.
TILED_ROWS = 128
STREAMED_FP4 = {
    8: Tile(8, 64, 128, 4, 4),
    16: Tile(16, 64, 128, 4, 4),
    32: Tile(32, 128, 128, 4, 3),
    64: Tile(64, 128, 128, 4, 3),
}
STREAMED_BF16 = {rows: Tile(rows, 64, 128, 4, 4) for rows in STREAMED_FP4}
NATIVE_FP4 = {rows: Tile(max(rows, 16), 128, 128, 4, 3) for rows in (*STREAMED_FP4, TILED_ROWS)}
TILED = Tile(TILED_ROWS, 256, 64, 8, 3)
WEIGHT_GRADIENT = Tile(128, 256, 64, 8, 3)

# Each warp must own whole rows of the scores: 16 rows to a warp.
ATTENTION_PREFILL = Tile(128, KEY_BLOCK, 0, 8, 3)
ATTENTION_DECODE = Tile(64, KEY_BLOCK, 0, 4, 3)
ATTENTION_QUERY_GRADIENT = Tile(128, 64, 0, 8, 3)
ATTENTION_KEY_GRADIENT = Tile(128, 64, 0, 8, 3)


def rows_per_tile(rows: int, experts: int) -> int:
    """The tile height that fits most experts' rows in one tile, if they are spread evenly."""
    mean = rows / experts
    if mean > 96:
        return TILED_ROWS
    return next((height for height in STREAMED_FP4 if 2 * mean <= height), max(STREAMED_FP4))


def dense_tile(rows: int, columns: int) -> Tile | None:
    """The streaming tile of a dense GEMM, or None where tiling both operands fills the card."""
    if rows * columns >= 96 * 128 * 256 and rows > 64 and columns >= 256:
        return None
    if columns <= 256:
        return Tile(16, 16, 256, 1, 4) if rows <= 1024 else Tile(64, 32, 128, 4, 4)
    if rows <= 16:
        return Tile(16, 32, 256, 2, 4)
    if rows * columns <= 64 * 2048:
        return Tile(16, 64, 256, 4, 4)
    return Tile(64, 64, 128, 4, 4)


def row_warps(width: int) -> int:
    """Warps for a kernel that holds one row. It follows the width alone, and so do row sums."""
    return min(max(triton.next_power_of_2(width) // 512, 1), 8)


@functools.cache
def shared_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return 227 * 1024
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin
