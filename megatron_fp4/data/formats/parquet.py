"""Reads Parquet in small batches, so that a large row group never sits in memory whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from megatron_fp4.data.formats import MAX_COLUMNS, NumberedRows, row_too_large, row_too_wide
from megatron_fp4.data.formats.shapes import JSON, Shape
from megatron_fp4.errors import UserError

_BATCH_ROWS = 512


def read_parquet(path: Path, max_row_bytes: int) -> NumberedRows:
    """Yield `(row number, row)`, counting rows from 1."""
    first_row = 1
    with _open(path) as file:
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            _check_row_sizes(batch, path, first_row, max_row_bytes)
            yield from enumerate(batch.to_pylist(), first_row)
            first_row += len(batch)


def read_shapes(path: Path) -> dict[str, Shape]:
    """Return the shape of each column that holds structs or JSON."""
    with _open(path) as file:
        return {field.name: shape for field in file.schema_arrow if (shape := _shape(field.type))}


@contextmanager
def _open(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            if len(file.schema_arrow) > MAX_COLUMNS:
                raise row_too_wide(str(path), len(file.schema_arrow))
            yield file
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot read {path} as Parquet ({error}). Download or write it again."
        ) from error


def _shape(data_type: pa.DataType) -> Shape:
    if getattr(data_type, "extension_name", None) == "arrow.json":
        return JSON
    if pa.types.is_struct(data_type):
        return {field.name: _shape(field.type) for field in data_type}
    if isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return [item] if (item := _shape(data_type.value_type)) else None
    return None


def _check_row_sizes(batch: pa.RecordBatch, path: Path, first_row: int, max_row_bytes: int) -> None:
    """Refuse an oversized row. Bisection finds it, since a batch under the limit holds none."""
    if batch.nbytes <= max_row_bytes:
        return
    if len(batch) == 1:
        raise row_too_large(f"{path}, row {first_row}", max_row_bytes)
    half = len(batch) // 2
    _check_row_sizes(batch[:half], path, first_row, max_row_bytes)
    _check_row_sizes(batch[half:], path, first_row + half, max_row_bytes)
