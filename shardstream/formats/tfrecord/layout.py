"""Which feature holds a column, and in what form. docs/tfrecord-layout.md is the same table for users.

The form depends on a column's element type, number of dimensions and encoding, and on nothing else. Two forms can look
alike in a record (the bytes of a uint8 array and of a float64 one), so each shard's index keeps the layout that it was
written with, and the reader widens from that to the dataset's type.
"""

from __future__ import annotations

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardstream.columns.schema import MIXED, Column, Schema, count_type, is_string, numpy_type
from shardstream.errors import SchemaError
from shardstream.native.codec import Kind, Section

SHAPE_SUFFIX = ".__shape__"

# The encodings of columns that only other writers' files have.
RECORD = "record"  # the whole payload
SEQUENCE = "sequence"  # a SequenceExample's feature list
RENAMED_SEQUENCE = "sequence[]"  # one whose column has "[]" after its key, because the context has that key too

RECORD_COLUMN = Column("__record__", pa.binary(), encoding=RECORD)
KIND_NAMES = {Kind.BYTES: "bytes_list", Kind.FLOATS: "float_list", Kind.INTS: "int64_list"}


def mixed_text(column: Column) -> str:
    return (
        f"feature {column.name!r} is {column.encoding.removeprefix(MIXED)}, and a column has one type. Name the other "
        f"features in columns=, or read each record's bytes with columns={{'{RECORD_COLUMN.name}': 'byte'}} "
        "(in `build`, --input-format tfrecord-bytes)."
    )


def refuse_mixed(schema: Schema) -> Schema:
    if mixed := [column for column in schema if column.is_unreadable]:
        raise SchemaError(mixed_text(mixed[0]))
    return schema


def section_of(column: Column) -> Section:
    if column.encoding in (SEQUENCE, RENAMED_SEQUENCE):
        return Section.SEQUENCE
    return Section.WHOLE_RECORD if column.encoding == RECORD else Section.CONTEXT


def key_of(column: Column) -> bytes:
    return (column.name.removesuffix("[]") if column.encoding == RENAMED_SEQUENCE else column.name).encode()


def element_of(column: Column) -> pa.DataType:
    """The type of the items in the column's feature. A feature list with uneven steps is a nested column."""
    dtype = column.dtype
    while section_of(column) == Section.SEQUENCE and pa.types.is_list(dtype):
        dtype = dtype.value_type
    return dtype


def is_json(column: Column) -> bool:
    dtype = element_of(column)
    return numbers_of(dtype) is None and not is_string(dtype) and not pa.types.is_null(dtype)


def numbers_of(dtype: pa.DataType) -> np.dtype | None:
    """The NumPy type of numbers and bools, and of the counts behind dates and times."""
    return numpy_type(count_type(dtype))


def kind_of(column: Column) -> Kind:
    numbers = numbers_of(element_of(column))
    if numbers is None:
        return Kind.BYTES
    packed = column.numpy is not None and column.shape and (numbers == np.uint8 or column.encoding == "raw")
    if packed or numbers == np.float64:
        return Kind.RAW
    return Kind.FLOATS if numbers.kind == "f" else Kind.INTS


def has_shape_feature(column: Column) -> bool:
    return len(column.shape) > 1 and section_of(column) == Section.CONTEXT and not is_json(column)


def encode_layout(schema: Schema) -> bytes:
    columns = [replace(column, shape=(None,) * len(column.shape), nullable=False) for column in schema]
    return json.dumps([column.to_json() for column in columns], separators=(",", ":")).encode()


def decode_layout(layout: bytes) -> Schema:
    """Raises as `Column.from_json` does."""
    return tuple(Column.from_json(column) for column in json.loads(layout))
