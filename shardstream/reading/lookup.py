"""Fetch records by their ids."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardstream.order.arrays import bounds, cut, interval_of
from shardstream.order.dealing import Intervals
from shardstream.order.plan import WindowRead
from shardstream.order.runs import RecordRanges
from shardstream.order.settings import record_bytes
from shardstream.reading.chunks import Chunk, join_chunks
from shardstream.reading.fetching import Fetcher
from shardstream.reading.stages import Deliver
from shardstream.reading.stream import Stream
from shardstream.runtime.threads import Scope


class Lookup:
    """Random access to a stream's records. Its threads and caches belong to one process, and start on first use."""

    def __init__(self, stream: Stream, deliver: Deliver | None = None) -> None:
        self.stream, self._deliver = stream, deliver
        self._segments = np.concatenate([layout.segments for layout in stream.layouts])
        self._edges = bounds(self._segments[:, 0])
        self._by_process: dict[int, tuple[Scope, Fetcher, threading.Lock]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookup, (self.stream, self._deliver)

    def take(self, ids: Sequence[int] | np.ndarray, draw: int = 0) -> Chunk:
        """The records `ids`, of which there is at least one, in that order. Each unit is read once.

        The decoders' random choices are seeded with the numbers from `draw` on.
        """
        wanted = np.asarray(ids, np.int64)
        by_id = np.argsort(wanted, kind="stable")
        distinct, repeats = np.unique(wanted, return_counts=True)
        segment = interval_of(self._edges, distinct)
        table = self._segments[segment]
        units = distinct - (distinct - self._edges[segment]) % table[:, 1]
        unit_bytes = np.minimum(table[:, 1], table[:, 0]) * record_bytes(table)
        cuts = cut(unit_bytes * (np.diff(units, prepend=-1) != 0), self.stream.settings.window_bytes)
        spans = RecordRanges(distinct, np.ones_like(distinct), segment)
        _, fetcher, lock = self._own()
        parts = []
        with lock:
            for start, stop in zip(cuts[:-1].tolist(), cuts[1:].tolist(), strict=True):
                order = np.repeat(np.arange(stop - start), repeats[start:stop])  # each repeat gets values of its own
                draws, draw = Intervals.one(draw, draw + len(order)), draw + len(order)
                window = fetcher.load(WindowRead(spans.pick(slice(start, stop)), order, 0, draws))
                parts.append(window.take(0, len(order)))
                del window
        return join_chunks(parts, by_id.argsort())

    def close(self) -> None:
        if own := self._by_process.pop(os.getpid(), None):
            own[0].close()

    def _own(self) -> tuple[Scope, Fetcher, threading.Lock]:
        pid = os.getpid()
        if pid not in self._by_process:
            scope = Scope()
            weakref.finalize(self, scope.close)
            self._by_process.setdefault(
                pid, (scope, Fetcher(self.stream, scope, deliver=self._deliver), threading.Lock())
            )
        return self._by_process[pid]
