"""Fetch the blocks of a shuffle window, from whichever sources they are in, and decode any part of it."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from shardstream.columns.buffers import Columns, join
from shardstream.formats import Block, Reader, Window, get_format
from shardstream.order.arrays import interval_of, ranges
from shardstream.order.plan import WindowRead
from shardstream.order.runs import RecordRanges
from shardstream.reading.blocks import BlockFinder
from shardstream.reading.chunks import Chunk, pads_in
from shardstream.reading.stream import Stream
from shardstream.runtime.threads import Scope, ThreadPool
from shardstream.storage import Store

SEALING_THREADS = 2  # each may hold a copy of a column


class LoadedWindow:
    """The fetched blocks of one shuffle window, from which chunks are decoded."""

    def __init__(
        self, stream: Stream, read: WindowRead, windows: dict[int, Window], sources: np.ndarray | None
    ) -> None:
        """`sources` has the source of each record to yield, or is None if there is only one window."""
        self._stream, self._windows = stream, windows
        self._ids = read.ids()
        self.size = len(self._ids)
        self._first_pad = self.size - read.pads
        self._slots = {} if sources is None else {source: np.flatnonzero(sources == source) for source in windows}

    def take(self, start: int, stop: int) -> Chunk:
        """Those of the records, after all the stream's stages."""
        chunk = Chunk(self._decode(start, stop), self._ids[start:stop].copy(), pads_in(start, stop, self._first_pad))
        for stage in self._stream.stages:
            chunk = stage(chunk)
        return chunk

    def _decode(self, start: int, stop: int) -> Columns:
        if not self._slots:
            return next(iter(self._windows.values())).take(start, stop)
        parts, filled = [], []
        for source, slots in self._slots.items():
            low, high = np.searchsorted(slots, [start, stop]).tolist()
            if low < high:
                parts.append(self._windows[source].take(low, high))
                filled.append(slots[low:high])
        return join(parts, np.argsort(np.concatenate(filled)))


class Fetcher:
    """Loads windows for one consumer. Its readers and request threads last as long as `scope`.

    `keep_files` keeps local files open. It suits only a reader that ends at its first error, since any other would not
    see that a file was restored.
    """

    def __init__(self, stream: Stream, scope: Scope, *, keep_files: bool = False) -> None:
        self._stream, self._scope, self._keep_files = stream, scope, keep_files
        self._pool = ThreadPool(scope, max(catalog.data.concurrency for catalog in stream.catalogs))
        self._sealing = self._pool if self._pool.size <= SEALING_THREADS else ThreadPool(scope, SEALING_THREADS)
        self._sources: dict[int, tuple[BlockFinder, Reader]] = {}
        self._stores: list[Store] = []

    def counters(self) -> Counter[str]:
        """Requests, bytes and retries so far."""
        return sum((Counter(store.counters()) for store in list(self._stores)), Counter())

    def load(self, read: WindowRead) -> LoadedWindow:
        owners = interval_of(self._stream.edges, read.blocks.firsts)
        blocks: dict[int, list[Block]] = {}
        places = np.empty(len(owners), np.int64)
        for source in np.unique(owners).tolist():
            own: RecordRanges = read.blocks.pick(owners == source)
            finder = self._open(source)[0]
            blocks[source], places[owners == source] = finder.find(own.firsts - self._stream.edges[source], own.counts)
        order = ranges(places, read.blocks.counts)[read.order]
        sources = np.repeat(owners, read.blocks.counts)[read.order] if len(blocks) > 1 else None
        room = self._stream.arena.room()
        windows = {
            source: self._open(source)[1].window(
                own_blocks, order if sources is None else order[sources == source], room
            )
            for source, own_blocks in blocks.items()
        }
        wanted = [(windows[source], number) for source in blocks for number in range(len(blocks[source]))]
        self._pool.map(lambda block: block[0].fetch(block[1]), wanted, self._requests_at_once(blocks))
        for window in windows.values():
            window.seal(self._sealing.map)
        return LoadedWindow(self._stream, read, windows, sources)

    def _requests_at_once(self, blocks: dict[int, list[Block]]) -> int:
        """A block on its way is held twice, outside the window. So few enough go at once to fill a quarter of one."""
        size = sum(
            sum(block.stop - block.start for block in own) * self._stream.fetched_record_bytes[source]
            for source, own in blocks.items()
        )
        return max(4, int(self._stream.settings.window_bytes / 4 * sum(map(len, blocks.values())) / max(size, 1)))

    def _open(self, source: int) -> tuple[BlockFinder, Reader]:
        if source not in self._sources:
            catalog = self._stream.catalogs[source]
            catalog = replace(catalog, data=self._scoped(catalog.data), home=self._scoped(catalog.home))
            reader = get_format(catalog.manifest.format).reader(catalog, self._stream.schemas[source])
            self._scope.after_close(reader.close)
            self._sources[source] = BlockFinder(catalog.manifest, self._stream.settings), reader
        return self._sources[source]

    def _scoped(self, store: Store) -> Store:
        scoped = store.scoped(keep_files=self._keep_files)
        self._scope.on_close(scoped.cancel)
        self._stores.append(scoped)
        return scoped
