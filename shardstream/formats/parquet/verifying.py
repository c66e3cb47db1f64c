"""Check all of one shard: its footer, its index, every checksum, and that each row group decodes to its schema."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from shardstream.catalog import Catalog
from shardstream.errors import DamagedError, DataError
from shardstream.formats import Block
from shardstream.formats.parquet.footer import RESTORE
from shardstream.formats.parquet.index import Index
from shardstream.formats.parquet.reading import ParquetReader
from shardstream.formats.parquet.shard import OpenShard
from shardstream.manifest import Manifest, Shard

_PIECE_BYTES = 8 * 2**20
_WINDOW_BYTES = 32 * 2**20


def verify(catalog: Catalog, shard: Shard) -> Iterator[str]:
    schema = catalog.manifest.schema
    alone = Catalog(Manifest.of("parquet", schema, [shard]), catalog.data, catalog.home, catalog.held)
    reader = ParquetReader(alone, schema)
    try:
        opened = reader.shard(0)
        damaged: set[int] = set()
        if opened.index:
            yield from _check_bytes(catalog, opened, opened.index, damaged)
        # What our writer checksummed, it also encoded. Other files may have been damaged before they were indexed.
        if not (opened.index and opened.index.written):
            yield from _check_values(reader, opened, damaged)
    except DataError as error:
        yield str(error)
    finally:
        reader.close()


def _check_bytes(catalog: Catalog, opened: OpenShard, index: Index, damaged: set[int]) -> Iterator[str]:
    store, shard = catalog.data, opened.shard
    spans = index.offsets[index.chunks]
    cuts = sorted({index.mark_from(offset) for offset in range(0, shard.bytes, _PIECE_BYTES)} | {shard.bytes})
    crc32, sound = 0, True
    for start, end in pairwise(cuts):
        data = b""

        def checked(fetched: bytes, start: int = start) -> None:
            nonlocal data
            data = fetched
            if not index.matches(start, fetched):
                raise DamagedError(f"{opened.place}: bytes from {start} fail their checksum. {RESTORE}")

        try:
            store.read_checked(shard.path, start, end, checked)
        except DamagedError:
            if not data:
                raise
            sound = False
            for first, last in _bad_pieces(index, start, memoryview(data)):
                groups = np.flatnonzero(((spans[..., 0] < last) & (first < spans[..., 1])).any(axis=1)).tolist()
                if not groups or not damaged.issuperset(groups):
                    place = opened.where(groups) if groups else opened.place
                    yield f"{place}: bytes {first} to {last} fail their checksum. {RESTORE}"
                damaged.update(groups)
        crc32 = zlib.crc32(data, crc32)
    if sound and shard.checksum not in (None, f"crc32:{crc32:08x}"):
        yield f"{opened.place}: its checksum is crc32:{crc32:08x}, and the manifest has {shard.checksum}. {RESTORE}"


def _bad_pieces(index: Index, start: int, data: memoryview) -> Iterator[tuple[int, int]]:
    marks = index.offsets[(index.offsets >= start) & (index.offsets <= start + len(data))].tolist()
    return ((a, b) for a, b in pairwise(marks) if not index.matches(a, data[a - start : b - start]))


def _check_values(reader: ParquetReader, opened: OpenShard, damaged: set[int]) -> Iterator[str]:
    largest = max((segment.bytes / segment.records for segment in opened.shard.segments), default=1)
    step = max(int(_WINDOW_BYTES / max(largest, 1)), 1)
    for group, (first, last) in enumerate(pairwise(opened.starts.tolist())):
        try:
            for start in () if group in damaged else range(first, last, step):
                block = Block(0, start, min(start + step, last), streamed=last - first > step)
                reader.window([block], np.zeros(0, np.int64)).fetch(0)
        except DataError as error:
            yield str(error)
