"""Arrow arrays: finding their shape, and giving them another type without loss."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.columns.errors import ConversionError, brief
from shardstream.columns.schema import Column, dtype_text, is_list, plain_type

MAX_ITEMS = 2**31 - 1  # Arrow counts the items and bytes of one column of one batch in 32 bits
EXACT_IN_FLOAT = 2**53

types = pa.types


def is_number(dtype: pa.DataType) -> bool:
    return bool(types.is_integer(dtype) or types.is_floating(dtype))


def make_lists(lengths: np.ndarray | list[int], items: pa.Array, nulls: pa.Array | None = None) -> pa.Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    if offsets[-1] > MAX_ITEMS:
        raise ConversionError(f"holds more than {MAX_ITEMS} items at once, which is the limit. Split the record.")
    return pa.ListArray.from_arrays(pa.array(offsets.astype(np.int32)), items, mask=nulls)


def make_maps(entries: pa.Array) -> pa.Array:
    """Maps from lists of (key, value) structs, as `make_lists` gives them."""
    keys, items = entries.values.flatten()
    return pa.MapArray.from_arrays(entries.offsets, keys, items, mask=_nulls(entries))


def _nulls(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


def _lengths(lists: pa.Array) -> np.ndarray:
    """The length of each list, and 0 for a null."""
    lengths = pc.list_value_length(lists)
    return np.asarray(lengths.fill_null(0) if lengths.null_count else lengths)


def _entries(maps: pa.Array) -> pa.Array:
    entry = pa.struct([maps.type.key_field, maps.type.item_field])
    return maps.view(pa.list_(pa.field("entries", entry, nullable=False)))


def plain(array: pa.Array) -> pa.Array:
    """The same values in the layout that writers take. An array that has it already is returned as it is."""
    dtype = array.type
    if isinstance(dtype, pa.FixedShapeTensorType):
        if dtype.permutation and dtype.permutation != sorted(dtype.permutation):
            raise ConversionError("is a tensor with permuted axes. Make it C-contiguous in a batch transform.")
        items = plain(array.storage.flatten())
        for depth in range(len(dtype.shape) - 1, 0, -1):
            count = (len(array) - array.null_count) * int(np.prod(dtype.shape[:depth]))
            items = make_lists(np.full(count, dtype.shape[depth]), items)
        return make_lists(np.where(np.asarray(array.is_null()), 0, dtype.shape[0]), items, _nulls(array))
    target = plain_type(dtype)
    _check_storable(target)
    return cast(array, target)


def _check_storable(dtype: pa.DataType) -> None:
    if types.is_union(dtype) or types.is_interval(dtype):
        raise ConversionError(f"has the Arrow type {dtype}, which neither format stores. Cast it in a batch transform.")
    if types.is_struct(dtype) and len({field.name for field in dtype}) < dtype.num_fields:
        raise ConversionError("is a struct with two fields of one name. Rename one in a batch transform.")
    for number in range(dtype.num_fields):
        _check_storable(dtype.field(number).type)


def measure(name: str, array: pa.Array) -> Column:
    """The narrowest column that holds a plain array. A dimension that no record reaches has size 0."""
    nullable = array.null_count > 0
    nested = Column(name, array.type, (), nullable)
    items = array.drop_null() if nullable and is_list(array.type) else array
    shape: list[int | None] = []
    per_record = np.ones(len(items) if is_list(items.type) else 0, np.int64)
    while is_list(items.type):
        lengths = _lengths(items)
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


def integer_leaves(array: pa.Array, path: str = "") -> Iterator[tuple[str, pa.Array]]:
    """The integers inside a plain array, each with the path of struct fields that leads to it."""
    if types.is_integer(array.type):
        yield path, array
    elif types.is_map(array.type):
        yield from integer_leaves(_entries(array), path)
    elif is_list(array.type):
        yield from integer_leaves(array.flatten(), path)
    elif types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from integer_leaves(child, f"{path}.{field.name}")


def bounds(integers: pa.Array) -> tuple[int, int]:
    if integers.null_count or not len(integers):
        found = pc.min_max(integers)
        return found["min"].as_py() or 0, found["max"].as_py() or 0
    values = integers.to_numpy()
    return int(values.min()), int(values.max())


def cast(array: pa.Array, target: pa.DataType) -> pa.Array:
    """Raises Misfit where a value would change, except that numbers round to a narrower float."""
    dtype = array.type
    if dtype == target:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), target)
    if isinstance(dtype, pa.BaseExtensionType):
        return cast(array.storage, target)
    if types.is_dictionary(dtype):
        return cast(array.dictionary, plain_type(dtype)).take(array.indices).cast(target)
    if types.is_run_end_encoded(dtype):
        return cast(pc.run_end_decode(array), target)
    if types.is_map(dtype) and types.is_map(target):
        entry = pa.struct([("key", target.key_type), ("value", target.item_type)])
        entries = _entries(array)
        pairs = pa.StructArray.from_arrays(entries.flatten().flatten(), ["key", "value"])
        return make_maps(make_lists(_lengths(entries), cast(pairs, entry), _nulls(array)))
    if is_list(dtype) and is_list(target):
        return make_lists(_lengths(array), cast(array.flatten(), target.value_type), _nulls(array))
    if types.is_struct(dtype) and types.is_struct(target):
        return _cast_struct(array, target)
    if is_number(dtype) and is_number(target):
        return _cast_numbers(array, target)
    return _cast_other(array, target)


def _cast_struct(array: pa.Array, target: pa.DataType) -> pa.Array:
    children = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
    fitted = [cast(children.pop(field.name, pa.nulls(len(array))), field.type) for field in target]
    if children:
        raise ConversionError(f"has the key {next(iter(children))!r}")
    return pa.StructArray.from_arrays(fitted, fields=list(target), mask=_nulls(array))


def _cast_numbers(array: pa.Array, target: pa.DataType) -> pa.Array:
    nulls = np.asarray(array.is_null()) if array.null_count else None
    values = array.to_numpy(zero_copy_only=False) if nulls is None else _filled(array, nulls)
    wanted = np.dtype(dtype_text(target))
    with np.errstate(all="ignore"):
        result = values.astype(wanted)
        if wanted.kind == "f":
            wrong = np.isinf(result) & ~np.isinf(values)
            if values.dtype.kind != "f" and values.itemsize == 8:
                rounded = values.astype(np.float64)
                wrong |= (rounded.astype(values.dtype) != values) | (rounded >= float(np.iinfo(values.dtype).max))
        elif values.dtype.kind == "f":
            wide, limits = values.astype(np.float64), np.iinfo(wanted)
            wrong = ~((wide == np.trunc(wide)) & (wide >= limits.min) & (wide < float(limits.max + 1)))
        else:
            wrong = (result.astype(values.dtype) != values) | ((result < 0) != (values < 0))
    if wrong.any():
        raise ConversionError(f"holds {values[wrong.argmax()]}")
    return pa.array(result, mask=nulls)


def _filled(numbers: pa.Array, nulls: np.ndarray) -> np.ndarray:
    values = np.zeros(len(numbers), dtype_text(numbers.type))
    values[~nulls] = numbers.drop_null().to_numpy()
    return values


def _cast_other(array: pa.Array, target: pa.DataType) -> pa.Array:
    dtype = plain_type(array.type)
    kinds = (types.is_date, types.is_time, types.is_duration, types.is_decimal)
    if types.is_timestamp(dtype) and types.is_timestamp(target):
        allowed = (dtype.tz is None) == (target.tz is None)
    else:
        allowed = (
            dtype == target
            or any(kind(dtype) and kind(target) for kind in kinds)
            or (types.is_integer(dtype) and types.is_decimal(target))
            or (types.is_date(dtype) and types.is_timestamp(target) and target.tz is None)
            or (types.is_string(dtype) and (types.is_date(target) or types.is_timestamp(target)))
        )
    if types.is_decimal(dtype) and types.is_floating(target):
        return cast(array.cast(pa.string()).cast(pa.float64()), target)
    if allowed:
        try:
            return (array.cast(pa.decimal128(20, 0)) if types.is_integer(dtype) else array).cast(target)
        except pa.ArrowException:
            pass
    # The batch is cut after the first bad record before this message is shown, so the last value is to blame.
    last = array.drop_null()[-1]
    shown = str(last.value) if types.is_temporal(dtype) else brief(last.as_py())
    raise ConversionError(f"holds {shown} ({dtype_text(dtype)})")
