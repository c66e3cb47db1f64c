"""Columns of records on their way from a window to a batch. They are buffers, with no Python object for a record.

The schema alone decides how a column is held:

- a dense column is a writable, C-contiguous NumPy array of shape (records, *column.shape);
- a column of byte strings is a `ByteSlices`, since such values can be large and should be copied only once;
- any other is an Arrow array of type `column.large_arrow`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from shardstream.columns.arrays import byte_spans, dense_view, make_arrays, make_bytes, null_mask
from shardstream.columns.casting import cast
from shardstream.columns.schema import Column
from shardstream.native.kernels import OFFSET_BITS, join_slices, to_strings


@dataclass(frozen=True, eq=False)
class ByteSlices:
    """Byte strings that still lie where they were fetched to. They keep that memory, usually a window's, in use."""

    chunks: tuple[Any, ...]
    slices: np.ndarray  # an int64 row of (place, length) for each value; a null has the length -1

    @classmethod
    def of(cls, array: pa.Array) -> ByteSlices:
        data, offsets = byte_spans(array)
        slices = np.stack([offsets[:-1], np.diff(offsets)], axis=1)
        if array.null_count:
            slices[null_mask(array), 1] = -1
        return cls((data,), slices)

    def __len__(self) -> int:
        return len(self.slices)

    def __getitem__(self, rows: slice | np.ndarray) -> ByteSlices:
        return ByteSlices(self.chunks, np.ascontiguousarray(self.slices[rows]))

    def joined(self) -> tuple[np.ndarray, np.ndarray]:
        """A copy of the values end to end, and the length of each, which is 0 for a null."""
        lengths = np.maximum(self.slices[:, 1], 0)
        join_slices(self.chunks, self.slices, data := np.empty(lengths.sum(), np.uint8))
        return data, lengths

    def to_arrow(self) -> pa.Array:
        return make_bytes(*self.joined(), self.slices[:, 1] < 0)

    def to_list(self, *, text: bool = False) -> list[Any]:
        return to_strings(self.chunks, self.slices, text)


Values: TypeAlias = np.ndarray | ByteSlices | pa.Array
Columns = dict[str, Any]  # by name: `Values`, or the lists that the last stage has made of them


def from_arrow(array: pa.Array, column: Column) -> Values:
    """`array` holds values of the column's type, in any Arrow layout."""
    if column.dense:
        return np.array(dense_view(array, column), order="C")
    array = cast(array, column.large_arrow)
    return ByteSlices.of(array) if column.is_bytes else array


def to_arrow(values: Values) -> pa.Array:
    if isinstance(values, np.ndarray):
        return make_arrays(pa.array(values.reshape(-1)), np.full((len(values), values.ndim - 1), values.shape[1:], int))
    return values.to_arrow() if isinstance(values, ByteSlices) else values


def join(parts: Sequence[Columns], order: np.ndarray | None = None) -> Columns:
    """The parts end to end, and then, if `order` is given, those records of them."""
    joined = {name: _concatenate([part[name] for part in parts]) for name in parts[0]}
    return joined if order is None else {name: _take(values, order) for name, values in joined.items()}


def _concatenate(parts: list[Any]) -> Any:
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    if isinstance(parts[0], ByteSlices):
        firsts = accumulate((len(part.chunks) for part in parts), initial=0)
        slices = [part.slices + np.array([first << OFFSET_BITS, 0]) for part, first in zip(parts, firsts, strict=False)]
        return ByteSlices(tuple(chain.from_iterable(part.chunks for part in parts)), np.concatenate(slices))
    return list(chain.from_iterable(parts)) if isinstance(parts[0], list) else pa.concat_arrays(parts)


def _take(values: Any, rows: np.ndarray) -> Any:
    if isinstance(values, list):
        return [values[row] for row in rows.tolist()]
    return values.take(rows) if isinstance(values, pa.Array) else values[rows]
