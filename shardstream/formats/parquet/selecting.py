"""The `columns=` argument: which columns to read, and as what."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa

from shardstream.columns.schema import Column, Schema, dtype_text, is_list, parse_column, pick
from shardstream.errors import UsageError
from shardstream.formats import Selection


def select(schema: Schema, columns: Selection) -> Schema:
    """A type may differ from the stored one in width, shape and nulls. Each value is checked as it is read."""
    if columns is None:
        return schema
    picked = pick(schema, [columns] if isinstance(columns, str) else columns)
    if not isinstance(columns, Mapping):
        return picked
    return tuple(_retyped(column, columns[column.name]) for column in picked)


def _retyped(stored: Column, text: str | None) -> Column:
    """A type without a shape keeps the column's, and one without `?` promises that there is no null."""
    if text is None or text == stored.type_text:
        return stored
    item, shape = stored.dtype, stored.shape
    while is_list(item):
        item, shape = item.value_type, (*shape, None)
    wanted = parse_column(stored.name, text)
    fits = True
    if text in ("byte", "int", "float"):  # the `tfrecord` package's words, which keep the width and the nulls
        own = {"int": pa.types.is_integer(item), "float": pa.types.is_floating(item)}.get(text, False)
        fits = own or text == "byte" or pa.types.is_null(item) or (text == "int" and item == pa.bool_())
        dtype = item if own else pa.float32() if text == "float" else wanted.dtype
        wanted = replace(wanted, dtype=dtype, nullable=stored.nullable)
    if item == pa.binary() and not shape and wanted.numpy is not None and wanted.shape:
        return replace(wanted, encoding="raw")
    if stored.encoding == "raw" and len(shape) == 1 and wanted.dtype == pa.binary() and not wanted.shape:
        return wanted
    if not wanted.shape:
        wanted = replace(wanted, shape=shape)
    if stored.encoding == "raw":
        wanted = replace(wanted, encoding="raw" if wanted.dtype == item else f"raw:{dtype_text(item)}")
    reshapable = wanted.numpy is not None and wanted.shape.count(None) <= 1
    if fits and (reshapable or len(wanted.shape) == len(shape)) and _convertible(item, wanted.dtype):
        return wanted
    raise UsageError(
        f"column {stored.name!r} is {stored.type_text}, and cannot be read as {text!r}. "
        "Ask for its own type, and convert it in a transform."
    )


def _convertible(stored: pa.DataType, wanted: pa.DataType) -> bool:
    types = pa.types
    if stored == wanted or types.is_null(stored):
        return True
    if all(Column("", dtype).numpy is not None for dtype in (stored, wanted)):
        return True
    kinds = (types.is_timestamp, types.is_duration, types.is_decimal, lambda dtype: dtype in (pa.string(), pa.binary()))
    return any(kind(stored) and kind(wanted) for kind in kinds)
