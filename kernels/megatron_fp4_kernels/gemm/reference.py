"""The reference GEMMs in float64, computed one block of the weights' rows at a time.

A whole matrix in float64 would be written to fresh memory and read back on every call, whereas a
block stays in the CPU's cache. Blocks split N and never K, so they change no result.
"""

from collections.abc import Iterator

from torch import Tensor

_BLOCK_ELEMENTS = 1 << 18
_MIN_BLOCK_ROWS = 64


def float64_products(x: Tensor, matrix: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield `x @ matrix.T` as (column slice, float64 block), for `x` [rows, K], `matrix` [N, K]."""
    x = x.double()
    for columns in _blocks(matrix):
        yield columns, x @ matrix[columns].double().T


def float64_linear(x: Tensor, matrix: Tensor, out: Tensor) -> Tensor:
    """Write `x @ matrix.T` to `out` [rows, N], rounded once, and return `out`."""
    for columns, product in float64_products(x, matrix):
        out[:, columns] = product
    return out


def add_float64_gradient(acc: Tensor, grad: Tensor, x: Tensor) -> None:
    """Add `grad.T @ x` to `acc` [N, K] FP32, with one rounding."""
    x = x.double()
    for rows in _blocks(acc):
        acc[rows] = (grad[:, rows].double().T @ x).add_(acc[rows].double())


def _blocks(matrix: Tensor) -> list[slice]:
    height = max(_BLOCK_ELEMENTS // matrix.shape[1], _MIN_BLOCK_ROWS)
    height -= height % _MIN_BLOCK_ROWS
    return [slice(first, first + height) for first in range(0, len(matrix), height)]
