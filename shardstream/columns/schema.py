"""Column types: their text and JSON forms, their Arrow form, and how two of them join without loss.

A column is an element type and a shape. The shape is () for a single value, and holds None for each dimension that
varies between records. Values that are not rectangular arrays (structs, maps, jagged lists, lists with null items)
are *nested*: their element type is the whole Arrow type and their shape is ().
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.errors import SchemaError, UsageError

MAX_NESTING = 32
RESERVED_NAMES = ("__id__", "__pad__", "__source__")

_ALIASES = {"int": "int64", "float": "float64", "str": "string", "text": "string", "byte": "binary", "bytes": "binary"}
_NAMES = {"halffloat": "float16", "float": "float32", "double": "float64", "binary": "bytes"}
_SHAPE = re.compile(r"\[([\d?, ]*)\]$")


@dataclass(frozen=True)
class Column:
    """One column of a dataset.

    `nullable` says that the dataset holds a null in this column, not that its files would allow one. `encoding` is
    empty for a format's usual layout; "raw" stores an array of numbers as little-endian bytes; formats add their own.
    """

    name: str
    dtype: pa.DataType
    shape: tuple[int | None, ...] = ()
    nullable: bool = False
    encoding: str = ""

    @cached_property
    def numpy(self) -> np.dtype[Any] | None:
        """The element type in NumPy, for numbers and bools; None for all else."""
        if pa.types.is_integer(self.dtype) or pa.types.is_floating(self.dtype) or pa.types.is_boolean(self.dtype):
            return np.dtype(dtype_text(self.dtype))
        return None

    @property
    def dense(self) -> bool:
        """Whether a batch holds this column as one array or tensor, rather than as a list."""
        return self.numpy is not None and not self.nullable and None not in self.shape

    @property
    def arrow(self) -> pa.DataType:
        """The type that writers are given: a plain list for each dimension, so fixed and ragged arrays look alike."""
        dtype = self.dtype
        for _ in self.shape:
            dtype = pa.list_(dtype)
        return dtype

    @property
    def type_text(self) -> str:
        """The type as users write it, such as `int32[1024]`, `float32[?,4]` or `string?`."""
        shape = f"[{','.join('?' if size is None else str(size) for size in self.shape)}]" if self.shape else ""
        return dtype_text(self.dtype) + shape + "?" * self.nullable

    def to_json(self) -> dict[str, Any]:
        extras = {"shape": list(self.shape), "nullable": self.nullable, "encoding": self.encoding}
        return {"name": self.name, "dtype": _dtype_to_json(self.dtype)} | {k: v for k, v in extras.items() if v}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Column:
        """Raises KeyError, TypeError or ValueError on a malformed entry; the caller knows which file to name."""
        name, encoding, shape = stored["name"], stored.get("encoding", ""), tuple(stored.get("shape", ()))
        sizes_valid = all(size is None or (type(size) is int and 0 <= size < 2**31) for size in shape)
        if not (isinstance(name, str) and isinstance(encoding, str) and sizes_valid and len(shape) <= MAX_NESTING):
            raise ValueError(f"column {name!r} is malformed")
        return cls(name, _dtype_from_json(stored["dtype"]), shape, bool(stored.get("nullable")), encoding)


Schema = tuple[Column, ...]


def arrow_schema(schema: Schema) -> pa.Schema:
    return pa.schema([(column.name, column.arrow) for column in schema])


def dtype_text(dtype: pa.DataType) -> str:
    return _NAMES.get(str(dtype), str(dtype))


def parse_column(name: str, text: str) -> Column:
    """Read a type as `Column.type_text` writes it. `int32[]` is short for `int32[?]`."""
    body = str(text).strip()
    nullable = body.endswith("?")
    body = body.removesuffix("?")
    shape: tuple[int | None, ...] = ()
    try:
        if found := _SHAPE.search(body):
            shape = tuple(None if size.strip() in ("", "?") else int(size) for size in found[1].split(","))
            body = body[: found.start()]
        return Column(name, _parse_dtype(body), shape, nullable)
    except (ValueError, OverflowError):
        raise UsageError(
            f"column {name!r}: {text!r} is not a type. Write an element type (int64, uint8, float32, bool, string, "
            "bytes, timestamp[us], ...), then a shape if it is an array, as in int32[1024] or float32[?,4]."
        ) from None


def _parse_dtype(text: str) -> pa.DataType:
    if found := re.fullmatch(r"timestamp\[(\w+), ?tz=(.+)\]", text):
        return pa.timestamp(found[1], found[2])
    if found := re.fullmatch(r"decimal(128|256)?\((\d{1,2}), ?(-?\d{1,3})\)", text):
        return (pa.decimal256 if found[1] == "256" else pa.decimal128)(int(found[2]), int(found[3]))
    return pa.type_for_alias(_ALIASES.get(text, text))


def _dtype_to_json(dtype: pa.DataType) -> Any:
    if pa.types.is_map(dtype):
        return {"map": [_dtype_to_json(dtype.key_type), _dtype_to_json(dtype.item_type)]}
    if pa.types.is_list(dtype):
        return {"list": _dtype_to_json(dtype.value_type)}
    if pa.types.is_struct(dtype):
        return {"struct": [[field.name, _dtype_to_json(field.type)] for field in dtype]}
    return dtype_text(dtype)


def _dtype_from_json(stored: Any, depth: int = 0) -> pa.DataType:
    if depth > MAX_NESTING:
        raise ValueError(f"a type is nested more than {MAX_NESTING} deep")
    if isinstance(stored, str):
        return _parse_dtype(stored)
    if "map" in stored:
        key, item = stored["map"]
        return pa.map_(_dtype_from_json(key, depth + 1), _dtype_from_json(item, depth + 1))
    if "list" in stored:
        return pa.list_(_dtype_from_json(stored["list"], depth + 1))
    return pa.struct([(name, _dtype_from_json(inner, depth + 1)) for name, inner in stored["struct"]])


def is_list(dtype: pa.DataType) -> bool:
    """Whether `dtype` is any of Arrow's list types."""
    kinds = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
    return isinstance(dtype, kinds) and not pa.types.is_map(dtype)


def plain_type(dtype: pa.DataType, depth: int = 0) -> pa.DataType:
    """Strip what is only a matter of memory layout: dictionaries, views, large and fixed sizes, extensions."""
    if depth > MAX_NESTING:
        raise SchemaError(f"a type is nested more than {MAX_NESTING} deep, which is the limit. Flatten the column.")
    types = pa.types
    if isinstance(dtype, pa.BaseExtensionType):
        return plain_type(dtype.storage_type, depth)
    if types.is_dictionary(dtype) or types.is_run_end_encoded(dtype):
        return plain_type(dtype.value_type, depth)
    if types.is_large_string(dtype) or types.is_string_view(dtype):
        return pa.string()
    if types.is_large_binary(dtype) or types.is_binary_view(dtype) or isinstance(dtype, pa.FixedSizeBinaryType):
        if not types.is_decimal(dtype):
            return pa.binary()
        return dtype if dtype.bit_width >= 128 else pa.decimal128(dtype.precision, dtype.scale)
    if types.is_map(dtype):
        return pa.map_(plain_type(dtype.key_type, depth + 1), plain_type(dtype.item_type, depth + 1))
    if is_list(dtype):
        return pa.list_(plain_type(dtype.value_type, depth + 1))
    if types.is_struct(dtype):
        return pa.struct([(field.name, plain_type(field.type, depth + 1)) for field in dtype])
    return dtype


def unify(first: Schema, second: Schema, *, ints_fit_float: Collection[str] = ()) -> Schema:
    """The narrowest schema that holds the records of both without loss. A column that one lacks becomes nullable.

    Integers join floats only in the columns `ints_fit_float`, whose integers the caller knows to be within 2**53.
    """
    if first == second:
        return first
    others = {column.name: column for column in second}
    joined = [
        _unify_column(column, others.pop(column.name), column.name in ints_fit_float)
        if column.name in others
        else replace(column, nullable=True)
        for column in first
    ]
    return (*joined, *(replace(column, nullable=True) for column in others.values()))


def _unify_column(a: Column, b: Column, ints_fit_float: bool) -> Column:
    for known, other in ((a, b), (b, a)):
        if pa.types.is_null(other.dtype) and not other.shape:
            return replace(known, nullable=True)
    nullable = a.nullable or b.nullable
    untyped = pa.types.is_null(a.dtype) or pa.types.is_null(b.dtype)
    if len(a.shape) == len(b.shape) and (a.encoding == b.encoding or untyped):
        dtype = _unify_dtype(a.dtype, b.dtype, ints_fit_float)
        if dtype is not None and (a.encoding != "raw" or a.dtype == b.dtype or untyped):
            shape = tuple(x if x == y else None for x, y in zip(a.shape, b.shape, strict=True))
            return Column(a.name, dtype, shape, nullable, a.encoding or b.encoding)
    elif not a.encoding and not b.encoding and (dtype := _unify_dtype(a.arrow, b.arrow, ints_fit_float)) is not None:
        return Column(a.name, dtype, (), nullable)
    raise SchemaError(f"column {a.name!r} is {a.type_text} in some records and {b.type_text} in others")


def _unify_dtype(a: pa.DataType, b: pa.DataType, ints_fit_float: bool) -> pa.DataType | None:
    types = pa.types
    if a == b or types.is_null(b):
        return a
    if types.is_null(a):
        return b
    if all(types.is_integer(t) or types.is_floating(t) for t in (a, b)):
        if types.is_integer(a) != types.is_integer(b):
            return pa.float64() if ints_fit_float else None
        wider = pa.from_numpy_dtype(np.promote_types(dtype_text(a), dtype_text(b)))
        return wider if types.is_integer(wider) == types.is_integer(a) else None
    if types.is_list(a) and types.is_list(b):
        item = _unify_dtype(a.value_type, b.value_type, ints_fit_float)
        return None if item is None else pa.list_(item)
    if types.is_struct(a) and types.is_struct(b):
        fields: dict[str, pa.DataType | None] = {field.name: field.type for field in a}
        for field in b:
            fields[field.name] = _unify_dtype(fields.get(field.name, pa.null()), field.type, ints_fit_float)
        return None if any(item is None for item in fields.values()) else pa.struct(list(fields.items()))
    return None


def pick(schema: Schema, names: Iterable[str]) -> Schema:
    """The columns `names`, in that order."""
    by_name = {column.name: column for column in schema}
    wanted = list(dict.fromkeys(names))
    if missing := [name for name in wanted if name not in by_name]:
        known = ", ".join(map(repr, list(by_name)[:50])) + (", ..." if len(by_name) > 50 else "")
        raise UsageError(f"the dataset has no column {missing[0]!r}. Choose from: {known}.")
    return tuple(by_name[name] for name in wanted)
