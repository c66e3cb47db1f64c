"""Taking Arrow lists and byte strings apart into NumPy buffers, and putting them together again."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.columns.errors import ConversionError, mismatch
from shardstream.columns.schema import Column, dtype_text, is_list, numpy_type

MAX_ITEMS = 2**31 - 1  # Arrow counts the items and bytes of a list or string array in 32 bits, unless it is "large"


def null_mask(array: pa.Array) -> np.ndarray | None:
    """True for each null; None if there is none."""
    return array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None


def number_slots(array: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """Single numbers as a view, in which a null's slot holds anything, and which are valid; None for all."""
    start, stop, (validity, data) = array.offset, array.offset + len(array), array.buffers()

    def bits(buffer: pa.Buffer) -> np.ndarray:
        packed = np.frombuffer(buffer, np.uint8)[start // 8 :]
        return np.unpackbits(packed, count=start % 8 + stop - start, bitorder="little")[start % 8 :].view(bool)

    dtype = numpy_type(array.type)
    if not len(array):
        return np.empty(0, dtype), None
    slots = bits(data) if dtype == np.bool_ else np.frombuffer(data, dtype, stop)[start:]
    return slots, bits(validity) if array.null_count else None


def make_numbers(slots: np.ndarray, valid: np.ndarray, dtype: pa.DataType) -> pa.Array:
    """The inverse of `number_slots`. `slots` is not copied."""
    data = np.packbits(slots, bitorder="little") if slots.dtype == np.bool_ else slots
    buffers = [pa.py_buffer(np.packbits(valid, bitorder="little")), pa.py_buffer(data)]
    return pa.Array.from_buffers(dtype, len(slots), buffers)


def without_nulls(array: pa.Array) -> pa.Array:
    return array.drop_null() if array.null_count else array


def with_nulls(present: pa.Array, nulls: np.ndarray | None) -> pa.Array:
    """The inverse of `without_nulls`."""
    return present if nulls is None or not nulls.any() else present.take(pa.array((~nulls).cumsum() - 1, mask=nulls))


def list_lengths(lists: pa.Array) -> np.ndarray:
    """The length of each list, and 0 for a null."""
    if len(lists) and not lists.null_count:
        if isinstance(lists.type, pa.FixedSizeListType):
            return np.full(len(lists), lists.type.list_size, np.int64)
        if isinstance(lists.type, (pa.ListType, pa.LargeListType)):
            return np.diff(lists.offsets.to_numpy())
    return lists.value_lengths().fill_null(0).to_numpy()


def make_lists(lengths: Any, items: pa.Array, nulls: np.ndarray | None = None, *, large: bool = False) -> pa.Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    mask = pa.array(nulls) if nulls is not None and nulls.any() else None
    if large:
        return pa.LargeListArray.from_arrays(offsets, items, mask=mask)
    if offsets[-1] > MAX_ITEMS:
        raise ConversionError(f"holds more than {MAX_ITEMS} items at once, which is the limit. Split the record.")
    return pa.ListArray.from_arrays(offsets.astype(np.int32), items, mask=mask)


def make_structs(fields: dict[str, pa.Array], like: pa.Array) -> pa.Array:
    """Structs of these fields, with the length and the nulls of `like`."""
    if not fields:
        return pa.Array.from_buffers(pa.struct([]), len(like), [like.is_valid().buffers()[1]], children=[])
    return pa.StructArray.from_arrays([*fields.values()], [*fields], mask=like.is_null() if like.null_count else None)


def struct_fields(structs: pa.Array) -> dict[str, pa.Array]:
    return dict(zip([field.name for field in structs.type], structs.flatten(), strict=True))


def map_entries(maps: pa.Array) -> pa.Array:
    """Maps as lists of (key, value) structs. `view` would give children of the null type the wrong length."""
    lists = pa.list_(maps.type.field(0))
    return pa.Array.from_buffers(lists, len(maps), maps.buffers()[:2], offset=maps.offset, children=[maps.values])


def leaves(array: pa.Array, path: str = "") -> Iterator[tuple[str, pa.Array]]:
    """The values inside any lists, maps and structs, each with the path of struct fields that leads to it."""
    if pa.types.is_struct(array.type):
        for name, child in struct_fields(array).items():
            yield from leaves(child, f"{path}.{name}")
    elif is_list(array.type) or pa.types.is_map(array.type):
        yield from leaves((array if is_list(array.type) else map_entries(array)).flatten(), path)
    else:
        yield path, array


def make_maps(lengths: Any, keys: pa.Array, items: pa.Array, nulls: np.ndarray | None = None) -> pa.Array:
    mask = None if nulls is None else pa.array(nulls)
    return pa.MapArray.from_arrays(make_lists(lengths, keys).offsets, keys, items, mask=mask)


def make_bytes(data: np.ndarray, lengths: np.ndarray, nulls: np.ndarray | None = None) -> pa.Array:
    """Byte strings that lie end to end in `data`, which is not copied."""
    bits = pa.py_buffer(np.packbits(~nulls, bitorder="little")) if nulls is not None and nulls.any() else None
    offsets = np.append(0, lengths.cumsum(dtype=np.int64))
    return pa.Array.from_buffers(pa.large_binary(), len(lengths), [bits, pa.py_buffer(offsets), pa.py_buffer(data)])


def make_arrays(
    items: pa.Array, shapes: np.ndarray, nulls: np.ndarray | None = None, *, large: bool = True
) -> pa.Array:
    """The inverse of `measure`. `shapes` has no row for the records that are null."""
    for depth in reversed(range(shapes.shape[1])):
        items = make_lists(np.repeat(shapes[:, depth], shapes[:, :depth].prod(axis=1)), items, large=large)
    return with_nulls(items, nulls)


def flatten(array: pa.Array, column: Column) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of a column without nulls, end to end (perhaps as a read-only view), and each record's shape."""
    items, shapes = measure(array, column)
    check_shapes(shapes, column)
    return item_view(items, column), shapes


def item_view(items: pa.Array, column: Column) -> np.ndarray:
    """The numbers from inside a column's lists, perhaps as a read-only view."""
    _refuse_nulls(items, column)
    return items.to_numpy(zero_copy_only=False) if len(items) else np.empty(0, column.numpy)


def dense_view(array: pa.Array, column: Column) -> np.ndarray:
    """Numbers of a fixed shape as one array, which may be read-only and share memory with `array`."""
    if len(array) and not column.shape and not array.null_count:
        return array.to_numpy(zero_copy_only=False)
    return flatten(array, column)[0].reshape(len(array), *(size or 0 for size in column.shape))


def _refuse_nulls(array: pa.Array, column: Column) -> None:
    if array.null_count:
        raise mismatch(column, "a null")


def measure(array: pa.Array, column: Column) -> tuple[pa.Array, np.ndarray]:
    """The items of rectangular lists without nulls, and their shapes, which are not compared with the column's.

    Lists do not record the sizes inside an empty dimension. Those are the column's, or 0 where it has none.
    """
    shapes = np.zeros((len(array), len(column.shape)), np.int64)
    lists = np.ones(len(array), np.int64)  # how many lists each record has at this depth
    for depth, size in enumerate(column.shape):
        if not is_list(array.type):
            raise mismatch(column, f"a value of type {dtype_text(array.type)} where a list belongs")
        _refuse_nulls(array, column)
        lengths = list_lengths(array)
        if depth:
            filled = lists > 0
            shapes[:, depth] = size or 0
            shapes[filled, depth] = lengths[(np.cumsum(lists) - lists)[filled]]
            if not np.array_equal(np.repeat(shapes[:, depth], lists), lengths):
                raise mismatch(column, "lists of different lengths inside one record")
        else:
            shapes[:, 0] = lengths
        lists = lists * shapes[:, depth]
        array = unwrapped(array.flatten())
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


def shapes_from_counts(counts: np.ndarray, shape: tuple[int | None, ...]) -> np.ndarray:
    """A row for each count, with the first free size of `shape` worked out. The caller checks their products."""
    shapes = np.tile(np.array([size or 0 for size in shape], np.int64), (len(counts), 1))
    if None in shape:
        shapes[:, shape.index(None)] = counts // max(1, math.prod(size for size in shape if size is not None))
    return shapes


def check_shapes(shapes: np.ndarray, column: Column) -> None:
    for depth, size in enumerate(column.shape):
        if size is not None and (wrong := shapes[:, depth] != size).any():
            raise mismatch(column, f"an array of shape {shapes[wrong][0].tolist()}")


def unwrapped(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        return unwrapped(array.storage)
    return unwrapped(array.dictionary_decode()) if isinstance(array, pa.DictionaryArray) else array
