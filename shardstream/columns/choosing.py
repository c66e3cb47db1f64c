"""The `columns=` argument: which columns to read, and which types each can be read as, from any format.

The types are settled here, when a dataset is made. `converting` then checks each value as it is read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from shardstream.columns.schema import Column, Schema, is_string, is_time, list_items, numpy_type, parse_column
from shardstream.errors import UsageError

Selection = Sequence[str] | Mapping[str, str | None] | None  # names, or names with the type to read each as

types = pa.types


def pick(schema: Schema, names: Iterable[str]) -> Schema:
    """The columns `names`, in that order."""
    by_name = {column.name: column for column in schema}
    wanted = list(dict.fromkeys(names))
    if missing := [name for name in wanted if name not in by_name]:
        known = ", ".join(map(repr, list(by_name)[:50])) + (", ..." if len(by_name) > 50 else "")
        raise UsageError(f"the dataset has no column {missing[0]!r}. Choose from: {known}.")
    return tuple(by_name[name] for name in wanted)


def retype(stored: Column, text: str) -> Column | None:
    """`stored` as the type `text`, or None if it cannot be read so.

    A type without a shape keeps the column's. One without `?` promises that there is no null.
    """
    item, lists = list_items(stored.dtype)
    shape, asked = stored.shape + lists, parse_column(stored.name, text)
    wanted = replace(stored, dtype=asked.dtype, shape=asked.shape, nullable=asked.nullable, stored_dtype=item)
    if text in ("byte", "int", "float"):  # the `tfrecord` package's words, which keep the width and the nulls
        if (dtype := _by_kind(text, item)) is None:
            return None
        wanted = replace(wanted, dtype=dtype, nullable=stored.nullable)
    if wanted.is_bytes and _has_bytes(stored):
        return wanted
    if stored.is_bytes and wanted.numpy is not None:
        return wanted if wanted.shape.count(None) <= 1 else None
    wanted = replace(wanted, shape=wanted.shape or shape)
    shaped = len(wanted.shape) == len(shape) or wanted.shape.count(None) <= 1
    return wanted if shaped and _convertible(item, wanted.dtype) else None


def choose(schema: Schema, columns: Selection, retype: Callable[[Column, str], Column | None] = retype) -> Schema:
    """The columns to read, with the types to deliver them as. A format passes `retype` for columns only it has."""
    if not isinstance(columns, Mapping):
        return schema if columns is None else pick(schema, columns)
    chosen = []
    for column in pick(schema, columns):
        text = columns[column.name]
        if (wanted := column if text is None or text == column.type_text else retype(column, text)) is None:
            raise UsageError(
                f"column {column.name!r} is {column.type_text}, and cannot be read as {text!r}. In shards, numbers and "
                "times can be read as other numbers, bytes as text or as little-endian numbers, and an array in any "
                "shape of the same size. For anything else, convert it in a transform."
            )
        chosen.append(wanted)
    return tuple(chosen)


def _by_kind(kind: str, item: pa.DataType) -> pa.DataType | None:
    if kind == "byte":
        return pa.binary()
    if types.is_integer(item) if kind == "int" else types.is_floating(item):
        return item
    if kind == "int":
        return pa.int64() if types.is_null(item) or types.is_boolean(item) or is_time(item) else None
    return pa.float32() if types.is_null(item) else None


def _has_bytes(column: Column) -> bool:
    """Whether these numbers can be read as one byte string. They are those that some format stores that way."""
    packed = bool(column.shape) and (column.dtype == pa.uint8() or column.encoding == "raw")
    return column.numpy is not None and (packed or column.dtype == pa.float64())


def _convertible(stored: pa.DataType, wanted: pa.DataType) -> bool:
    if numpy_type(wanted) is not None and (numpy_type(stored) is not None or is_time(stored)):
        return True
    kinds = (types.is_timestamp, types.is_duration, types.is_decimal, is_string)
    return stored == wanted or types.is_null(stored) or any(kind(stored) and kind(wanted) for kind in kinds)
