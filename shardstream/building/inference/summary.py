"""Joining what was seen of two sets of records.

Whether two integer types, or integers and floats, can share a column depends on the values. So beside its schema a
summary keeps two facts about each integer leaf: whether it held a negative number, and one past 2**53.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from shardstream.columns.errors import ConversionError
from shardstream.columns.schema import Column, Schema, is_list, unify
from shardstream.errors import SchemaError

STATE_VERSION = 1

types = pa.types
Leaf = tuple[str, str]  # a column's name, and the path of struct fields inside it


@dataclass(frozen=True)
class TypeSummary:
    """What is known of some records. The schema is None while there are none."""

    schema: Schema | None = None
    negative: frozenset[Leaf] = frozenset()
    large: frozenset[Leaf] = frozenset()
    origins: Mapping[str, str] = field(default_factory=dict)  # where each column got its type, for messages

    @classmethod
    def of_dataset(cls, schema: Schema) -> TypeSummary:
        """Of stored records only the types are known, so they may hold any value of those."""
        leaves = [((column.name, path), dtype) for column in schema for path, dtype in _leaves(column.dtype, "")]
        negative = frozenset(leaf for leaf, dtype in leaves if types.is_signed_integer(dtype))
        large = frozenset(leaf for leaf, dtype in leaves if dtype in (pa.int64(), pa.uint64()))
        return cls(schema or None, negative, large, {column.name: "the dataset" for column in schema})

    def to_json(self) -> dict[str, Any]:
        origins: dict[str, list[str]] = {}
        for name, place in self.origins.items():
            origins.setdefault(place, []).append(name)
        return {
            "version": STATE_VERSION,
            "columns": None if self.schema is None else [column.to_json() for column in self.schema],
            "negative": sorted(map(list, self.negative)),
            "large": sorted(map(list, self.large)),
            "origins": origins,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> TypeSummary:
        if stored["version"] != STATE_VERSION:
            raise ValueError(f"its schema summary has version {stored['version']}, not {STATE_VERSION}")
        schema = None if stored["columns"] is None else tuple(map(Column.from_json, stored["columns"]))
        origins = {name: place for place, names in dict(stored.get("origins", {})).items() for name in names}
        return cls(schema, frozenset(map(tuple, stored["negative"])), frozenset(map(tuple, stored["large"])), origins)


def _leaves(dtype: pa.DataType, path: str) -> list[tuple[str, pa.DataType]]:
    if types.is_struct(dtype):
        return [leaf for inner in dtype for leaf in _leaves(inner.type, f"{path}.{inner.name}")]
    return _leaves(dtype.field(0).type, path) if dtype.num_fields else [(path, dtype)]


def join(first: TypeSummary, second: TypeSummary) -> TypeSummary:
    """Raises Misfit if no schema holds the records of both without loss."""
    origins = {**second.origins, **first.origins}
    facts = TypeSummary(None, first.negative | second.negative, first.large | second.large, origins)
    if first.schema is None or second.schema is None or first.schema == second.schema:
        return replace(facts, schema=second.schema if first.schema is None else first.schema)
    ours, theirs = ({column.name: column for column in schema} for schema in (first.schema, second.schema))
    for name in [name for name in ours if name in theirs and ours[name] != theirs[name]]:
        a, b = ours[name], theirs[name]
        try:
            lifted = (_lift_column(a, b, first),), (_lift_column(b, a, second),)
            ours[name] = theirs[name] = unify(*lifted)[0]
        except SchemaError as error:
            raise ConversionError(_conflict(a, b, first, second)) from error
        if ours[name].arrow != a.arrow:
            origins[name] = second.origins.get(name, "")
    return replace(facts, schema=unify(tuple(ours.values()), tuple(theirs.values())))


def _conflict(a: Column, b: Column, first: TypeSummary, second: TypeSummary) -> str:
    earlier, later = (f" ({place})" if (place := side.origins.get(a.name)) else "" for side in (first, second))
    why = ""
    if a.encoding != b.encoding and a.arrow == b.arrow:
        why = ", and only one of them is stored as raw bytes (--raw-arrays)"
    elif a.numpy is not None and b.numpy is not None and len(a.shape) == len(b.shape):
        if "raw" in (a.encoding, b.encoding):
            why = ", and raw arrays cannot change their element type"
        elif (a.name, "") in first.large | second.large:
            why = ", and neither type is sure to hold the other's numbers exactly"
    return (
        f"column {a.name!r} is {a.type_text} in earlier records{earlier} and {b.type_text} in later ones{later}{why}. "
        "Give it one type: in a transform, with --schema, or for JSON input with --column-types."
    )


def _lift_column(column: Column, other: Column, facts: TypeSummary) -> Column:
    """`column`, moved towards `other` as far as its values allow, where their types alone do not say so."""
    shape = column.shape
    if 0 in shape and (
        len(shape) == len(other.shape) or (types.is_null(column.dtype) and len(shape) < len(other.shape))
    ):
        # Past a dimension of size 0 the records say nothing.
        seen = shape.index(0) + 1
        rest = shape[seen:] + (0,) * (len(other.shape) - len(shape))
        shape = shape[:seen] + tuple(own or size for own, size in zip(rest, other.shape[seen:], strict=True))
    if column.encoding == "raw" and column.dtype != other.dtype:
        return replace(column, shape=shape)
    return replace(column, dtype=_lift(column.dtype, other.dtype, (column.name, ""), facts), shape=shape)


def _lift(own: pa.DataType, other: pa.DataType, leaf: Leaf, facts: TypeSummary) -> pa.DataType:
    if is_list(own):
        return pa.list_(_lift(own.value_type, other, leaf, facts))
    while is_list(other):
        other = other.value_type
    if types.is_struct(own) and types.is_struct(other):
        theirs = {inner.name: inner.type for inner in other}
        name, path = leaf
        return pa.struct(
            [(f.name, _lift(f.type, theirs.get(f.name, pa.null()), (name, f"{path}.{f.name}"), facts)) for f in own]
        )
    if types.is_integer(own) and types.is_floating(other) and leaf not in facts.large:
        return pa.float64()
    if types.is_signed_integer(own) and other == pa.uint64() and leaf not in facts.negative:
        return other
    return own
