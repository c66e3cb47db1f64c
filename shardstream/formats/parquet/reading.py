"""Read blocks of Parquet shards into windows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Sequence
from itertools import accumulate
from threading import Lock
from typing import Any

import numpy as np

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
BATCH_BYTES = 2**20, 8 * 2**20  # the least and the most that is decoded at once from a row group that is streamed
_COLUMN_BYTES = 256 * 2**10  # of such a batch: each column of each batch costs several calls
_PARSED_BYTES_PER_CHUNK = 1000


def footer_cache() -> SharedCache[Footer]:
    def weigh(footer: Footer) -> int:
        return footer.length + _PARSED_BYTES_PER_CHUNK * footer.metadata.num_columns * (len(footer.rows) + 1)

    return SharedCache(FOOTER_CACHE_BYTES, weigh)


class RowGroupCursor:
    """A place in a row group that is read front to back."""

    def __init__(self, shard: OpenShard, group: int) -> None:
        self.position = int(shard.starts[group])
        self._batches = shard.stream(group, min(max(BATCH_BYTES[0], _COLUMN_BYTES * len(shard.schema)), BATCH_BYTES[1]))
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
        self.cursors: Cursors[RowGroupCursor] = Cursors()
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
        self.cursors.close()


class ParquetWindow:
    def __init__(self, reader: ParquetReader, blocks: Sequence[Block], order: np.ndarray, allocate: Allocate) -> None:
        self._reader, self._allocate = reader, allocate
        self._blocks = blocks
        self._firsts = list(accumulate((block.stop - block.start for block in blocks), initial=0))
        if len(order) and not 0 <= order.min() <= order.max() < self._firsts[-1]:
            raise IndexError("the order names a record outside the window")
        self._buffers = {
            column.name: make_buffer(column, self._firsts[-1], order, allocate) for column in reader.schema
        }
        self._lock = Lock()
        self._unread = Counter(block.shard for block in blocks)
        self._together = fetched_together(blocks)

    def fetch(self, number: int) -> None:
        block, numbers = self._blocks[number], self._together[number]
        if not numbers:
            return
        shard = self._reader.shard(block.shard)
        for each in numbers:
            if self._blocks[each].start < self._blocks[each].stop:
                (self._stream if block.streamed else self._read)(shard, each)
        with self._lock:
            self._unread[block.shard] -= len(numbers)
            last = not self._unread[block.shard]
        if last:
            shard.confirm_unchanged()

    def _read(self, shard: OpenShard, number: int) -> None:
        block, first, last = self._blocks[number], self._firsts[number], self._firsts[number + 1]
        groups = shard.groups(block.start, block.stop)
        if (shard.starts[groups[0]], shard.starts[groups[-1] + 1]) != (block.start, block.stop):
            raise IndexError(f"{block} is neither whole row groups nor streamed")
        dense: dict[str, Any] = self._buffers  # only those are asked for
        arrays = shard.read(groups, lambda name: dense[name].room(first, last), self._allocate)
        with shard.naming(groups):
            self._put(first, arrays)

    def _stream(self, shard: OpenShard, number: int) -> None:
        block = self._blocks[number]
        (group,) = shard.groups(block.start, block.stop)
        end = int(shard.starts[group + 1])

        def attempt() -> None:
            with self._reader.cursors.at(
                (block.shard, group), block.start, end, lambda: RowGroupCursor(shard, group)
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
