"""The one conversion from Arrow arrays to the values that records and batches hold (see `Columns`).

It is lossless, and the result shares no memory with its input. A value that does not fit its column raises
SchemaError; nothing is reshaped, rounded or filled in to make it fit.
"""

from __future__ import annotations

import math
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.columns.schema import Column, dtype_text, is_list, plain_type
from shardstream.errors import SchemaError


def to_values(array: pa.Array | pa.ChunkedArray, column: Column) -> Any:
    """An array of shape (records, *column.shape) for a dense column, and otherwise a list with an item a record.

    A raw column may come as lists, as little-endian bytes, or as a struct of those bytes (`data`) and their `shape`.
    The encoding "raw:uint16" says that the bytes hold that type rather than the column's.
    """
    if isinstance(array, pa.ChunkedArray):
        parts = [to_values(chunk, column) for chunk in array.chunks or [pa.nulls(0, array.type)]]
        if len(parts) == 1:
            return parts[0]
        return np.concatenate(parts) if column.dense else list(chain.from_iterable(parts))
    if column.dense:
        return np.array(dense_view(array, column), order="C")
    array = _unwrapped(array)
    if array.null_count == len(array):
        return [None] * len(array)
    if column.numpy is None:
        return _python(array, column)
    present = array.drop_null() if array.null_count else array
    if None not in column.shape:
        return _with_nulls(list(np.array(dense_view(present, column))), array)
    flat, shapes = flatten(present, column)
    flat = flat.copy()
    bounds = pairwise([0, *np.cumsum(shapes.prod(axis=1)).tolist()])
    rows = [flat[start:stop] for start, stop in bounds]
    if len(column.shape) > 1:
        rows = list(map(np.ndarray.reshape, rows, shapes.tolist()))
    return _with_nulls(rows, array)


def dense_view(array: pa.Array, column: Column) -> np.ndarray:
    """Numbers of a fixed shape as one array, which may be read-only and share memory with `array`."""
    shape = [size or 0 for size in column.shape]
    if not len(array):
        return np.empty((0, *shape), column.numpy)
    if not shape:
        return _numbers(_unwrapped(array), column)
    return flatten(array, column)[0].reshape(len(array), *shape)


def flatten(array: pa.Array, column: Column) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of arrays laid end to end (perhaps a read-only view), and a row with each record's shape."""
    array = _unwrapped(array)
    _refuse_nulls(array, column)
    if not len(array):
        return np.empty(0, column.numpy), np.empty((0, len(column.shape)), np.int64)
    if not is_list(array.type):
        return _flatten_raw(array, column)
    items, shapes = measure(array, column)
    check_shapes(shapes, column)
    return _numbers(items, column), shapes


def measure(array: pa.Array, column: Column) -> tuple[pa.Array, np.ndarray]:
    """The items of rectangular lists without nulls, and their shapes, which are not compared with the column's.

    Lists do not record the sizes inside an empty dimension. Those are the column's, or 0 where it has none.
    """
    shapes = np.zeros((len(array), len(column.shape)), np.int64)
    lists = np.ones(len(array), np.int64)  # how many lists each record has at this depth
    for depth, size in enumerate(column.shape):
        if not is_list(array.type):
            raise _mismatch(column, f"a value of type {dtype_text(array.type)} where a list belongs")
        _refuse_nulls(array, column)
        lengths = _lengths(array)
        if depth:
            filled = lists > 0
            shapes[:, depth] = size or 0
            shapes[filled, depth] = lengths[(np.cumsum(lists) - lists)[filled]]
            if not np.array_equal(np.repeat(shapes[:, depth], lists), lengths):
                raise _mismatch(column, "lists of different lengths inside one record")
        else:
            shapes[:, 0] = lengths
        lists = lists * shapes[:, depth]
        array = _unwrapped(array.flatten())
    return array, shapes


def byte_spans(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of a binary or text array as a view, and the offsets of its values in them."""
    if array.type not in (pa.binary(), pa.string(), pa.large_binary(), pa.large_string()):
        array = array.cast(pa.large_binary())
    _, offsets, data = array.buffers()
    if not len(array):
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    width = np.dtype(np.int32 if array.type in (pa.binary(), pa.string()) else np.int64)
    bounds = np.frombuffer(offsets, width, len(array) + 1, array.offset * width.itemsize).astype(np.int64)
    return np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0]


def _lengths(array: pa.Array) -> np.ndarray:
    if isinstance(array.type, pa.FixedSizeListType):
        return np.full(len(array), array.type.list_size, np.int64)
    if isinstance(array.type, (pa.ListType, pa.LargeListType)) and len(array):
        return np.diff(array.offsets.to_numpy())
    return array.value_lengths().to_numpy()


def _flatten_raw(array: pa.Array, column: Column) -> tuple[np.ndarray, np.ndarray]:
    stated = None
    if pa.types.is_struct(array.type) and [field.name for field in array.type] == ["data", "shape"]:
        array, sizes = array.flatten()
        stated = dense_view(sizes, Column(column.name, pa.int64(), (len(column.shape),)))
        _refuse_nulls(array, column)
    if plain_type(array.type) != pa.binary():
        raise _mismatch(column, f"a value of type {dtype_text(array.type)}")
    dtype = np.dtype(column.encoding.partition("raw:")[2] or column.numpy).newbyteorder("<")
    data, offsets = byte_spans(array)
    lengths = np.diff(offsets)
    if stated is None and column.shape.count(None) > 1:
        raise _mismatch(column, "plain bytes, which tell the size of one dimension at most")
    shapes = shapes_from_counts(lengths // dtype.itemsize, column.shape) if stated is None else stated.copy()
    wrong = (shapes.prod(axis=1, dtype=float) * dtype.itemsize != lengths) | (shapes < 0).any(axis=1)
    if wrong.any():
        raise _mismatch(column, f"a value of {lengths[wrong][0]} bytes")
    for depth, size in enumerate(column.shape):
        if depth and size:
            shapes[(shapes[:, :depth] == 0).any(axis=1), depth] = size
    check_shapes(shapes, column)
    items = data != 0 if dtype.kind == "b" else data.view(dtype)
    return exact_numbers(items, column), shapes


def shapes_from_counts(counts: np.ndarray, shape: tuple[int | None, ...]) -> np.ndarray:
    """A row for each count, with the first free size of `shape` worked out. The caller checks their products."""
    shapes = np.tile(np.array([size or 0 for size in shape], np.int64), (len(counts), 1))
    if None in shape:
        shapes[:, shape.index(None)] = counts // max(1, math.prod(size for size in shape if size is not None))
    return shapes


def to_lists(items: pa.Array, counts: np.ndarray) -> pa.Array:
    """Lists of the given lengths, and a null for each -1."""
    offsets = np.append(0, np.maximum(counts, 0).cumsum())
    return pa.LargeListArray.from_arrays(offsets, items, mask=pa.array(counts < 0) if (counts < 0).any() else None)


def to_arrays(items: pa.Array, shapes: np.ndarray, absent: np.ndarray) -> pa.Array:
    """The inverse of `measure`. `shapes` has no row for the records that are `absent`, which become nulls."""
    for depth in reversed(range(shapes.shape[1])):
        items = to_lists(items, np.repeat(shapes[:, depth], shapes[:, :depth].prod(axis=1)))
    return items.take(pa.array((~absent).cumsum() - 1, mask=absent)) if absent.any() else items


def exact_numbers(numbers: np.ndarray, column: Column) -> np.ndarray:
    """`numbers` in the column's type, if that neither rounds nor wraps any of them."""
    if column.numpy is None or column.numpy == numbers.dtype:
        return numbers
    if np.can_cast(numbers.dtype, column.numpy) and (numbers.dtype.kind == "f") == (column.numpy.kind == "f"):
        return numbers.astype(column.numpy)
    with np.errstate(all="ignore"):
        cast = numbers.astype(column.numpy)
        same = (cast.astype(numbers.dtype) == numbers) & ((cast < 0) == (numbers < 0))
        for floats, integers in ((cast, numbers), (numbers, cast)):  # a cast may saturate and so come back equal
            if floats.dtype.kind == "f" and integers.dtype.kind in "iu":
                same &= np.isfinite(floats) & (floats < np.float64(np.iinfo(integers.dtype).max + 1))
    if not (same := same | (np.isnan(cast) & np.isnan(numbers))).all():
        raise _mismatch(column, f"{numbers[~same][0]}, which that type cannot hold exactly")
    return cast


def check_shapes(shapes: np.ndarray, column: Column) -> None:
    for depth, size in enumerate(column.shape):
        if size is not None and (wrong := shapes[:, depth] != size).any():
            raise _mismatch(column, f"an array of shape {shapes[wrong][0].tolist()}")


def _numbers(array: pa.Array, column: Column) -> np.ndarray:
    _refuse_nulls(array, column)
    if not len(array):
        return np.empty(0, column.numpy)
    if array.type != column.dtype:
        if Column(column.name, array.type).numpy is None:
            raise _mismatch(column, f"a value of type {dtype_text(array.type)}")
        try:
            array = array.cast(column.dtype)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise _mismatch(column, f"a value that does not fit ({error})") from error
    return array.to_numpy(zero_copy_only=False)


def _python(array: pa.Array, column: Column) -> list[Any]:
    try:
        return _nested(array)
    except UnicodeDecodeError as error:
        raise not_utf8(column) from error


def not_utf8(column: Column) -> SchemaError:
    return SchemaError(f"column {column.name!r} holds text that is not UTF-8, and can only be read as bytes")


def _nested(array: pa.Array) -> list[Any]:
    """Like `to_pylist`, but with NumPy's times, which have nanoseconds and a wider range than Python's."""
    array = _unwrapped(array)
    dtype = array.type
    if not _holds_times(dtype):
        return array.to_pylist()
    if pa.types.is_struct(dtype):
        names = [field.name for field in dtype]
        rows = zip(*map(_nested, array.flatten()), strict=True)
        return _masked([dict(zip(names, row, strict=True)) for row in rows], array)
    if pa.types.is_map(dtype) or is_list(dtype):
        if not pa.types.is_map(dtype):
            array = array.cast(pa.large_list(dtype.value_field))
        offsets = array.offsets.to_numpy() if len(array) else np.zeros(1, np.int64)
        inside = array.values[int(offsets[0]) : int(offsets[-1])]
        items = list(zip(*map(_nested, inside.flatten()), strict=True)) if pa.types.is_map(dtype) else _nested(inside)
        return _masked([items[start:stop] for start, stop in pairwise((offsets - offsets[0]).tolist())], array)
    counts = array.view(pa.int32() if dtype.bit_width == 32 else pa.int64()).fill_null(0).to_numpy()
    unit = "D" if pa.types.is_date32(dtype) else "ms" if pa.types.is_date64(dtype) else dtype.unit
    kind = "datetime64" if pa.types.is_date(dtype) or pa.types.is_timestamp(dtype) else "timedelta64"
    return _masked(list(counts.astype(np.int64).view(f"{kind}[{unit}]")), array)


def _holds_times(dtype: pa.DataType) -> bool:
    if isinstance(dtype, pa.BaseExtensionType) or pa.types.is_dictionary(dtype):
        return _holds_times(plain_type(dtype))
    if dtype.num_fields:
        return any(_holds_times(dtype.field(at).type) for at in range(dtype.num_fields))
    return pa.types.is_temporal(dtype) and not pa.types.is_interval(dtype)


def _unwrapped(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        return _unwrapped(array.storage)
    return _unwrapped(array.dictionary_decode()) if isinstance(array, pa.DictionaryArray) else array


def _masked(values: list[Any], array: pa.Array) -> list[Any]:
    if array.null_count:
        for at in np.flatnonzero(array.is_null().to_numpy(zero_copy_only=False)).tolist():
            values[at] = None
    return values


def _with_nulls(present: list[Any], array: pa.Array) -> list[Any]:
    if not array.null_count:
        return present
    spread = np.full(len(array), None, object)
    spread[array.is_valid().to_numpy(zero_copy_only=False)] = np.fromiter(present, object, len(present))
    return spread.tolist()


def _refuse_nulls(array: pa.Array, column: Column) -> None:
    if array.null_count:
        raise _mismatch(column, "a null")


def _mismatch(column: Column, found: str) -> SchemaError:
    return SchemaError(f"column {column.name!r} is {column.type_text}, but it holds {found}")
