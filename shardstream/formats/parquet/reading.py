"""Read blocks of Parquet shards into windows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Generator, Sequence
from functools import partial
from itertools import accumulate
from threading import Lock
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.columns.buffers import Columns
from shardstream.columns.schema import Schema
from shardstream.formats import Block, fetched_together
from shardstream.formats.caching import Cursors, SharedCache
from shardstream.formats.catalog import Catalog
from shardstream.formats.parquet.buffers import make_buffer, take_all
from shardstream.formats.parquet.footer import Footer
from shardstream.formats.parquet.shard import Arrays, OpenShard
from shardstream.runtime.memory import Allocate, from_heap
from shardstream.runtime.threads import Map

SHARD_CACHE_BYTES = 48 * 2**20
FOOTER_CACHE_BYTES = 48 * 2**20
STREAM_BATCH_BYTES = 2**20
MAX_BANDS = 12
_WHOLE_BAND_BYTES = 16 * 2**20
_BAND_BATCH_BYTES = 2**17, 4 * 2**20  # the least and the most of one of several bands that is decoded at once
_LARGE_POOL_BYTES = 64 * 2**20
_PARSED_BYTES_PER_CHUNK = 1000


def footer_cache() -> SharedCache[Footer]:
    def weigh(footer: Footer) -> int:
        return footer.length + _PARSED_BYTES_PER_CHUNK * footer.metadata.num_columns * (len(footer.rows) + 1)

    return SharedCache(FOOTER_CACHE_BYTES, weigh)


class RowGroupCursor:
    """A place in some columns of a row group that is read front to back."""

    def __init__(self, shard: OpenShard, group: int, columns: Schema, batch_bytes: int | None) -> None:
        self.position = int(shard.starts[group])
        self._batches = shard.stream(group, columns, batch_bytes)
        self._arrays: Arrays = {}
        self._first = self._end = self.position  # the records that `_arrays` holds

    def read(self, start: int, stop: int) -> Generator[tuple[int, Arrays], None, None]:
        """Records [start, stop) in pieces, each with the number of its first record."""
        self.position = start
        while self.position < stop:
            while self._end <= self.position:
                rows, self._arrays = next(self._batches)
                self._first, self._end = self._end, self._end + rows
            end = min(stop, self._end)
            yield self.position, _sliced(self._arrays, self.position - self._first, end - self._first)
            self.position = end

    def close(self) -> None:
        self._batches.close()


def _batch_bytes(shard: OpenShard, group: int, band: Schema, wanted: int) -> int | None:
    """How much of a band to decode at once, when `wanted` of its records are asked for. None is all of it.

    That suits a small band of which much is wanted. It saves copies, and takes no more memory than the pages of writers
    that make one page of each column.
    """
    rows, record_bytes = int(shard.rows[group]), shard.record_bytes(group, band)
    if rows * record_bytes <= _WHOLE_BAND_BYTES and 3 * wanted >= rows:
        return None
    return (
        STREAM_BATCH_BYTES
        if len(band) == len(shard.schema)
        else int(np.clip(wanted * record_bytes, *_BAND_BATCH_BYTES))
    )


def _sliced(arrays: Arrays, start: int, stop: int) -> Arrays:
    sliced: Arrays = {}
    for name, pieces in arrays.items():
        firsts = accumulate(map(len, pieces), initial=0)
        parts = (piece[max(start - at, 0) : max(stop - at, 0)] for piece, at in zip(pieces, firsts, strict=False))
        sliced[name] = [part for part in parts if len(part)]
    return sliced


class ParquetReader:
    def __init__(self, catalog: Catalog, schema: Schema) -> None:
        self.catalog = catalog
        self.schema = schema
        self.cursors = [Cursors[RowGroupCursor]() for _ in range(MAX_BANDS)]
        self._shards: SharedCache[OpenShard] = SharedCache(SHARD_CACHE_BYTES, lambda shard: shard.nbytes)
        self._footers = footer_cache()

    def shard(self, number: int) -> OpenShard:
        catalog = self.catalog
        return self._shards.get(
            number, lambda: OpenShard(catalog, catalog.manifest.shard(number), self.schema, self._footers, codes=True)
        )

    def window(self, blocks: Sequence[Block], order: np.ndarray, allocate: Allocate = from_heap) -> ParquetWindow:
        return ParquetWindow(self, blocks, order, allocate)

    def close(self) -> None:
        for cursors in self.cursors:
            cursors.close()

    def bands(self, number: int) -> list[Schema]:
        """The columns of a shard in a few sets of about equal size, the largest first.

        A row group that is streamed is read a band at a time. Threads can then share it, a batch has more rows and
        so costs fewer calls, and a band that has reached the end frees its pages before the next takes any.
        """
        decoded = self.catalog.manifest.shard(number).decoded
        sizes = {column: decoded.get(column.name, 0) + 1 for column in self.schema}
        total = sum(sizes.values())
        bands: dict[int, Schema] = {}
        for (column, size), end in zip(sizes.items(), accumulate(sizes.values()), strict=True):
            band = (2 * end - size) * MAX_BANDS // (2 * total)
            bands[band] = (*bands.get(band, ()), column)
        return sorted(bands.values(), key=lambda columns: -sum(map(sizes.__getitem__, columns))) or [()]


class ParquetWindow:
    def __init__(self, reader: ParquetReader, blocks: Sequence[Block], order: np.ndarray, allocate: Allocate) -> None:
        self._reader, self._allocate = reader, allocate
        self._blocks = blocks
        self._firsts = list(accumulate((block.stop - block.start for block in blocks), initial=0))
        if len(order) and not 0 <= order.min() <= order.max() < self._firsts[-1]:
            raise IndexError("the order names a record outside the window")
        if self._firsts[-1] < 2**31:  # every column is gathered by it, so half its size in the cache counts
            order = order.astype(np.int32)
        self._buffers = {
            column.name: make_buffer(column, self._firsts[-1], order, allocate) for column in reader.schema
        }
        self._lock = Lock()
        self._unread: Counter[int] = Counter()  # the fetches that each shard has left

    def fetches(self) -> list[Callable[[], None]]:
        fetches: list[Callable[[], None]] = []
        for numbers in fetched_together(self._blocks):
            first, readers = self._blocks[numbers[0]], list[Callable[[OpenShard, int], None]]([self._read])
            if first.streamed:
                readers = [partial(self._stream, *band) for band in enumerate(self._reader.bands(first.shard))]
            fetches += [partial(self._fetch, first.shard, numbers, read) for read in readers]
            self._unread[first.shard] += len(readers)
        return fetches

    def _fetch(self, number: int, blocks: list[int], read: Callable[[OpenShard, int], None]) -> None:
        shard = self._reader.shard(number)
        for each in blocks:
            if self._blocks[each].start < self._blocks[each].stop:
                read(shard, each)
        with self._lock:
            self._unread[number] -= 1
            last = not self._unread[number]
            window_done = last and not self._unread.total()
        if last:
            shard.confirm_unchanged()
        if window_done and pa.total_allocated_bytes() > _LARGE_POOL_BYTES and any(b.streamed for b in self._blocks):
            pa.default_memory_pool().release_unused()  # or Arrow's allocator would keep as much again in freed pages

    def _read(self, shard: OpenShard, number: int) -> None:
        block, first, last = self._blocks[number], self._firsts[number], self._firsts[number + 1]
        groups = shard.groups(block.start, block.stop)
        if (shard.starts[groups[0]], shard.starts[groups[-1] + 1]) != (block.start, block.stop):
            raise IndexError(f"{block} is neither whole row groups nor streamed")
        dense: dict[str, Any] = self._buffers  # only those are asked for
        arrays = shard.read(groups, lambda name: dense[name].room(first, last), self._allocate)
        with shard.naming(groups):
            self._put(first, arrays)

    def _stream(self, band: int, columns: Schema, shard: OpenShard, number: int) -> None:
        block = self._blocks[number]
        (group,) = shard.groups(block.start, block.stop)
        end = int(shard.starts[group + 1])
        batch_bytes = _batch_bytes(shard, group, columns, block.stop - block.start)

        def attempt() -> None:
            with self._reader.cursors[band].at(
                (block.shard, group), block.start, end, lambda: RowGroupCursor(shard, group, columns, batch_bytes)
            ) as cursor:
                for start, arrays in cursor.read(block.start, block.stop):
                    with shard.naming([group]):
                        self._put(self._firsts[number] + start - block.start, arrays)

        if shard.index and shard.index.written:
            attempt()  # each piece is fetched again as it fails; only a page checksum calls for starting over
        else:
            self._reader.catalog.data.rechecking(attempt)

    def _put(self, first: int, arrays: Arrays) -> None:
        for name, pieces in arrays.items():
            at = first
            for piece in pieces:
                self._buffers[name].put(at, piece)
                at += len(piece)

    def seal(self, map: Map = map) -> None:
        list(map(lambda buffer: buffer.seal(), self._buffers.values()))

    def take(self, rows: slice | np.ndarray) -> Columns:
        return take_all(self._buffers, rows)
