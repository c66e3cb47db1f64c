"""The `columns=` argument: which columns to read, and as what."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa

from shardstream.errors import UsageError
from shardstream.formats import Selection
from shardstream.schema import Column, Schema, is_list, parse_column, pick


def select(schema: Schema, columns: Selection) -> Schema:
    """A type may differ from the stored one in width, shape and nulls. Each value is checked as it is read."""
    if columns is None:
        return schema
    picked = pick(schema, [columns] if isinstance(columns, str) else columns)
    if not isinstance(columns, Mapping):
        return picked
    return tuple(_retyped(column, columns[column.name]) for column in picked)


def _retyped(stored: Column, text: str | None) -> Column:
    if text is None or text == stored.type_text:
        return stored
    item, depth = stored.dtype, len(stored.shape)
    while is_list(item):
        item, depth = item.value_type, depth + 1
    textual = item in (pa.string(), pa.binary())
    # These three are the `tfrecord` package's words. They name a kind of value, and leave width and shape as stored.
    if (text == "int" and pa.types.is_integer(item)) or (text == "float" and pa.types.is_floating(item)):
        return stored
    if text == "byte" and textual:
        return replace(stored, dtype=pa.binary(), shape=stored.shape or (None,) * depth)
    wanted = parse_column(stored.name, text)
    if text in ("int", "float"):
        wanted = replace(wanted, shape=stored.shape or (None,) * depth, nullable=stored.nullable)
    if item == pa.binary() and not depth and wanted.numpy is not None and wanted.shape:
        return replace(wanted, encoding="raw")
    if stored.encoding == "raw":  # the bytes would be taken for other numbers
        if wanted.dtype == stored.dtype and len(wanted.shape) == depth:
            return replace(wanted, encoding="raw")
        if wanted.dtype == pa.binary() and not wanted.shape and depth == 1:
            return wanted
    elif len(wanted.shape) == depth and _convertible(item, wanted.dtype):
        return wanted
    raise UsageError(
        f"column {stored.name!r} is {stored.type_text}, and cannot be read as {text!r}. "
        "Ask for its own type, and convert it in a transform."
    )


def _convertible(stored: pa.DataType, wanted: pa.DataType) -> bool:
    types = pa.types
    if stored == wanted or types.is_null(stored):
        return True
    if types.is_integer(wanted):
        return types.is_integer(stored) or types.is_boolean(stored)
    if types.is_floating(wanted):
        return types.is_floating(stored) or (types.is_integer(stored) and not types.is_float16(wanted))
    kinds = (types.is_timestamp, types.is_duration, types.is_decimal, lambda dtype: dtype in (pa.string(), pa.binary()))
    return any(kind(stored) and kind(wanted) for kind in kinds)
