"""The one cast from an Arrow type to another, and the one check that it keeps every number."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from shardstream.columns.arrays import (
    list_lengths,
    make_arrays,
    make_lists,
    make_maps,
    make_structs,
    map_entries,
    null_mask,
    struct_fields,
)
from shardstream.columns.errors import ConversionError, brief
from shardstream.columns.schema import dtype_text, is_list, list_items, numpy_type, plain_type

types = pa.types


def cast(array: pa.Array, target: pa.DataType, *, declared: bool = False) -> pa.Array:
    """`array` as `target`. Raises ConversionError where a value would change.

    The fields of structs go by name, and those that `array` lacks are null. Readers have settled beforehand which
    types may meet here. With `declared`, a user has stated `target` for values that are being written and may be
    anything: then only related types convert, a struct may have no other field, and numbers may round to a float.
    """
    dtype = array.type
    if dtype == target:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), target)

    def inner(child: pa.Array, wanted: pa.DataType) -> pa.Array:
        return cast(child, wanted, declared=declared)

    if isinstance(dtype, pa.FixedShapeTensorType) and len(list_items(target)[1]) > 1:  # it is stored flat
        shapes = np.tile(dtype.shape, (len(array) - array.null_count, 1))
        return inner(make_arrays(array.storage.flatten(), shapes, null_mask(array)), target)
    if isinstance(dtype, pa.BaseExtensionType):
        return inner(array.storage, target)
    if types.is_dictionary(dtype):
        return inner(cast(array.dictionary, plain_type(dtype)).take(array.indices), target)
    if types.is_run_end_encoded(dtype):
        import pyarrow.compute as pc  # slow to import, and reading seldom needs it

        return inner(pc.run_end_decode(array), target)
    if types.is_map(dtype) and types.is_map(target):
        keys, items = (entries := map_entries(array)).flatten().flatten()
        halves = inner(keys, target.key_type), inner(items, target.item_type)
        return make_maps(list_lengths(entries), *halves, null_mask(array))
    if is_list(dtype) and is_list(target):
        items = inner(array.flatten(), target.value_type)
        return make_lists(list_lengths(array), items, null_mask(array), large=types.is_large_list(target))
    if types.is_struct(dtype) and types.is_struct(target):
        found = struct_fields(array)
        fields = {field.name: inner(found.pop(field.name, pa.nulls(len(array))), field.type) for field in target}
        if found and declared:
            raise ConversionError(f"has the key {next(iter(found))!r}")
        return make_structs(fields, array)
    return _cast_leaf(array, target, declared)


def _cast_leaf(array: pa.Array, target: pa.DataType, declared: bool) -> pa.Array:
    dtype, wanted = plain_type(array.type), numpy_type(target)
    if not declared or _may_declare(dtype, target):
        if numpy_type(dtype) is not None and wanted is not None:
            nulls = null_mask(array)
            numbers = (array if nulls is None else array.drop_null()).to_numpy(zero_copy_only=False)
            numbers = cast_numbers(numbers, wanted, rounding=declared)
            if nulls is None:
                return pa.array(numbers)
            spread = np.zeros(len(array), wanted)
            spread[~nulls] = numbers
            return pa.array(spread, mask=nulls)
        try:
            if types.is_decimal(dtype) and types.is_floating(target):  # through text, which rounds correctly
                return cast(array.cast(pa.string()).cast(pa.float64()), target, declared=declared)
            return (array.cast(pa.decimal128(20, 0)) if types.is_integer(dtype) else array).cast(target)
        except pa.ArrowException as error:
            if not declared:
                raise ConversionError(f"holds a value that does not fit ({error})") from error
    # A batch is cut after its first bad record before this message is shown, so the last value is to blame.
    last = array.drop_null()[-1]
    shown = str(last.value) if types.is_temporal(dtype) else brief(last.as_py())
    raise ConversionError(f"holds {shown} ({dtype_text(dtype)})")


def _may_declare(dtype: pa.DataType, target: pa.DataType) -> bool:
    if types.is_timestamp(dtype) and types.is_timestamp(target):
        return (dtype.tz is None) == (target.tz is None)
    kinds = (_is_number, types.is_date, types.is_time, types.is_duration, types.is_decimal)
    return (
        dtype == target
        or any(kind(dtype) and kind(target) for kind in kinds)
        or (types.is_integer(dtype) and types.is_decimal(target))
        or (types.is_decimal(dtype) and types.is_floating(target))
        or (types.is_date(dtype) and types.is_timestamp(target) and target.tz is None)
        or (types.is_string(dtype) and (types.is_date(target) or types.is_timestamp(target)))
    )


def _is_number(dtype: pa.DataType) -> bool:
    return types.is_integer(dtype) or types.is_floating(dtype)


def cast_numbers(numbers: np.ndarray, wanted: np.dtype, *, rounding: bool = False) -> np.ndarray:
    """`numbers` as `wanted`. Raises ConversionError if one would wrap, overflow or round.

    With `rounding`, a number that float64 holds exactly may round to a narrower float.
    """
    if rounding and wanted.kind == "f" and numbers.dtype.kind in "iu":
        cast_numbers(numbers, np.dtype(np.float64))
    result, wrong = try_cast(numbers, wanted, rounding=rounding)
    if wrong is not None:
        raise ConversionError(f"holds {numbers[wrong][0]}, which that type cannot hold exactly")
    return result


def try_cast(numbers: np.ndarray, wanted: np.dtype, *, rounding: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """`numbers` as `wanted`, and which of them have changed; None if none has. `rounding` allows that for floats."""
    if wanted == numbers.dtype:
        return numbers, None
    if np.can_cast(numbers.dtype, wanted) and (numbers.dtype.kind == "f") == (wanted.kind == "f"):
        return numbers.astype(wanted), None
    with np.errstate(all="ignore"):
        result = numbers.astype(wanted)
        if rounding and wanted.kind == "f":
            same = np.isinf(result) == np.isinf(numbers)
        else:
            same = (result.astype(numbers.dtype) == numbers) & ((result < 0) == (numbers < 0))
            for floats, integers in ((result, numbers), (numbers, result)):  # a cast may saturate, and come back equal
                if floats.dtype.kind == "f" and integers.dtype.kind in "iu":
                    same &= np.isfinite(floats) & (floats < np.float64(np.iinfo(integers.dtype).max + 1))
            same |= np.isnan(result) & np.isnan(numbers)
    return result, None if same.all() else ~same
