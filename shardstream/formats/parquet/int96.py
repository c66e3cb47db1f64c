"""Timestamps in Parquet's old INT96 form, which Spark and Hive write and pyarrow cannot read exactly in one pass."""

from __future__ import annotations

from collections.abc import Callable

import pyarrow as pa

from shardstream.columns.arrays import (
    list_lengths,
    make_lists,
    make_maps,
    make_structs,
    map_entries,
    null_mask,
    struct_fields,
)
from shardstream.columns.schema import Column
from shardstream.errors import SchemaError

_JULIAN_EPOCH_DAYS = 2_440_588
_DAY_SECONDS = 86_400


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
        theirs = struct_fields(second)
        return make_structs({n: _zip_times(a, theirs[n], join) for n, a in struct_fields(first).items()}, first)
    lists = [map_entries(array) if pa.types.is_map(array.type) else array for array in (first, second)]
    items = _zip_times(lists[0].flatten(), lists[1].flatten(), join)
    if pa.types.is_map(first.type):
        return make_maps(list_lengths(lists[0]), items.field(0), items.field(1), null_mask(first))
    return make_lists(list_lengths(first), items, null_mask(first))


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
