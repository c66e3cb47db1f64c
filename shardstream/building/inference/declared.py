"""A declared schema: reading it as users write it, and holding values to it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.building.inference.arrays import infer_column
from shardstream.columns.casting import cast
from shardstream.columns.errors import ConversionError, brief
from shardstream.columns.schema import RESERVED_NAMES, Column, Schema, is_list, list_items, parse_column, plain_type
from shardstream.errors import SchemaError, UsageError

# The last column of a partial schema: columns that are not declared are inferred.
OTHERS = Column("...", pa.null())
MAX_SCHEMA_FILE_BYTES = 2**24

_ENTRY = re.compile(r"(?:\[[^\]]*\]|\([^)]*\)|[^,])+")
_HOW = 'Write it as "id:int64,tokens:int32[1024]", or give a JSON file that maps names to types.'


def parse_schema(declared: Any) -> Schema:
    """Read {name: type}, a pa.Schema, text such as "a:int64,b:float32[3]", or the path of a JSON file.

    An entry `...` makes the schema partial.
    """
    if isinstance(declared, os.PathLike) or (isinstance(declared, str) and declared.lower().endswith(".json")):
        declared = _read_file(Path(declared))
    if isinstance(declared, str):
        columns = [_parse_entry(entry.strip()) for entry in _ENTRY.findall(declared) if entry.strip()]
    elif isinstance(declared, pa.Schema):
        columns = [_column(field.name, field.type) for field in declared]
    elif isinstance(declared, Mapping):
        columns = [_column(name, kind) for name, kind in declared.items()]
    elif isinstance(declared, (tuple, list)) and all(isinstance(column, Column) for column in declared):
        columns = list(declared)
    else:
        raise UsageError(f"{brief(declared)} is not a schema. {_HOW}")
    if not columns:
        raise UsageError(f"the schema names no column. {_HOW}")
    seen: set[str] = set()
    for column in columns:
        if column.name in seen:
            raise UsageError(f"the schema names column {column.name!r} twice. Remove one.")
        seen.add(column.name)
    return tuple(sorted(columns, key=lambda column: column == OTHERS))


def _read_file(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            stored = json.loads(file.read(MAX_SCHEMA_FILE_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{path}: the schema cannot be read ({error}). {_HOW}") from error
    if not isinstance(stored, dict):
        raise UsageError(f"{path}: the schema is not a JSON object. {_HOW}")
    return stored


def _parse_entry(entry: str) -> Column:
    if entry == OTHERS.name:
        return OTHERS
    found = re.fullmatch(r"(.+):\s*(\w+\s*(?:[\[(].*)?\??)", entry, re.DOTALL)
    if not found:
        raise UsageError(f"{entry!r} is not a name and a type. {_HOW}")
    return _column(found[1].strip(), found[2])


def _column(name: Any, kind: Any) -> Column:
    if name is ... or name == OTHERS.name:
        return OTHERS
    try:
        check_name(name)
        if not isinstance(kind, pa.DataType):
            column = parse_column(name, _type_text(kind))
            return replace(column, dtype=plain_type(column.dtype))
        items, shape = list_items(kind)
        if pa.types.is_nested(plain_type(items)):
            return Column(name, plain_type(kind))
        return Column(name, plain_type(items), shape)
    except (ConversionError, SchemaError) as error:
        raise UsageError(f"the schema cannot be used: {error}") from error


def _type_text(kind: Any) -> str:
    if isinstance(kind, np.dtype) or (isinstance(kind, type) and issubclass(kind, np.number)):
        return str(np.dtype(kind).name)
    return kind.__name__ if isinstance(kind, type) else str(kind)


def check_name(name: Any) -> None:
    if not isinstance(name, str) or not name:
        raise ConversionError(f"{brief(name)} cannot name a column. Use text that is not empty.")
    if name in RESERVED_NAMES:
        raise ConversionError(
            f"the column name {name!r} is reserved for readers. Rename it, or drop it in a transform."
        )
    if re.search("[\0\ud800-\udfff]", name):
        raise ConversionError(f"the column name {name!a} holds a NUL or a lone surrogate. Rename it.")


def enforce(array: pa.Array, column: Column) -> pa.Array:
    """`array` as the declared `column` stores it."""
    if array.null_count and not column.nullable:
        raise ConversionError(
            f"is declared {column.type_text}, but is null or missing. "
            f"Give it a value, or declare it {column.type_text}? to allow nulls."
        )
    try:
        found = infer_column(column.name, array)
        if column.shape and array.null_count < len(array) and not _fits(found, column):
            nested = is_list(found.dtype)
            raise ConversionError("holds jagged lists or null items" if nested else f"holds {_last_type(array)}")
        return cast(array, column.arrow, declared=True)
    except ConversionError as error:
        raise ConversionError(
            f"is declared {column.type_text}, but {error}. Fix the value, or change the schema."
        ) from error


def _fits(found: Column, declared: Column) -> bool:
    for size, wanted in zip(found.shape, declared.shape, strict=False):
        if wanted is not None and size != wanted:
            return False
        if size == 0 and len(found.shape) <= len(declared.shape):
            return True
    return len(found.shape) == len(declared.shape)


def _last_type(array: pa.Array) -> str:
    return infer_column("", array[-1:]).type_text
