"""The one rule for a type that holds the values of two others without loss.

Builds use it to join what their tasks saw, and opening files in place to join the files' schemas.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardstream.columns.schema import Column, Schema, dtype_text
from shardstream.errors import SchemaError

types = pa.types
Leaf = tuple[str, str]  # a column's name, and the path of struct fields inside it


class IntegerFacts(NamedTuple):
    """Whether integers fit in a float or in uint64 depends on their values. These are the leaves that may not."""

    negative: frozenset[Leaf] = frozenset()
    large: frozenset[Leaf] = frozenset()  # past 2**53

    @classmethod
    def unknown(cls, schema: Schema) -> IntegerFacts:
        """For records of which only the types are known, and which may hold any value of those."""
        leaves = [((column.name, path), dtype) for column in schema for path, dtype in _leaves(column.dtype, "")]
        negative = frozenset(leaf for leaf, dtype in leaves if types.is_signed_integer(dtype))
        return cls(negative, frozenset(leaf for leaf, dtype in leaves if dtype in (pa.int64(), pa.uint64())))


def _leaves(dtype: pa.DataType, path: str) -> Iterator[tuple[str, pa.DataType]]:
    if not dtype.num_fields:
        yield path, dtype
    for field in map(dtype.field, range(dtype.num_fields)):
        yield from _leaves(field.type, f"{path}.{field.name}" if types.is_struct(dtype) else path)


class TypeConflict(SchemaError):
    columns: tuple[Column, Column]


def unify(
    first: Schema, second: Schema, facts: tuple[IntegerFacts, IntegerFacts] | None = None, *, finest: bool = False
) -> Schema:
    """The narrowest schema that holds the records of both. A column that one lacks becomes nullable.

    With `finest`, times and decimals take the finer precision, although a far-off time may then fail when it is read.
    """
    if first == second:
        return first
    rule = _Rule(*(facts or (IntegerFacts.unknown(first), IntegerFacts.unknown(second))), finest)
    others = {column.name: column for column in second}
    joined = [rule.column(c, others.pop(c.name)) if c.name in others else replace(c, nullable=True) for c in first]
    return (*joined, *(replace(column, nullable=True) for column in others.values()))


@dataclass(frozen=True)
class _Rule:
    first: IntegerFacts
    second: IntegerFacts
    finest: bool

    def column(self, a: Column, b: Column) -> Column:
        if a == b:
            return a
        for known, other in ((a, b), (b, a)):
            if types.is_null(other.dtype) and not other.shape:
                return replace(known, nullable=True)
        nullable, leaf = a.nullable or b.nullable, (a.name, "")
        untyped = types.is_null(a.dtype) or types.is_null(b.dtype)
        ours, theirs = _shape_beside(a, b), _shape_beside(b, a)
        if len(ours) == len(theirs) and (a.encoding == b.encoding or untyped):
            dtype = self.dtype(a.dtype, b.dtype, leaf)
            if dtype is not None and (a.encoding != "raw" or a.dtype == b.dtype or untyped):
                shape = tuple(x if x == y else None for x, y in zip(ours, theirs, strict=True))
                return Column(a.name, dtype, shape, nullable, a.encoding or b.encoding)
        elif not a.encoding and not b.encoding and (dtype := self.dtype(a.arrow, b.arrow, leaf)) is not None:
            return Column(a.name, dtype, (), nullable)
        conflict = TypeConflict(f"column {a.name!r} is {a.type_text} in some records and {b.type_text} in others")
        conflict.columns = a, b
        raise conflict

    def dtype(self, a: pa.DataType, b: pa.DataType, leaf: Leaf) -> pa.DataType | None:
        if a == b or types.is_null(b):
            return a
        if types.is_null(a):
            return b
        if all(types.is_integer(side) or types.is_floating(side) for side in (a, b)):
            return self._number(a, b, leaf)
        if types.is_list(a) and types.is_list(b):
            item = self.dtype(a.value_type, b.value_type, leaf)
            return None if item is None else pa.list_(item)
        if types.is_struct(a) and types.is_struct(b):
            fields: dict[str, pa.DataType | None] = {field.name: field.type for field in a}
            for field in b:
                inside = leaf[0], f"{leaf[1]}.{field.name}"
                fields[field.name] = self.dtype(fields.get(field.name, pa.null()), field.type, inside)
            return None if any(item is None for item in fields.values()) else pa.struct(list(fields.items()))
        return _finer(a, b) if self.finest else None

    def _number(self, a: pa.DataType, b: pa.DataType, leaf: Leaf) -> pa.DataType | None:
        for own, other, facts in ((a, b, self.first), (b, a, self.second)):
            if types.is_integer(own) and types.is_floating(other):
                return None if leaf in facts.large else pa.float64()
            if types.is_signed_integer(own) and other == pa.uint64():
                return None if leaf in facts.negative else other
        return pa.from_numpy_dtype(np.promote_types(dtype_text(a), dtype_text(b)))


def _shape_beside(column: Column, other: Column) -> tuple[int | None, ...]:
    """Records say nothing of the dimensions inside one of size 0, so there `column` takes the sizes of `other`."""
    shape, missing = column.shape, len(other.shape) - len(column.shape)
    if 0 not in shape or missing < 0 or (missing and not types.is_null(column.dtype)):
        return shape
    seen = shape.index(0) + 1
    rest = zip(shape[seen:] + (0,) * missing, other.shape[seen:], strict=True)
    return shape[:seen] + tuple(own or size for own, size in rest)


def _finer(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """pandas fits each file's decimals to its values, and tools differ in their unit of time."""
    if types.is_decimal(a) and types.is_decimal(b):
        scale = max(a.scale, b.scale)
        digits = max(a.precision - a.scale, b.precision - b.scale) + scale
        return None if digits > 76 else (pa.decimal128 if digits <= 38 else pa.decimal256)(digits, scale)
    stamps = types.is_timestamp(a) and types.is_timestamp(b) and a.tz == b.tz
    if stamps or (types.is_duration(a) and types.is_duration(b)):
        return max(a, b, key=lambda dtype: ("s", "ms", "us", "ns").index(dtype.unit))
    return None
