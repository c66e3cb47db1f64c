"""Learning from an Arrow array what column it needs: its shape, and the range of its integers."""

from __future__ import annotations

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.columns.arrays import list_lengths
from shardstream.columns.casting import cast
from shardstream.columns.errors import ConversionError
from shardstream.columns.extensions import lost_meaning, needs_resolving, resolved, unknown_extension
from shardstream.columns.schema import Column, dtype_text, is_list, plain_type

EXACT_IN_FLOAT = 2**53

types = pa.types


def plain(array: pa.Array, field: pa.Field | None = None) -> pa.Array:
    """The same values as `plain_type`, which writers take. An array of that type is returned as it is.

    `field` may name an extension type that the array's own type does not show.
    """
    field = pa.field("", array.type) if field is None else field
    if needs_resolving(field):
        array = resolved(array, field)
    elif extension := unknown_extension(field):
        warnings.warn(lost_meaning(field.name, extension, dtype_text(plain_type(array.type))), stacklevel=2)
    dtype, target = array.type, plain_type(array.type)
    if isinstance(dtype, pa.FixedShapeTensorType):
        target = Column("", target.value_type, tuple(dtype.shape)).arrow
    _check_storable(target)
    return cast(array, target)


def _check_storable(dtype: pa.DataType) -> None:
    if types.is_union(dtype) or types.is_interval(dtype):
        raise ConversionError(f"has the Arrow type {dtype}, which neither format stores. Cast it in a batch transform.")
    if types.is_struct(dtype) and len({field.name for field in dtype}) < dtype.num_fields:
        raise ConversionError("is a struct with two fields of one name. Rename one in a batch transform.")
    for number in range(dtype.num_fields):
        _check_storable(dtype.field(number).type)


def infer_column(name: str, array: pa.Array) -> Column:
    """The narrowest column that holds a plain array. A dimension that no record reaches has size 0."""
    nullable = array.null_count > 0
    nested = Column(name, array.type, (), nullable)
    items = array.drop_null() if nullable and is_list(array.type) else array
    shape: list[int | None] = []
    per_record = np.ones(len(items) if is_list(items.type) else 0, np.int64)
    while is_list(items.type):
        lengths = list_lengths(items)
        low, high = (int(lengths.min()), int(lengths.max())) if len(lengths) else (0, 0)
        shape.append(low if low == high else None)
        if low == high:
            per_record = per_record * low
        else:
            own = lengths[np.minimum(np.cumsum(per_record) - per_record, len(lengths) - 1)]
            if not np.array_equal(np.repeat(own, per_record), lengths):
                return nested
            per_record = per_record * own
        items = items.flatten()
        if items.null_count:
            return nested
    return nested if types.is_nested(items.type) else Column(name, items.type, tuple(shape), nullable)


def integer_range(integers: pa.Array) -> tuple[int, int]:
    if integers.null_count or not len(integers):
        found = pc.min_max(integers)
        return found["min"].as_py() or 0, found["max"].as_py() or 0
    values = integers.to_numpy()
    return int(values.min()), int(values.max())
