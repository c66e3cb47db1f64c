"""How a window keeps each column between decoding and handing out, without ever holding it twice.

Threads `put` the pieces of a column, each at the number of its first record. `seal` comes once, and then `take`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from shardstream.columns.schema import Column, is_list
from shardstream.columns.values import byte_spans, check_shapes, dense_view, flatten, measure, not_utf8, to_values
from shardstream.formats.parquet.layout import Blobs, Rows, is_wide
from shardstream.native.kernels import OFFSET_BITS, gather, scatter, to_bytes
from shardstream.runtime.memory import Allocate

_NARROW_BYTES = 32  # a smaller record wastes most of the cache line that fetching it from memory costs
_JOINED_BYTES = 2**20, 256 * 2**20  # the least and the most that small pieces are joined into
_JOINED_PIECES = 8


class ColumnBuffer(Protocol):
    def put(self, at: int, array: pa.Array) -> None: ...

    def seal(self) -> None: ...

    def take(self, start: int, stop: int) -> Any: ...


def make_buffer(column: Column, records: int, order: np.ndarray, allocate: Allocate) -> ColumnBuffer:
    if is_wide(column):
        return WideBuffer(column, order, allocate)
    if column.dense:
        return DenseBuffer(column, records, order, allocate)
    if column.shape == (None,) and column.numpy is not None:
        return SliceBuffer(column, records, order, allocate)
    if not column.shape and column.dtype in (pa.binary(), pa.string()):
        return SliceBuffer(column, records, order, allocate)
    return ArrowBuffer(column, order)


def _array(allocate: Allocate, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return allocate(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


class DenseBuffer:
    """One array. A narrow column is put in order once, while it fits the cache; wide rows are gathered when taken."""

    def __init__(self, column: Column, records: int, order: np.ndarray, allocate: Allocate) -> None:
        self._column = column
        self._order: np.ndarray | None = order
        self.data = _array(allocate, (records, *(size or 0 for size in column.shape)), column.numpy)

    @property
    def in_order(self) -> bool:
        return self._order is None

    def room(self, start: int, stop: int) -> np.ndarray:
        return self.data[start:stop]

    def put(self, at: int, array: pa.Array) -> None:
        self.room(at, at + len(array))[:] = dense_view(array, self._column)

    def seal(self) -> None:
        order = self._order
        # When few of the records are wanted, as in a look-up, they are not worth a pass over all of them.
        if order is None or self.data[:1].nbytes > _NARROW_BYTES or 8 * len(order) <= len(self.data):
            return
        # Copying reads memory in sequence and leaves the column in the cache, which more than pays for itself.
        cached = self.data.copy()
        out = self.data[: len(order)] if len(order) <= len(cached) else None
        self.data, self._order = _gather(cached, order, out), None

    def take(self, start: int, stop: int) -> np.ndarray:
        return self.data[start:stop].copy() if self._order is None else _gather(self.data, self._order[start:stop])


def take_all(buffers: Mapping[str, ColumnBuffer], start: int, stop: int) -> dict[str, Any]:
    """Each holder's `take`. Those in order are copied in one call: for each alone, the GIL would cost more."""
    ordered = {name: h.data for name, h in buffers.items() if isinstance(h, DenseBuffer) and h.in_order}
    outs = {name: np.empty_like(data[start:stop]) for name, data in ordered.items()}
    places = [number << OFFSET_BITS | data[:start].nbytes for number, data in enumerate(ordered.values())]
    scatter([*ordered.values()], np.array(places, np.int64), [*outs.values()])
    return {name: outs[name] if name in outs else buffer.take(start, stop) for name, buffer in buffers.items()}


def _gather(data: np.ndarray, rows: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    return data.take(rows, axis=0, out=out, mode="wrap")  # `rows` are in range; the default mode would copy twice


class WideBuffer:
    """Large rows stay in the pieces that they came in, if possible where they were fetched to, until they are taken."""

    def __init__(self, column: Column, order: np.ndarray, allocate: Allocate) -> None:
        self._column, self._order, self._allocate = column, order, allocate
        self._shape = tuple(size or 0 for size in column.shape)
        self._pieces: dict[int, Rows] = {}

    def room(self, start: int, stop: int) -> np.ndarray:
        rows = _array(self._allocate, (stop - start, *self._shape), self._column.numpy)
        if len(rows):
            self._pieces[start] = Rows(rows.reshape(-1).view(np.uint8).data, rows[0].nbytes, len(rows))
        return rows

    def put(self, at: int, array: pa.Array | Rows) -> None:
        if isinstance(array, Rows):
            self._pieces[at] = array
        else:
            self.room(at, at + len(array))[:] = dense_view(array, self._column)

    def seal(self) -> None:
        firsts = sorted(self._pieces)
        self._firsts = np.array(firsts, np.int64)
        self._strides = np.array([self._pieces[first].stride for first in firsts], np.int64)
        self._chunks = [self._pieces[first].data for first in firsts]

    def take(self, start: int, stop: int) -> np.ndarray:
        rows = self._order[start:stop]
        pieces = self._firsts.searchsorted(rows, side="right") - 1
        places = pieces << OFFSET_BITS | (rows - self._firsts[pieces]) * self._strides[pieces]
        out = np.empty((len(rows), *self._shape), self._column.numpy)
        gather(self._chunks, places, out.reshape(-1).view(np.uint8))
        return out


class SliceBuffer:
    """Bytes, text and ragged vectors stay in the buffers that they were decoded into, until they are taken."""

    def __init__(self, column: Column, records: int, order: np.ndarray, allocate: Allocate) -> None:
        self._column = column
        self._order = order
        self._pieces: dict[int, Any] = {}
        self._firsts = np.zeros(0, np.int64)
        self._spans = _array(allocate, (2, records), np.uint32)  # in each record's piece, which is under 2**31
        self._nulls = np.zeros(records, bool)

    def put(self, at: int, array: pa.Array) -> None:
        if isinstance(array, Blobs):
            self._pieces[at], self._spans[:, at : at + len(array)] = array.data, (array.starts, array.ends)
            return
        valid: Any = slice(None)
        if array.null_count:
            valid = array.is_valid().to_numpy(zero_copy_only=False)
            self._nulls[at : at + len(array)] = ~valid
        if self._column.shape:
            items, shapes = flatten(array.drop_null() if array.null_count else array, self._column)
            lengths = np.zeros(len(array), np.int64)
            lengths[valid] = shapes[:, 0]
            ends = np.cumsum(lengths)
            self._pieces[at], starts = items, ends - lengths
        else:
            data, offsets = byte_spans(array)
            self._pieces[at], starts, ends = data.data, offsets[:-1], offsets[1:]
            if self._column.dtype == pa.string():
                _check_text(array, self._column)
        self._spans[0, at : at + len(array)] = starts
        self._spans[1, at : at + len(array)] = ends

    def seal(self) -> None:
        self._firsts = np.array(sorted(self._pieces), np.int64)

    def take(self, start: int, stop: int) -> list[Any]:
        rows, pieces = self._order[start:stop], self._pieces
        firsts = self._firsts[self._firsts.searchsorted(rows, side="right") - 1]
        spans = zip(firsts.tolist(), *self._spans[:, rows].tolist(), strict=True)
        if self._column.shape:
            values = [pieces[first][a:b].copy() for first, a, b in spans]
        elif self._column.dtype == pa.string():
            values = [str(pieces[first][a:b], "utf-8") for first, a, b in spans]
        else:
            values = to_bytes([pieces[first][a:b] for first, a, b in spans])
        for at in np.flatnonzero(self._nulls[rows]).tolist():
            values[at] = None
        return values


def _check_text(array: pa.Array, column: Column) -> None:
    try:
        array.validate(full=True)
    except pa.ArrowInvalid as error:
        raise not_utf8(column) from error


class ArrowBuffer:
    """All other columns stay Arrow arrays. They are joined into a few large ones, so that taking costs few calls."""

    def __init__(self, column: Column, order: np.ndarray) -> None:
        self._column = column
        self._order = order
        self._pieces: dict[int, pa.Array] = {}
        self._firsts = np.zeros(0, np.int64)

    def put(self, at: int, array: pa.Array) -> None:
        # Values are checked here, where the error can still name their shard.
        column, present = self._column, array.drop_null() if array.null_count and self._column.shape else array
        if column.shape and column.numpy is not None:
            flatten(present, column)
        elif any(size is not None for size in column.shape) and is_list(array.type):
            check_shapes(measure(present, column)[1], column)
        if column.numpy is None:
            _check_text(array, column)
        self._pieces[at] = array

    def seal(self) -> None:
        total = sum(piece.nbytes for piece in self._pieces.values())
        limit = min(max(total // _JOINED_PIECES, _JOINED_BYTES[0]), _JOINED_BYTES[1])
        runs: list[list[int]] = []
        size = 0
        for first in sorted(self._pieces):
            piece = self._pieces[first]
            if not runs or size + piece.nbytes > limit or piece.type != self._pieces[runs[-1][0]].type:
                runs.append([])
                size = 0
            runs[-1].append(first)
            size += piece.nbytes
        for run in runs:
            if len(run) > 1:
                self._pieces[run[0]] = pa.concat_arrays([self._pieces.pop(first) for first in run])
        self._firsts = np.array([run[0] for run in runs], np.int64)

    def take(self, start: int, stop: int) -> list[Any]:
        rows = self._order[start:stop]
        by_row = np.argsort(rows)
        rows = rows[by_row]
        bounds = [*rows.searchsorted(self._firsts).tolist(), len(rows)]
        values = np.empty(len(rows), object)
        for first, (a, b) in zip(self._firsts.tolist(), pairwise(bounds), strict=True):
            if a < b:
                taken = to_values(self._pieces[first].take(rows[a:b] - first), self._column)
                values[by_row[a:b]] = np.fromiter(taken, object, b - a)
        return values.tolist()
