"""Reads all of a shard and reports its damage, unit by unit, so that one bad record does not hide the next."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from functools import partial

from shardstream.errors import DataError
from shardstream.formats.catalog import Catalog
from shardstream.formats.damage import RESTORE, compare_checksum, first_reports, missing
from shardstream.formats.tfrecord.blocks import IndexedShard
from shardstream.formats.tfrecord.index import TFRecordIndex, load_index
from shardstream.formats.tfrecord.streams import Scanner, detect_compression
from shardstream.manifest import Shard
from shardstream.storage import Entry, Store

_RUN_BYTES = 4 * 2**20


def verify(catalog: Catalog, shard: Shard) -> Iterator[str]:
    place, index = catalog.data.locate(shard.path), None
    try:
        index = load_index(catalog, shard)
    except DataError as error:
        yield str(error)
    entry = catalog.data.stat(shard.path)
    if entry is None:
        yield str(missing(place))
        return
    if entry.size != shard.bytes:
        yield f"{place}: the shard has {entry.size} bytes, and the manifest says {shard.bytes}. {RESTORE}"
    if index is not None and index.compression == "none" and entry.size >= shard.bytes:
        reports = _by_units(IndexedShard(catalog.data, shard.path, shard.bytes, index), shard)
    else:
        reports = _by_scan(catalog.data, entry, shard, index)
    yield from first_reports(place, reports)


def _by_units(source: IndexedShard, shard: Shard) -> Iterator[str]:
    offsets, first, crc, sound = source.index.offsets, 0, 0, True
    while first < len(offsets) - 1:
        last = max(first + 1, int(offsets.searchsorted(offsets[first] + _RUN_BYTES, "right")) - 1)
        try:
            crc = zlib.crc32(source.store.rechecking(partial(_checked, source, first, last)), crc)
        except DataError as error:
            sound = False
            yield from _each_damage(source, first, last) or [str(error)]
        first = last
    if sound:
        yield from compare_checksum(source.store.locate(shard.path), shard, crc)


def _read(source: IndexedShard, first: int, last: int) -> memoryview:
    return memoryview(source.store.read(source.path, source.index.offsets[first], source.index.offsets[last]))


def _checked(source: IndexedShard, first: int, last: int) -> memoryview:
    data = _read(source, first, last)
    source.check(data, first, last)
    return data


def _each_damage(source: IndexedShard, first: int, last: int) -> list[str]:
    data, reports = _read(source, first, last), []
    bounds = source.index.offsets - source.index.offsets[first]
    for unit in range(first, last):
        try:
            source.check(data[bounds[unit] : bounds[unit + 1]], unit, unit + 1)
        except DataError as error:
            reports.append(str(error))
    return reports


def _by_scan(store: Store, entry: Entry, shard: Shard, index: TFRecordIndex | None) -> Iterator[str]:
    """For a shard that cannot be entered in the middle. It stops at the first damage."""
    records = total = 0
    try:
        scanner = Scanner(store, entry, detect_compression(store, entry) if index is None else index.compression)
        for frames in scanner:
            records, total = records + len(frames.marks), total + int(frames.marks.sum(dtype="u8"))
    except DataError as error:
        yield str(error)
        return
    place = store.locate(shard.path)
    if records != shard.records:
        yield f"{place}: the shard has {records} records, and the manifest says {shard.records}. {RESTORE}"
    elif index is not None and not index.sampled and total % 2**32 != index.sums[-1]:
        yield f"{place}: the records are not those that were indexed, so the shard was replaced. {RESTORE}"
    else:
        yield from compare_checksum(place, shard, scanner.crc)
