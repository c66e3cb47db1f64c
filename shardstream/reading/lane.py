"""Read one lane in the background: fetch the next window while decoding this one, a few chunks ahead."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial

import numpy as np

from shardstream.order.interface import Plan
from shardstream.order.plan import WindowRead
from shardstream.reading.chunks import Chunk
from shardstream.reading.fetching import Fetcher, LoadedWindow
from shardstream.reading.stages import Deliver
from shardstream.reading.stream import Stream
from shardstream.runtime.threads import Scope, ThreadPool

CHUNK_BYTES = 4 * 2**20  # records are decoded this much at a time, so that small batches cost no call each
DECODING_THREADS = 2
LARGE_RECORD_BYTES = 2**15  # decoding these is copying, which one thread does as fast as two, with half the heap


def chunk_bytes(stream: Stream) -> float:
    """Each column that is not dense costs several calls a chunk, so a table with many gets larger chunks."""
    costly = sum(not column.dense for column in stream.schemas[0])
    return min(CHUNK_BYTES, stream.settings.window_bytes // 16) * min(max(1, costly / 4), 3)


class LaneReader:
    """The chunks of one consumer, from the plan's position on. Reading starts at once, and ends with `scope`.

    At most two windows are in memory. `ahead` chunks wait decoded, each of at least one batch. `deliver` and
    `cores` are as for a `Fetcher`.
    """

    def __init__(
        self,
        stream: Stream,
        plan: Plan,
        rank: int,
        worker: int,
        scope: Scope,
        ahead: int = 2,
        *,
        deliver: Deliver | None = None,
        cores: int = 1,
    ) -> None:
        self._decoded_bytes = stream.decoding.record_bytes
        self._plan, self._scope = plan, scope
        self._chunk_bytes = chunk_bytes(stream)
        self._reads = plan.reads(rank, worker)
        # First to start and last to end: glibc then gives each pass's decoders the heaps that the last pass's had,
        # instead of filling another with freed batches.
        scope.after_close((outer := Scope(scope.timeout)).close)
        records, _, size = np.sum([layout.segments.sum(axis=0) for layout in stream.layouts], axis=0).tolist()
        only_copied = size >= records * LARGE_RECORD_BYTES and not self._decoded_bytes
        self._decoding = ThreadPool(outer, 1 if only_copied else DECODING_THREADS, eager=True)
        self._fetcher = Fetcher(stream, scope, keep_files=True, deliver=deliver, cores=cores)
        self._loading = ThreadPool(scope, 1)
        self._futures = scope.background(self._schedule(), ahead)

    def __iter__(self) -> Iterator[Chunk]:
        return map(self._scope.result, self._futures)

    def counters(self) -> Counter[str]:
        return self._fetcher.counters()

    def _schedule(self) -> Iterator[Future[Chunk]]:
        batch_size = self._plan.position.topology.batch_size
        yielded = 0
        upcoming = self._loading.submit(self._load_next)
        while (current := self._scope.result(upcoming)) is not None:
            upcoming = self._loading.submit(self._load_next)
            loaded, step = current
            recent: deque[Future[Chunk]] = deque()
            # Chunks end where batches do, so only a batch that straddles two windows is ever copied together.
            start, stop = 0, -yielded % batch_size or step
            while start < loaded.size:
                recent.append(self._decoding.submit(partial(loaded.take, start, min(stop, loaded.size))))
                yield recent[-1]
                while recent and recent[0].done():
                    recent.popleft()
                start, stop = stop, stop + step
            yielded += loaded.size
            del current, loaded
            while recent:  # this window must be gone before the one after next is fetched
                self._scope.result(recent.popleft())

    def _load_next(self) -> tuple[LoadedWindow, int] | None:
        read = next(self._reads, None)
        return None if read is None else (self._fetcher.load(read), self._chunk_records(read))

    def _chunk_records(self, read: WindowRead) -> int:
        batch_size = self._plan.position.topology.batch_size
        record_bytes = max(self._plan.record_bytes(read), self._decoded_bytes)
        return max(1, int(self._chunk_bytes / record_bytes) // batch_size) * batch_size
