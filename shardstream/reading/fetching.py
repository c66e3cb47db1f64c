"""Fetch the blocks of a shuffle window, from whichever sources they are in, and decode any part of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from shardstream.columns.buffers import Columns, join, lengths_of
from shardstream.formats import Block, Reader, Window, get_format
from shardstream.order.arrays import interval_of, ranges
from shardstream.order.plan import WindowRead
from shardstream.order.runs import RecordRanges
from shardstream.reading.blocks import BlockFinder
from shardstream.reading.chunks import Chunk, pads_in
from shardstream.reading.stages import Deliver, Stage
from shardstream.reading.stream import Stream
from shardstream.runtime.threads import Map, Scope, ThreadPool
from shardstream.storage import Store

SEALING_THREADS = 2  # each may hold a copy of a column
_MEASURED_PARTS = 32  # a window that is grouped by length is decoded in so many parts, to measure its records


class LoadedWindow:
    """The fetched blocks of one shuffle window, from which chunks are decoded."""

    def __init__(
        self,
        stream: Stream,
        read: WindowRead,
        windows: dict[int, Window],
        sources: np.ndarray | None,
        stages: Callable[[Chunk], Chunk],
    ) -> None:
        """`sources` has the source of each record of the order, or is None if there is only one window."""
        self._windows, self._stages, self._sources = windows, stages, sources
        self._ids = read.ids()
        self._draws = read.draws.values() if read.draws and stream.decoding.is_random else None
        self._picks: np.ndarray | None = None
        if sources is not None:
            self._places = np.empty(len(sources), np.int64)  # of each record in its own window's order
            for own in (sources == source for source in windows):
                self._places[own] = np.arange(own.sum())
        if read.grouping and (name := stream.settings.group_by) is not None:
            step = -(-len(self._ids) // _MEASURED_PARTS)
            parts = (self._decode(slice(at, at + step))[name] for at in range(0, len(self._ids), step))
            self._picks = read.grouping.picks(np.concatenate([lengths_of(part) for part in parts]))
        self.size = len(self._ids if self._picks is None else self._picks)
        self._first_pad = self.size - read.pads

    def ids(self) -> np.ndarray:
        """Of the records to yield."""
        return self._ids if self._picks is None else self._ids[self._picks]

    def take(self, start: int, stop: int) -> Chunk:
        """Those of the records, after all stages."""
        rows = slice(start, stop) if self._picks is None else self._picks[start:stop]
        pads, draws = pads_in(start, stop, self._first_pad), None if self._draws is None else self._draws[rows]
        return self._stages(Chunk(self._decode(rows), self._ids[rows].copy(), pads, draws=draws))

    def _decode(self, rows: slice | np.ndarray) -> Columns:
        if self._sources is None:
            return next(iter(self._windows.values())).take(rows)
        sources, places = self._sources[rows], self._places[rows]
        by_source = np.argsort(sources, kind="stable")
        present, firsts = np.unique(sources[by_source], return_index=True)
        groups = zip(present.tolist(), np.split(places[by_source], firsts[1:]), strict=True)
        return join([self._windows[source].take(own) for source, own in groups], by_source.argsort())


class Fetcher:
    """Loads windows for one consumer. Its readers and request threads last as long as `scope`.

    `keep_files` keeps local files open. It suits only a reader that ends at its first error, since any other would not
    see that a file was restored. Chunks end with `deliver`, which by default makes lists of all columns that are not
    dense. Decoders may use `cores` threads beside the caller's.
    """

    def __init__(
        self, stream: Stream, scope: Scope, *, keep_files: bool = False, deliver: Deliver | None = None, cores: int = 0
    ) -> None:
        self._stream, self._scope, self._keep_files = stream, scope, keep_files
        self._pool = ThreadPool(scope, max(catalog.data.concurrency for catalog in stream.catalogs))
        self._sealing = self._pool if self._pool.size <= SEALING_THREADS else ThreadPool(scope, SEALING_THREADS)
        self._sources: dict[int, tuple[BlockFinder, Reader]] = {}
        self._stores: list[Store] = []
        last = deliver or Deliver(tuple(column for column in stream.schema if not column.dense))
        self._stages = partial(_through, [*stream.stages, last], ThreadPool(scope, cores).map if cores else map)

    def counters(self) -> Counter[str]:
        """Requests, bytes and retries so far."""
        return sum((Counter(store.counters()) for store in list(self._stores)), Counter())

    def load(self, read: WindowRead) -> LoadedWindow:
        if read.grouping:  # which records it yields is known only once all have been measured
            read = read._replace(order=read.grouping.order)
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
        fetches = [fetch for window in windows.values() for fetch in window.fetches()]
        self._pool.map(lambda fetch: fetch(), fetches, self._requests_at_once(blocks, len(fetches)))
        for window in windows.values():
            window.seal(self._sealing.map)
        return LoadedWindow(self._stream, read, windows, sources, self._stages)

    def _requests_at_once(self, blocks: dict[int, list[Block]], fetches: int) -> int:
        """A block on its way is held twice, outside the window. So few enough go at once to fill a quarter of one."""
        size = sum(
            sum(block.stop - block.start for block in own) * self._stream.fetched_record_bytes[source]
            for source, own in blocks.items()
        )
        return max(
            4, int(self._stream.settings.window_bytes / 4 * max(fetches, sum(map(len, blocks.values()))) / max(size, 1))
        )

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


def _through(stages: list[Stage], map: Map, chunk: Chunk) -> Chunk:
    for stage in stages:
        chunk = stage(chunk, map)
    return chunk
