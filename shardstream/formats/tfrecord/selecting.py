"""The `columns=` argument: which columns to read, and which types they can be delivered as."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa

from shardstream.columns.schema import Column, Schema, parse_column, pick
from shardstream.errors import DataError, UsageError
from shardstream.formats import Selection
from shardstream.formats.tfrecord import layout
from shardstream.native.codec import Kind, Section

_RECORD = layout.RECORD_COLUMN.name
_AS_BYTES = f"Pass columns={{'{_RECORD}': 'byte'}} to read each record as bytes, or --column {_RECORD} to `bench`."


def select(schema: Schema, columns: Selection) -> Schema:
    opaque = any(column.encoding == layout.RECORD for column in schema)
    if opaque and (columns is None or any(name != layout.RECORD_COLUMN.name for name in columns)):
        raise DataError(
            f"the records are not tf.train.Example or SequenceExample messages, so they have no columns. {_AS_BYTES}"
        )
    if columns is None:
        return layout.refuse_mixed(schema)
    if layout.RECORD_COLUMN.name in columns and all(column.name != layout.RECORD_COLUMN.name for column in schema):
        schema = (*schema, layout.RECORD_COLUMN)
    chosen = layout.refuse_mixed(pick(schema, columns))
    if not isinstance(columns, Mapping):
        return chosen
    return tuple(_typed(column, columns[column.name]) for column in chosen)


def _typed(column: Column, text: str | None) -> Column:
    if text is None:
        return column
    wanted = _by_kind(column, text) if text in ("byte", "int", "float") else _by_type(column, text)
    if wanted is None:
        raise UsageError(
            f"column {column.name!r} is {column.type_text}, which cannot be read as {text!r}. Numbers can be read as "
            "other numbers, bytes as text or as little-endian numbers, and an array in any shape of the same size."
        )
    return wanted


def _by_kind(column: Column, kind: str) -> Column | None:
    """`tfrecord`'s names for the three kinds of feature. They keep the column's width, shape and nulls."""
    element = layout.element_of(column)
    numbers = layout.numbers_of(element)
    if kind == "byte":
        if layout.kind_of(column) == Kind.RAW:
            return replace(column, dtype=pa.binary(), shape=())
        fits, dtype = layout.is_string(element), pa.binary()
    elif kind == "int":
        fits, dtype = (
            numbers is not None and numbers.kind != "f",
            element if pa.types.is_integer(element) else pa.int64(),
        )
    else:
        fits = numbers is not None and numbers.kind == "f"
        dtype = element if fits else pa.float32()
    return _with_element(column, dtype) if fits or pa.types.is_null(element) else None


def _with_element(column: Column, dtype: pa.DataType) -> Column:
    nested = layout.element_of(column) != column.dtype
    return replace(column, dtype=pa.list_(pa.list_(dtype)) if nested else dtype)


def _by_type(column: Column, text: str) -> Column | None:
    """A type with no shape keeps the column's. A null raises when it is read, unless the type ends in `?`."""
    if text == column.type_text:
        return column
    asked, element = parse_column(column.name, text), layout.element_of(column)
    wanted = (
        replace(column, dtype=asked.dtype, shape=asked.shape) if asked.shape else _with_element(column, asked.dtype)
    )
    wanted = replace(wanted, nullable=asked.nullable)
    section = layout.section_of(column)
    if section == Section.SEQUENCE:
        shaped = len(wanted.shape) <= 2
    else:
        shaped = wanted.shape.count(None) <= 1 or len(wanted.shape) == len(column.shape)
    if layout.is_json(column) or section == Section.WHOLE_RECORD:
        return wanted if (wanted.dtype, wanted.shape) == (column.dtype, column.shape) else None
    if asked.numpy is not None and element == pa.binary():
        return wanted if shaped and section == Section.CONTEXT and not column.shape else None
    if asked.dtype == pa.binary() and layout.kind_of(column) == Kind.RAW:
        return None if asked.shape else replace(wanted, shape=())
    if asked.numpy is not None:
        fits = layout.numbers_of(element) is not None
    else:
        fits = asked.dtype == element or (layout.is_string(asked.dtype) and layout.is_string(element))
    return wanted if shaped and (fits or pa.types.is_null(element)) else None
