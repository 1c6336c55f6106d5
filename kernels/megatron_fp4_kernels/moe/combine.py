"""Combine, which sums each token's expert outputs, and its transpose, which copies a token."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.kernel_path import uses_reference
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs
from ..runtime.sizes import cdiv, next_power_of_2

_COLUMNS = 1024


class Uncombined(NamedTuple):
    """The arguments of `combine`, for a kernel that fuses it."""

    rows: Tensor
    positions: Tensor
    weights: Tensor


def combine(rows: Tensor, positions: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return each token's sum of `weights * rows[positions]`, [tokens, H] in the dtype of `rows`.

    rows: [rows, H] BF16 or FP32.
    positions: [tokens, top_k] int32. A position of -1 adds nothing.
    weights: [tokens, top_k] FP32, or None for ones.

    Reduction order: the top-k choices in order, in FP32, rounded once.
    """
    if uses_reference(rows):
        return combine_reference(rows, positions, weights)
    (tokens, top_k), width = positions.shape, rows.shape[1]
    out = rows.new_empty(tokens, width)
    # With its default of 32 registers, ptxas fetches the rows a few at a time.
    _combine[(tokens, cdiv(width, _COLUMNS))](
        rows, positions, weights, out, top_k, width, _COLUMNS, launch_pdl=True, maxnreg=64
    )
    return out


def copy_to_rows(x: Tensor, positions: Tensor, rows: int) -> Tensor:
    """Copy each token of `x` [tokens, H] to its `positions`, and return [rows, H].

    positions: [tokens, top_k] int32, or -1 for no copy. They must cover every row of the result.
    """
    (tokens, top_k), width = positions.shape, x.shape[1]
    out = x.new_empty(rows, width)
    if uses_reference(x):
        out[positions[positions >= 0]] = x[(positions >= 0).nonzero()[:, 0]]
    else:
        _copy_to_rows[(tokens, cdiv(width, _COLUMNS))](
            x.contiguous(), positions, out, top_k, next_power_of_2(top_k), width,
            min(next_power_of_2(width), _COLUMNS),
        )  # fmt: skip
    return out


def combine_reference(rows: Tensor, positions: Tensor, weights: Tensor | None) -> Tensor:
    acc = rows.new_zeros(len(positions), rows.shape[1], dtype=torch.float64)
    for choice, position in enumerate(positions.T if len(rows) else ()):
        term = torch.where(position[:, None] >= 0, rows[position], 0).double()
        acc += term if weights is None else term * weights[:, choice, None]
    return acc.to(rows.dtype)


@quick_launch
@triton.jit
def _combine(
    rows: tl.tensor, positions: tl.tensor, weights: tl.tensor, out: tl.tensor,
    TOP_K: tl.constexpr, H: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = combine_columns(rows, load_choices(positions, weights, token, TOP_K), column, H)
    tl.store(out + token * H + column, total, column < H)


@triton.jit
def load_choices(
    positions: tl.tensor, weights: tl.tensor, token: tl.tensor, TOP_K: tl.constexpr
) -> tl.tuple:
    """Load the position and the weight of each of a token's choices."""
    choices = ()  # type: tuple[tuple[tl.tensor, tl.tensor], ...]
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        choices += (
            (tl.load(positions + slot), 1.0 if weights is None else tl.load(weights + slot)),
        )
    return choices


@triton.jit
def combine_columns(
    rows: tl.tensor, choices: tl.tuple, column: tl.tensor, H: tl.constexpr
) -> tl.tensor:
    """Return these columns of one token's weighted sum, in FP32. Those from H on are zero."""
    acc = tl.zeros(column.shape, tl.float32)
    for choice in tl.static_range(len(choices)):
        position = choices[choice][0].to(tl.int64)
        term = tl.load(rows + position * H + column, (column < H) & (position >= 0), 0.0)
        acc = tl.fma(term.to(tl.float32), choices[choice][1], acc)
    return acc


@quick_launch
@triton.jit
def _copy_to_rows(
    x: tl.tensor, positions: tl.tensor, out: tl.tensor,
    TOP_K: tl.constexpr, CHOICES: tl.constexpr, H: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    values = tl.load(x + token * H + column, column < H)
    choice = tl.arange(0, CHOICES)[:, None]
    row = tl.load(positions + token * TOP_K + choice, choice < TOP_K, -1).to(tl.int64)
    tl.store(out + row * H + column, values, (column < H) & (row >= 0))
