"""Shuffle all of a task's records, in bounded memory.

Records gather into runs. Each run is shuffled and put in a local temporary file as equal slices; then the n-th slices
of all runs are read back together and shuffled again. A task that fits in one run never touches the disk.
"""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
import pyarrow as pa

from shardstream.building.spills import from_stream, to_stream
from shardstream.errors import StoreError

RUN_BYTES = 16 * 2**20
SLICES = 128  # of a run; also the most runs that are shuffled together
BATCH_BYTES = 2**21


def seeded(*parts: object) -> np.random.RandomState:
    """A generator seeded by `parts`: a RandomState, because NumPy keeps those streams the same across versions."""
    return np.random.RandomState(np.frombuffer(hashlib.sha256(repr(parts).encode()).digest(), "<u4"))


class ExternalShuffle:
    """Takes batches as ShardSink does, and passes their records on to `emit` in random order."""

    def __init__(
        self,
        emit: Callable[[pa.RecordBatch, float], None],
        conform: Callable[[pa.RecordBatch], pa.RecordBatch],
        random: np.random.RandomState,
    ) -> None:
        self._emit, self._conform, self._random = emit, conform, random
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = 0
        self._runs: list[list[tuple[int, int]]] = []  # the offset and length of each slice
        self._file: IO[bytes] | None = None
        self._received = self._emitted = 0

    def write(self, batch: pa.RecordBatch, share: float) -> None:
        self._held.append(batch)
        self._held_bytes += batch.nbytes
        self._received += len(batch)
        if self._held_bytes >= RUN_BYTES:
            self._store_run()
        if len(self._runs) >= SLICES:
            self._drain(share)

    def finish(self) -> None:
        if self._runs:
            self._store_run()
        self._drain(1.0)

    def close(self) -> None:
        if self._file is not None:
            file, self._file = self._file, None
            file.close()

    def _shuffled(self, slices: int | None = None) -> Iterator[pa.RecordBatch]:
        """Remove the records that are in memory, and yield them in random order."""
        held, self._held, self._held_bytes = [self._conform(batch) for batch in self._held if len(batch)], [], 0
        if not held:
            return
        whole = pa.Table.from_batches(held).combine_chunks()
        del held
        order = self._random.permutation(len(whole))
        for rows in np.array_split(order, slices or 1 + whole.nbytes // BATCH_BYTES):
            if len(rows):
                yield from whole.take(rows).to_batches()

    def _store_run(self) -> None:
        slices = []
        with _temporary_space():
            file = self._file = self._file or tempfile.TemporaryFile(prefix="shardstream-", buffering=0)  # noqa: SIM115
            for batch in self._shuffled(SLICES):
                data = memoryview(to_stream([batch]))
                slices.append((file.tell(), len(data)))
                while data:
                    data = data[file.write(data) :]
        self._runs.append(slices)

    def _drain(self, share: float) -> None:
        self._emit_held(share)
        for number in range(max(map(len, self._runs), default=0)):
            for offset, length in (run[number] for run in self._runs if number < len(run)):
                self._held += self._read(offset, length)
            self._emit_held(share)
        self._runs = []
        self.close()

    def _read(self, offset: int, length: int) -> list[pa.RecordBatch]:
        assert self._file is not None
        with _temporary_space():
            self._file.seek(offset)
            return from_stream(self._file.read(length))

    def _emit_held(self, share: float) -> None:
        for batch in self._shuffled():
            self._emitted += len(batch)
            self._emit(batch, share * self._emitted / self._received)


@contextmanager
def _temporary_space() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"shuffling cannot use its temporary file in {tempfile.gettempdir()}: {error}. Free space there, or set "
            "TMPDIR to a larger disk."
        ) from error
