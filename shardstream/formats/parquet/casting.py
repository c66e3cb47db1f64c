"""Bring a column from the type that one file stores to the type that the dataset delivers, exactly or not at all."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardstream.columns.schema import Column, dtype_text, is_list, plain_type
from shardstream.columns.values import exact_numbers, measure, shapes_from_counts, to_arrays
from shardstream.errors import SchemaError

_JULIAN_EPOCH_DAYS = 2_440_588
_DAY_SECONDS = 86_400


def conform(array: pa.Array, column: Column) -> pa.Array:
    """`array` as `column.arrow`. Raw bytes are left for `to_values`, which also checks shapes."""
    if array.null_count and not column.nullable:
        raise SchemaError(f"column {column.name!r} is {column.type_text}, but it holds a null")
    if array.type == column.arrow:
        return array
    if column.numpy is not None and column.shape and (pa.types.is_struct(array.type) or _is_bytes(array.type)):
        return _raw_in_shape(array, column)
    try:
        return cast_exactly(array if column.numpy is None else _numbers_in_shape(array, column), column.arrow)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise SchemaError(
            f"column {column.name!r} is stored as {dtype_text(array.type)}, and cannot be read as {column.type_text} "
            f"without loss ({error})"
        ) from error


def _raw_in_shape(array: pa.Array, column: Column) -> pa.Array:
    """A stored shape with another number of dimensions than the column has is dropped, which leaves the bytes."""
    if not pa.types.is_struct(array.type) or array.type.names != ["data", "shape"]:
        return array
    data, shapes = array.flatten()
    stated = shapes.drop_null()
    return data if len(stated) and len(stated[0]) != len(column.shape) else array


def _numbers_in_shape(array: pa.Array, column: Column) -> pa.Array:
    """Do what Arrow's cast cannot: change the number of dimensions, and notice each number that would be rounded."""
    if tensor_shape(array.type):
        array = _storage(array)
    item, rank = plain_type(array.type), 0
    while is_list(item):
        item, rank = item.value_type, rank + 1
    stored = Column(column.name, item, (None,) * rank)
    if stored.numpy is None or (rank == len(column.shape) and _arrow_checks(item, column.dtype)):
        return array
    array = cast_exactly(array, stored.arrow)
    items, shapes = measure(array.drop_null(), replace(column, shape=stored.shape))
    if items.null_count:
        raise SchemaError(f"column {column.name!r} is {column.type_text}, but it holds a null")
    if rank != len(column.shape):
        counts = shapes.prod(axis=1)
        shapes = shapes_from_counts(counts, column.shape)
        if (wrong := shapes.prod(axis=1) != counts).any():
            raise SchemaError(f"column {column.name!r} is {column.type_text}, but it holds {counts[wrong][0]} values")
    numbers = pa.array(exact_numbers(items.to_numpy(zero_copy_only=False), column))
    return to_arrays(numbers, shapes, array.is_null().to_numpy(zero_copy_only=False))


def _arrow_checks(stored: pa.DataType, wanted: pa.DataType) -> bool:
    if pa.types.is_floating(stored) and pa.types.is_floating(wanted):
        return stored.bit_width <= wanted.bit_width
    return stored == wanted or (pa.types.is_integer(stored) and pa.types.is_integer(wanted))


def _is_bytes(dtype: pa.DataType) -> bool:
    return plain_type(dtype) == pa.binary()


def cast_exactly(array: pa.Array, dtype: pa.DataType) -> pa.Array:
    """Like Arrow's checked cast, but the fields of structs go by name, and those that `array` lacks are null."""
    if array.type == dtype:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), dtype)
    if isinstance(array, pa.ExtensionArray):
        return cast_exactly(_storage(array), dtype)
    if isinstance(array, pa.DictionaryArray):
        return cast_exactly(array.dictionary_decode(), dtype)
    if pa.types.is_struct(dtype) and pa.types.is_struct(array.type):
        if not dtype.num_fields:
            return pa.Array.from_buffers(dtype, len(array), [array.is_valid().buffers()[1]], children=[])
        stored = dict(zip([field.name for field in array.type], array.flatten(), strict=True))
        fields = [cast_exactly(stored.get(field.name, pa.nulls(len(array))), field.type) for field in dtype]
        return pa.StructArray.from_arrays(fields, fields=list(dtype), mask=_mask(array))
    if pa.types.is_map(dtype) and pa.types.is_map(array.type):
        offsets, entries = _unpacked(array)
        keys, items = entries.flatten()
        keys, items = cast_exactly(keys, dtype.key_type), cast_exactly(items, dtype.item_type)
        return pa.MapArray.from_arrays(offsets, keys, items, mask=_mask(array))
    if is_list(dtype) and is_list(array.type):
        offsets, items = _unpacked(array)
        return pa.ListArray.from_arrays(offsets, cast_exactly(items, dtype.value_type), mask=_mask(array))
    return array.cast(dtype)


def _storage(array: pa.ExtensionArray) -> pa.Array:
    """A tensor is stored flat, and gets a list for each of its dimensions."""
    shape, storage = tensor_shape(array.type), array.storage
    if not shape or len(shape) == 1:
        return storage
    items = storage.values.slice(storage.offset * storage.type.list_size, len(storage) * storage.type.list_size)
    for size in reversed(shape[1:]):
        items = pa.FixedSizeListArray.from_arrays(items, size)
    return pa.FixedSizeListArray.from_arrays(items, shape[0], mask=_mask(storage))


def tensor_shape(dtype: pa.DataType) -> tuple[int, ...]:
    """The shape of Arrow's fixed-shape tensor type, in the order that its items are stored; () for any other type."""
    return tuple(dtype.shape) if isinstance(dtype, pa.FixedShapeTensorType) and all(dtype.shape) else ()


def _unpacked(array: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Offsets that start at 0, and the items that they count."""
    if isinstance(array.type, (pa.ListType, pa.LargeListType, pa.MapType)):
        offsets = array.offsets.to_numpy()
        return pa.array(offsets - offsets[0], pa.int32()), array.values[int(offsets[0]) : int(offsets[-1])]
    lengths = array.value_lengths().fill_null(0).to_numpy()
    return pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32()), array.flatten()


def _mask(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


def exact_times(seconds: pa.Array, nanoseconds: pa.Array, column: Column) -> pa.Array:
    """Join two readings of a column that holds INT96 times, which no 64-bit unit can hold in full.

    In seconds they lose their fraction, and in nanoseconds they wrap around outside 1677 to 2262. The result is in
    nanoseconds if the column asks for that, and otherwise in microseconds.
    """
    return _zip_times(seconds, nanoseconds, lambda whole, fine: _join_times(whole, fine, column))


def _zip_times(first: pa.Array, second: pa.Array, join: Callable[[pa.Array, pa.Array], pa.Array]) -> pa.Array:
    if first.type == second.type or not len(first):
        return first
    if pa.types.is_timestamp(first.type):
        return join(first, second)
    if pa.types.is_struct(first.type):
        fields = [_zip_times(a, b, join) for a, b in zip(first.flatten(), second.flatten(), strict=True)]
        return pa.StructArray.from_arrays(fields, [field.name for field in first.type], mask=_mask(first))
    offsets, items = _unpacked(first)
    items = _zip_times(items, _unpacked(second)[1], join)
    if pa.types.is_map(first.type):
        return pa.MapArray.from_arrays(offsets, *items.flatten(), mask=_mask(first))
    return pa.ListArray.from_arrays(offsets, items, mask=_mask(first))


def _join_times(seconds: pa.Array, nanoseconds: pa.Array, column: Column) -> pa.Array:
    whole, wrapped = (array.view(pa.int64()).fill_null(0).to_numpy() for array in (seconds, nanoseconds))
    fraction = wrapped - whole * 10**9  # both wrap alike, so this is exact
    # Spark overflows near the ends of its range, and stores a negative day and time. pyarrow takes them as unsigned.
    negative = whole >= (2**31 - _JULIAN_EPOCH_DAYS) * _DAY_SECONDS
    borrowed = negative & (fraction % 1000 == 2**64 % 1000)
    if pa.types.is_timestamp(column.dtype) and column.dtype.unit == "ns":
        if (wrapped // 10**9 != whole).any():
            raise SchemaError(f"column {column.name!r} holds a time outside 1677 to 2262, the range of timestamp[ns]")
        return nanoseconds
    if (fraction[~borrowed] % 1000).any() or (whole[~negative] >= 2**63 // 10**6).any():
        raise SchemaError(
            f"column {column.name!r} holds an INT96 time that microseconds cannot express "
            f'(for nanoseconds, use columns={{{column.name!r}: "timestamp[ns]", ...}})'
        )
    micros = (whole - negative * 2**32 * _DAY_SECONDS) * 10**6 + fraction // 1000 - borrowed * (2**64 // 1000)
    mask = seconds.is_null().to_numpy(zero_copy_only=False)
    return pa.array(micros, mask=mask).view(pa.timestamp("us", seconds.type.tz))
