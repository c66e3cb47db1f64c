"""Check all of one shard: its footer, its index, every checksum, and that each row group decodes to its schema."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from shardstream.errors import DamagedError, DataError
from shardstream.formats import Block, fetch_all
from shardstream.formats.catalog import Catalog
from shardstream.formats.damage import RESTORE, compare_checksum, first_reports
from shardstream.formats.parquet.index import ParquetIndex, decode_index
from shardstream.formats.parquet.reading import ParquetReader
from shardstream.formats.parquet.shard import OpenShard, name_groups
from shardstream.manifest import Manifest, Shard
from shardstream.storage import Store

_PIECE_BYTES = 8 * 2**20
_WINDOW_BYTES = 32 * 2**20


def verify(catalog: Catalog, shard: Shard) -> Iterator[str]:
    schema = tuple(column for column in catalog.manifest.schema if not column.is_unreadable)
    reader = ParquetReader(replace(catalog, manifest=Manifest.of("parquet", schema, [shard])), schema)
    index: ParquetIndex | None = None
    damaged: set[int] = set()
    reports: list[str] = []
    with _noting(reports):
        if shard.index:
            index = decode_index(catalog.read_index(shard), shard.bytes, catalog.home.locate(shard.index_path))
    with _noting(reports):
        if index and (entry := catalog.data.stat(shard.path)) and entry.size == shard.bytes:
            reports.extend(_check_bytes(catalog.data, shard, index, damaged))
    with _noting(reports), closing(reader):
        if shard.index and not index:  # page checksums can still speak for the records
            unindexed = Manifest.of("parquet", schema, [replace(shard, index=None)])
            reader.catalog = replace(catalog, manifest=unindexed)
        opened = reader.shard(0)
        # What our writer checksummed, it also encoded. Other files may have been damaged before they were indexed.
        if not (index and index.written):
            reports.extend(_check_values(reader, opened, damaged))
    yield from first_reports(catalog.data.locate(shard.path), reports)


@contextmanager
def _noting(reports: list[str]) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        reports.append(str(error))


def _check_bytes(store: Store, shard: Shard, index: ParquetIndex, damaged: set[int]) -> Iterator[str]:
    """Adds the row groups that fail to `damaged`."""
    place, spans = store.locate(shard.path), index.offsets[index.chunks]
    cuts = sorted({index.mark_from(offset) for offset in range(0, shard.bytes, _PIECE_BYTES)} | {shard.bytes})
    crc32, sound = 0, True
    for start, end in pairwise(cuts):
        try:
            crc32 = zlib.crc32(store.read_checked(shard.path, start, end, partial(_matching, index, start)), crc32)
        except DamagedError:
            sound = False
            for first, last in _bad_pieces(index, start, memoryview(store.read(shard.path, start, end))):
                groups = np.flatnonzero(((spans[..., 0] < last) & (first < spans[..., 1])).any(axis=1)).tolist()
                in_footer = first >= shard.bytes - shard.details.get("footer", 0)  # opening the shard reports that
                if not in_footer and not (groups and damaged.issuperset(groups)):
                    yield f"{name_groups(place, groups)}: bytes {first} to {last} fail their checksum. {RESTORE}"
                damaged.update(groups)
    if sound:
        yield from compare_checksum(place, shard, crc32)


def _matching(index: ParquetIndex, start: int, data: bytes) -> bytes:
    if not index.matches(start, data):
        raise DamagedError(f"bytes from {start} fail their checksum")
    return data


def _bad_pieces(index: ParquetIndex, start: int, data: memoryview) -> Iterator[tuple[int, int]]:
    marks = index.offsets[(index.offsets >= start) & (index.offsets <= start + len(data))].tolist()
    return ((a, b) for a, b in pairwise(marks) if not index.matches(a, data[a - start : b - start]))


def _check_values(reader: ParquetReader, opened: OpenShard, damaged: set[int]) -> Iterator[str]:
    for group, (first, last) in enumerate(pairwise(opened.starts.tolist())):
        if first == last or group in damaged:
            continue
        step = max(int(_WINDOW_BYTES / opened.record_bytes(group)), 1)
        try:
            for start in range(first, last, step):
                block = Block(0, start, min(start + step, last), streamed=last - first > step)
                fetch_all(reader.window([block], np.zeros(0, np.int64)))
        except DataError as error:
            yield str(error)
