"""File objects through which pyarrow sees only bytes that have been fetched and checked."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa

from shardstream.formats.traits import PARQUET
from shardstream.native.kernels import OFFSET_BITS, scatter

Span = tuple[int, int]

_GAP_SHARE = 0.05  # of a chunk's size: what may be fetched in vain to save a request
_STREAM_BYTES = PARQUET.streamed_request_bytes  # what one stream reads ahead, over all its columns


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start - merged[-1][1] <= (end - start) * _GAP_SHARE:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


class _RangeFile:
    closed = False

    def __init__(self, size: int) -> None:
        self._size = size
        self._position = 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        pass

    def read_buffer(self, size: int) -> pa.Buffer:
        data = self.slice(self._position, self._position + size)
        self._position += len(data)
        return data

    read = read_buffer  # pyarrow copies from any buffer, so bytes would be one copy more

    def slice(self, start: int, end: int) -> pa.Buffer:
        raise NotImplementedError


class HeldFile(_RangeFile):
    """A few ranges of a file, in memory. A read outside them comes back short, which pyarrow takes for damage."""

    def __init__(self, size: int, starts: Sequence[int], buffers: Sequence[pa.Buffer]) -> None:
        super().__init__(size)
        self._starts = starts
        self._buffers = buffers
        self._views = tuple(memoryview(buffer).cast("B") for buffer in buffers)

    def view(self, start: int, end: int) -> memoryview:
        """Like `slice`, for a range that is known to be held, at a fraction of the cost."""
        at = bisect_right(self._starts, start) - 1
        return self._views[at][start - self._starts[at] : end - self._starts[at]]

    def copy(self, starts: list[int], outs: list[np.ndarray]) -> None:
        """Fill each of `outs` from its start in the file."""
        slices = np.empty((len(outs), 2), np.int64)
        slices[:, 0], slices[:, 1] = starts, [out.nbytes for out in outs]
        numbers = np.searchsorted(self._starts, slices[:, 0], side="right") - 1 if len(self._starts) > 1 else 0
        slices[:, 0] += (numbers << OFFSET_BITS) - np.array(self._starts)[numbers]
        scatter(self._views, slices, outs)

    def slice(self, start: int, end: int) -> pa.Buffer:
        at = bisect_right(self._starts, start) - 1
        return self._buffers[at][start - self._starts[at] : end - self._starts[at]] if at >= 0 else pa.py_buffer(b"")


class StreamedFile(_RangeFile):
    """Column chunks that are each read front to back, a piece at a time.

    `fetch(start, end)` gives at least that range. It is asked to start only where a chunk does or its last piece ended.
    `chunks` counts all those of the row group that are being read, which share the room to read ahead.
    """

    def __init__(self, size: int, spans: Sequence[Span], fetch: Callable[[int, int], pa.Buffer], chunks: int) -> None:
        super().__init__(size)
        self._spans = sorted(spans)
        self._fetch = fetch
        self._step = _STREAM_BYTES // max(chunks, 4)
        self._held = [(start, pa.py_buffer(b"")) for start, _ in self._spans]

    def slice(self, start: int, end: int) -> pa.Buffer:
        at = max(bisect_right(self._spans, (start, self._size + 1)) - 1, 0)
        first, held = self._held[at]
        reach, end = first + len(held), min(end, self._spans[at][1])
        if start < first:
            return pa.py_buffer(b"")
        if end <= reach:
            return held[start - first : end - first]
        piece = self._fetch(reach, min(max(end, reach + self._step), self._spans[at][1]))
        used_up = end == reach + len(piece) == self._spans[at][1]  # a chunk may be one large page
        self._held[at] = (end, pa.py_buffer(b"")) if used_up and end - start > self._step else (reach, piece)
        rest = piece[max(start - reach, 0) : end - reach]
        return rest if start >= reach else pa.py_buffer(b"".join([held[start - first :], rest]))
