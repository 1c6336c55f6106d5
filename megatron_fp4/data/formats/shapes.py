"""Undoes what Parquet's fixed schema does to nested values.

Every struct of a column has the fields of all, padded with nulls. Values that fit no one schema
are stored as JSON text, as by the `Json` type of `datasets`, and a null in those is a real one.
"""

from typing import Any, Final, Literal

from pydantic_core import from_json

from megatron_fp4.data.cells import RowError

JSON: Final = "json"
type Shape = dict[str, Shape] | list[Shape] | Literal["json"] | None
"""A struct's fields, a list of the one shape of its items, JSON text, or None for other values."""


def has_json(shape: Shape) -> bool:
    if isinstance(shape, dict | list):
        return any(map(has_json, shape.values() if isinstance(shape, dict) else shape))
    return shape == JSON


def with_json_decoded(value: Any, shape: Shape) -> Any:
    """Return `value` with each piece of JSON text in it decoded."""
    if value is None or shape is None:
        return value
    if isinstance(shape, dict):
        return {key: with_json_decoded(item, shape.get(key)) for key, item in value.items()}
    if isinstance(shape, list):
        return [with_json_decoded(item, shape[0]) for item in value]
    try:
        return from_json(value)
    except ValueError as error:
        raise RowError(f"a cell of the JSON type is not valid JSON ({error}).") from None


def without_padding(value: Any, shape: Shape) -> Any:
    """Return `value` without the null fields of its structs."""
    if isinstance(shape, dict) and value is not None:
        fields = value.items()
        return {key: without_padding(item, shape[key]) for key, item in fields if item is not None}
    if isinstance(shape, list) and value is not None:
        return [without_padding(item, shape[0]) for item in value]
    return value
