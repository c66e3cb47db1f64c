"""Bring values from the type that one shard stores to the type that the reader delivers, exactly or not at all.

The two differ when a shard is narrower than its dataset, when numbers are stored as bytes, and when `columns=` asks
for another type. Nothing is rounded, cut or filled in to make a value fit.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardstream.columns.arrays import (
    byte_spans,
    check_shapes,
    dense_view,
    flatten,
    leaves,
    make_arrays,
    make_bytes,
    measure,
    null_mask,
    shapes_from_counts,
    without_nulls,
)
from shardstream.columns.casting import cast
from shardstream.columns.errors import ConversionError, mismatch
from shardstream.columns.schema import Column, count_type, dtype_text, is_time, list_items, numpy_type, plain_type
from shardstream.errors import SchemaError


def convert(array: pa.Array, column: Column, *, large: bool = False) -> pa.Array:
    """`array` as `column.arrow`, or `column.large_arrow`. `check_values` then holds it to the column's shape.

    Numbers may come as little-endian bytes, or as a struct of those bytes (`data`) and their `shape`.
    """
    if array.null_count and not column.nullable:
        raise mismatch(column, "a null")
    target = column.large_arrow if large else column.arrow
    if array.type == target:
        return array
    try:
        as_it_is = array.null_count == len(array) or pa.types.is_nested(column.dtype)
        return cast(array if as_it_is else _rearranged(array, column), target)
    except ConversionError as error:
        raise SchemaError(
            f"column {column.name!r} is stored as {dtype_text(plain_type(array.type))}, and cannot be read as "
            f"{column.type_text} without loss: it {error}"
        ) from error


def check_values(array: pa.Array, column: Column) -> None:
    """Raise unless the converted `array` has the column's shape, no null inside an array of numbers, and valid text."""
    if column.numpy is not None:
        if column.shape:
            flatten(without_nulls(array), column)
        return
    if any(size is not None for size in column.shape):
        check_shapes(measure(without_nulls(array), column)[1], column)
    try:
        for _, values in leaves(array):
            values.validate(full=values.type in (pa.string(), pa.large_string()))
    except pa.ArrowInvalid as error:
        raise SchemaError(
            f"column {column.name!r} holds text that is not UTF-8, and can only be read as bytes"
        ) from error


def _rearranged(array: pa.Array, column: Column) -> pa.Array:
    """Do what a cast does not: turn bytes into numbers and back, times into counts, and one shape into another."""
    item, lists = list_items(plain_type(array.type))
    if isinstance(array.type, pa.FixedShapeTensorType) and all(array.type.shape):
        lists = tuple(array.type.shape)
    packed = not lists and (item == pa.binary() or pa.types.is_struct(item))
    if packed and (column.numpy is not None or pa.types.is_struct(item)):
        return _from_bytes(array, column)
    # The meaning of bytes and of counts follows from the dataset's type, which may be wider than this shard's.
    stored = Column(column.name, item if column.stored_dtype is None else column.stored_dtype, (None,) * len(lists))
    if column.is_bytes and stored.numpy is not None and not packed:
        return to_bytes(cast(array, stored.large_arrow), stored)[0]
    if column.numpy is not None and is_time(item):
        counts = replace(stored, dtype=count_type(stored.dtype))
        array, item = cast(array, stored.large_arrow).view(counts.large_arrow), counts.dtype
    if len(lists) == len(column.shape) or (pa.types.is_null(item) and column.shape):
        return array
    stored = replace(column, shape=stored.shape)
    items, shapes = measure(without_nulls(cast(array, replace(stored, dtype=item).large_arrow)), stored)
    return make_arrays(items, reshape(shapes.prod(axis=1), column), null_mask(array))


def reshape(counts: np.ndarray, column: Column) -> np.ndarray:
    """The shape in `column` of records that hold so many values each."""
    shapes = shapes_from_counts(counts, column.shape)
    if (wrong := shapes.prod(axis=1) != counts).any():
        raise mismatch(column, f"a list of {counts[wrong][0]} values")
    return shapes


def to_bytes(array: pa.Array, column: Column) -> tuple[pa.Array, np.ndarray]:
    """Each record's numbers as little-endian bytes, and its shape, which is zeros for a null."""
    nulls, shapes = null_mask(array), np.zeros((len(array), len(column.shape)), np.int64)
    flat, shapes[slice(None) if nulls is None else ~nulls] = flatten(without_nulls(array), column)
    lengths = shapes.prod(axis=1) * flat.itemsize * (1 if nulls is None else ~nulls)
    return make_bytes(np.ascontiguousarray(flat, flat.dtype.newbyteorder("<")).view(np.uint8), lengths, nulls), shapes


def _from_bytes(array: pa.Array, column: Column) -> pa.Array:
    stated = None
    if pa.types.is_struct(array.type):
        if [field.name for field in array.type] != ["data", "shape"]:
            raise mismatch(column, f"a value of type {dtype_text(array.type)}")
        structs, (array, stated) = array, array.flatten()
        if array.null_count > structs.null_count:
            raise mismatch(column, "a null")
        if column.is_bytes:
            return array
        stated = without_nulls(stated)
    held = None if column.stored_dtype is None else numpy_type(column.stored_dtype)
    dtype = np.dtype(column.numpy if held is None else held).newbyteorder("<")
    data, offsets = byte_spans(without_nulls(array))
    lengths, rank = np.diff(offsets), len(column.shape)
    if stated is not None and len(stated) == len(lengths) and len(stated[0]) == rank:
        shapes = dense_view(stated, Column(column.name, pa.int32(), (rank,))).astype(np.int64)
    elif column.shape.count(None) > 1:
        raise mismatch(column, "plain bytes, which tell the size of one dimension at most")
    else:
        shapes = shapes_from_counts(lengths // dtype.itemsize, column.shape)
    if (wrong := (shapes.prod(axis=1, dtype=float) * dtype.itemsize != lengths) | (shapes < 0).any(axis=1)).any():
        raise mismatch(column, f"a value of {lengths[wrong][0]} bytes")
    return make_arrays(pa.array(data != 0 if dtype.kind == "b" else data.view(dtype)), shapes, null_mask(array))
