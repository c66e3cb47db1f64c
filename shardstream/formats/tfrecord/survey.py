"""What a survey finds in another writer's files, and the one schema that holds all their records.

A feature that always has one value is a single value, one that always has n is an array of n, and any other is ragged.
A record that lacks a feature, or has it with no kind, holds a null. Columns are in the order of their names.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from shardstream.columns.schema import MIXED, Column, Schema
from shardstream.errors import DataError
from shardstream.formats import Description
from shardstream.formats.tfrecord import layout
from shardstream.formats.tfrecord.streams import Frames
from shardstream.native.codec import MAX_FEATURES, Fault, Kind, Section, Usage, get_codec

_TYPES = {Kind.BYTES: pa.binary(), Kind.FLOATS: pa.float32(), Kind.INTS: pa.int64()}
_Usages = dict[tuple[int, str], Usage]


class Survey:
    """Learns which features the records of one file have."""

    def __init__(self, place: str) -> None:
        self._place = place
        self._usages: _Usages = {}
        self._records = self._bytes = 0
        self._opaque = False  # a record is not an Example
        self._odd_record = 0  # the first such, where that is known

    def add(self, frames: Frames) -> None:
        self._records += len(frames.places)
        self._bytes += len(frames.data)
        if self._opaque:
            return
        fault, row, features = get_codec().survey(frames.data, frames.places)
        if fault == Fault.MALFORMED:
            self._opaque, self._odd_record = True, frames.first + row
        for section, key, numbers in features:
            name, usage = _name(key, Usage(*numbers)), Usage(*numbers)
            self._opaque |= name is None
            _add(self._usages, (section, name or ""), usage)
        if not self._opaque and (fault == Fault.TOO_MANY_KEYS or len(self._usages) > MAX_FEATURES):
            raise _too_many(self._place)

    def findings(self) -> dict[str, Any]:
        features = [[section, key, *usage] for (section, key), usage in sorted(self._usages.items())]
        return {"records": self._records, "features": None if self._opaque else features, "odd": self._odd_record}

    def decoded(self, records: int) -> dict[str, int]:
        """The bytes in memory of each column, scaled from the records surveyed to `records`."""
        if self._opaque:
            return {layout.RECORD_COLUMN.name: self._bytes * records // self._records}
        return {
            _column_name(name, self._usages): usage.bytes * records // self._records
            for name, usage in self._usages.items()
        }


def _name(key: bytes, usage: Usage) -> str | None:
    """None for the junk that appears as a key when another message happens to parse as an Example."""
    if not (usage.kinds or usage.empty_kinds) and min(key, default=0) < 0x20:
        return None
    try:
        return key.decode()
    except UnicodeDecodeError:
        return None


def _add(usages: _Usages, name: tuple[int, str], b: Usage) -> None:
    a = usages.get(name)
    if a is None:
        usages[name] = b
        return
    kinds = a.kinds | b.kinds, a.empty_kinds | b.empty_kinds
    lengths = min(a.shortest, b.shortest), max(a.longest, b.longest)
    usages[name] = Usage(*kinds, a.records + b.records, *lengths, a.bytes + b.bytes, a.gaps + b.gaps)


def _too_many(place: str) -> DataError:
    return DataError(
        f"{place}: the records have more than {MAX_FEATURES} different features, which is the limit. "
        "Write data that varies as values, not as keys."
    )


def merge(described: Sequence[Description]) -> Schema:
    opaque = next((each for each in described if each.findings["features"] is None), None)
    if opaque is not None:
        if opaque.findings["odd"] or any(each.findings["features"] for each in described):
            warnings.warn(
                f"record {opaque.findings['odd']} of {opaque.shard.path!r} is not an Example, though others are, so "
                "these records can be read only as bytes. Leave that file out with a glob or a list.",
                stacklevel=2,
            )
        return (layout.RECORD_COLUMN,)
    usages: _Usages = {}
    for each in described:
        for section, key, *numbers in each.findings["features"]:
            _add(usages, (section, key), Usage(*numbers))
        if len(usages) > MAX_FEATURES:
            raise _too_many(each.shard.path)
    records = sum(each.findings["records"] for each in described)
    return tuple(
        _mixed(name, usages, described) if usages[name].kinds.bit_count() > 1 else _column(name, usages, records)
        for name in sorted(usages)
    )


def _mixed(name: tuple[int, str], usages: _Usages, described: Sequence[Description]) -> Column:
    """A column that stands for the feature, and raises when it is asked for."""
    places: dict[str, str] = {}
    for each in described:
        for section, key, kinds, *_ in each.findings["features"]:
            for kind, label in layout.KIND_NAMES.items():
                if (section, key) == name and kinds >> kind & 1:
                    places.setdefault(label, each.shard.path)
    found = " and ".join(f"{label} in {path!r}" for label, path in places.items())
    return Column(_column_name(name, usages), pa.null(), (), True, MIXED + found)


def _column_name(name: tuple[int, str], usages: _Usages) -> str:
    section, key = name
    return f"{key}[]" if section == Section.SEQUENCE and (Section.CONTEXT, key) in usages else key


def _column(name: tuple[int, str], usages: _Usages, records: int) -> Column:
    usage, title = usages[name], _column_name(name, usages)
    kinds = usage.kinds or usage.empty_kinds
    dtype = _TYPES[Kind(kinds.bit_length() - 1)] if kinds else pa.null()
    width = usage.longest if usage.shortest == usage.longest > 0 else None
    shape: tuple[int | None, ...] = () if width == 1 or not kinds else (width,)
    nullable = usage.records < records
    if name[0] == Section.CONTEXT:
        return Column(title, dtype, shape, nullable)
    encoding = layout.SEQUENCE if title == name[1] else layout.RENAMED_SEQUENCE
    if usage.gaps or None in shape:
        return Column(title, pa.list_(pa.list_(dtype)), (), nullable, encoding)
    return Column(title, dtype, (None, *shape), nullable, encoding)
