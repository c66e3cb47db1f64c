"""From buffers to the Python values that records and batches hold. This is the last step of reading.

A dense column is an array of shape (records, *column.shape). Any other becomes a list with an item a record: None, a
NumPy scalar or array, bytes, str, or a nested Python value. Nothing is lost, and no list shares memory with its input.
"""

from __future__ import annotations

from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.columns.arrays import (
    dense_view,
    flatten,
    list_lengths,
    map_entries,
    null_mask,
    number_slots,
    unwrapped,
    without_nulls,
)
from shardstream.columns.buffers import ByteSlices, CodedStrings, Values
from shardstream.columns.schema import Column, count_type, is_list, is_time, plain_type


def to_values(array: Values | pa.ChunkedArray, column: Column) -> Any:
    """`array` has the column's element type, and has passed `check_values`."""
    if isinstance(array, np.ndarray):
        return array
    if isinstance(array, (ByteSlices, CodedStrings)):
        return array.to_list()
    if isinstance(array, pa.ChunkedArray):
        parts = [to_values(chunk, column) for chunk in array.chunks or [pa.nulls(0, array.type)]]
        return np.concatenate(parts) if column.dense else list(chain.from_iterable(parts))
    array = unwrapped(array)
    if column.dense:
        return np.array(dense_view(array, column), order="C")
    if array.null_count == len(array):
        return [None] * len(array)
    if array.type == pa.large_string():
        return ByteSlices.of(array).to_list(text=True)
    if column.numpy is None:
        return _nested(array)
    if not column.shape:
        return _masked(list(number_slots(array)[0]), array)
    present, nulls = without_nulls(array), null_mask(array)
    rows = list(np.array(dense_view(present, column))) if None not in column.shape else _ragged(present, column)
    if nulls is None:
        return rows
    spread = np.full(len(array), None, object)
    spread[~nulls] = np.fromiter(rows, object, len(rows))
    return spread.tolist()


def _ragged(array: pa.Array, column: Column) -> list[np.ndarray]:
    flat, shapes = flatten(array, column)
    flat = flat.copy()
    rows = [flat[start:stop] for start, stop in pairwise([0, *np.cumsum(shapes.prod(axis=1)).tolist()])]
    return rows if len(column.shape) == 1 else list(map(np.ndarray.reshape, rows, shapes.tolist()))


def _nested(array: pa.Array) -> list[Any]:
    """Like `to_pylist`, but with NumPy's times, which have nanoseconds and a wider range than Python's."""
    array = unwrapped(array)
    dtype = array.type
    if not _holds_times(dtype):
        return array.to_pylist()
    if pa.types.is_struct(dtype):
        names = [field.name for field in dtype]
        rows = zip(*map(_nested, array.flatten()), strict=True)
        return _masked([dict(zip(names, row, strict=True)) for row in rows], array)
    if pa.types.is_map(dtype) or is_list(dtype):
        lists = array if is_list(dtype) else map_entries(array)
        inside = lists.flatten()
        items = _nested(inside) if is_list(dtype) else list(zip(*map(_nested, inside.flatten()), strict=True))
        ends = np.cumsum(list_lengths(lists)).tolist()
        return _masked([items[start:stop] for start, stop in pairwise([0, *ends])], array)
    counts = array.view(count_type(dtype)).fill_null(0).to_numpy()
    unit = "D" if pa.types.is_date32(dtype) else "ms" if pa.types.is_date64(dtype) else dtype.unit
    kind = "datetime64" if pa.types.is_date(dtype) or pa.types.is_timestamp(dtype) else "timedelta64"
    return _masked(list(counts.astype(np.int64).view(f"{kind}[{unit}]")), array)


def _holds_times(dtype: pa.DataType) -> bool:
    if isinstance(dtype, pa.BaseExtensionType) or pa.types.is_dictionary(dtype):
        return _holds_times(plain_type(dtype))
    if dtype.num_fields:
        return any(_holds_times(dtype.field(at).type) for at in range(dtype.num_fields))
    return is_time(dtype)


def _masked(values: list[Any], array: pa.Array) -> list[Any]:
    if (nulls := null_mask(array)) is not None:
        for at in np.flatnonzero(nulls).tolist():
            values[at] = None
    return values
