"""Summarise the types that a set of records holds, and join two such summaries.

Whether two integer types, or integers and floats, can share a column depends on the values. So beside its schema a
summary keeps two facts about each integer leaf: whether it held a negative number, and one past 2**53.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shardstream.columns.errors import ConversionError
from shardstream.columns.joining import IntegerFacts, Leaf, TypeConflict, unify
from shardstream.columns.schema import Column, Schema

STATE_VERSION = 1


@dataclass(frozen=True)
class TypeSummary:
    """The schema of some records, and the facts about their integers. The schema is None while there are no records."""

    schema: Schema | None = None
    negative: frozenset[Leaf] = frozenset()
    large: frozenset[Leaf] = frozenset()
    origins: Mapping[str, str] = field(default_factory=dict)  # where each column got its type, for messages

    @classmethod
    def of_dataset(cls, schema: Schema) -> TypeSummary:
        """Of stored records only the types are known, so they may hold any value of those."""
        return cls(schema or None, *IntegerFacts.unknown(schema), {column.name: "the dataset" for column in schema})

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


def join(first: TypeSummary, second: TypeSummary) -> TypeSummary:
    """Raises ConversionError if no schema holds the records of both without loss."""
    origins = {**second.origins, **first.origins}
    facts = TypeSummary(None, first.negative | second.negative, first.large | second.large, origins)
    if first.schema is None or second.schema is None or first.schema == second.schema:
        return replace(facts, schema=second.schema if first.schema is None else first.schema)
    known = IntegerFacts(first.negative, first.large), IntegerFacts(second.negative, second.large)
    try:
        schema = unify(first.schema, second.schema, known)
    except TypeConflict as error:
        raise ConversionError(_conflict(*error.columns, first, second)) from error
    for before, after in zip(first.schema, schema, strict=False):
        if before.arrow != after.arrow:
            origins[after.name] = second.origins.get(after.name, "")
    return replace(facts, schema=schema)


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
