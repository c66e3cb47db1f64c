"""Decimals and nested values as JSON text. The column's type says how to read the text, so nothing is lost.

Structs are objects, maps are lists of pairs, bytes are base64, decimals are strings, dates and times are counts of
their unit, and floats that JSON lacks are the strings "NaN", "Infinity" and "-Infinity".
"""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.columns.schema import count_type, map_leaves
from shardstream.errors import SchemaError

_Convert = Callable[[Any], Any]


def to_json(array: pa.Array) -> pa.Array:
    encode = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode
    convert = _converter(array.type, _leaf_to_json)
    values = array.view(map_leaves(array.type, count_type)).to_pylist()
    return pa.array([None if value is None else encode(convert(value)) for value in values], pa.large_string())


def from_json(texts: Sequence[bytes | None], dtype: pa.DataType, name: str) -> pa.Array:
    convert = _converter(dtype, _leaf_from_json)
    try:
        return pa.array([None if text is None else convert(json.loads(text)) for text in texts], dtype)
    except (ArithmeticError, AttributeError, RecursionError, TypeError, ValueError, pa.ArrowException) as error:
        raise SchemaError(f"column {name!r} holds text that is not JSON of type {dtype}") from error


def _converter(dtype: pa.DataType, leaf: Callable[[pa.DataType], _Convert | None]) -> _Convert:
    """A function that applies `leaf`'s conversions throughout a value, and passes nulls through."""
    if pa.types.is_map(dtype):
        key, item = _converter(dtype.key_type, leaf), _converter(dtype.item_type, leaf)
        return lambda value: None if value is None else [(key(k), item(v)) for k, v in value]
    if pa.types.is_list(dtype):
        item = _converter(dtype.value_type, leaf)
        return lambda value: None if value is None else list(map(item, value))
    if pa.types.is_struct(dtype):
        fields = {field.name: _converter(field.type, leaf) for field in dtype}
        return lambda value: None if value is None else {name: f(value.get(name)) for name, f in fields.items()}
    convert = leaf(dtype)
    return lambda value: value if value is None or convert is None else convert(value)


def _leaf_to_json(dtype: pa.DataType) -> _Convert | None:
    if pa.types.is_floating(dtype):
        return lambda value: float(value) if math.isfinite(value) else json.dumps(float(value))
    if pa.types.is_binary(dtype):
        return lambda value: base64.b64encode(value).decode()
    return str if pa.types.is_decimal(dtype) else None


def _leaf_from_json(dtype: pa.DataType) -> _Convert | None:
    if pa.types.is_floating(dtype):
        return np.float16 if dtype.bit_width == 16 else float
    if pa.types.is_binary(dtype):
        return base64.b64decode
    if pa.types.is_interval(dtype):
        return tuple
    return Decimal if pa.types.is_decimal(dtype) else None
