"""Columns of records on their way from a window to a batch. They are buffers, with no Python object for a record.

The schema alone decides how a column is held:

- a dense column is a writable, C-contiguous NumPy array of shape (records, *column.shape);
- a column of byte strings is a `ByteSlices`, since such values can be large and should be copied only once;
- any other is an Arrow array of type `column.large_arrow`.

The one exception is text or bytes that a file keeps in a dictionary, which may come as `CodedStrings`.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from shardstream.columns.arrays import (
    byte_spans,
    dense_view,
    list_lengths,
    make_arrays,
    make_bytes,
    null_mask,
    number_slots,
)
from shardstream.columns.casting import cast
from shardstream.columns.schema import Column, is_list, numpy_type
from shardstream.native.kernels import OFFSET_BITS, join_slices, to_strings

_SHARED_USES = 8  # a Python string takes about this many times the memory of a short value in a window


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
        return ByteSlices(self.chunks, self.slices[rows] if isinstance(rows, slice) else self.slices.take(rows, axis=0))

    def joined(self) -> tuple[np.ndarray, np.ndarray]:
        """A copy of the values end to end, and the length of each, which is 0 for a null."""
        lengths = np.maximum(self.slices[:, 1], 0)
        join_slices(self.chunks, self.slices, data := np.empty(lengths.sum(), np.uint8))
        return data, lengths

    def to_arrow(self) -> pa.Array:
        return make_bytes(*self.joined(), self.slices[:, 1] < 0)

    def to_list(self, *, text: bool = False) -> list[Any]:
        return to_strings(self.chunks, self.slices, text)


class Dictionary:
    """The distinct strings of one column of a window, and then a null. `uses` records refer to them."""

    def __init__(self, entries: ByteSlices, uses: int, *, text: bool) -> None:
        self.entries, self.uses, self.text = entries, uses, text
        self._derived: dict[Hashable, np.ndarray] = {}
        self._lock = threading.Lock()

    def derived(self, key: Hashable, derive: Callable[[ByteSlices], np.ndarray]) -> np.ndarray:
        """An item for each entry, which is worked out once for each `key`."""
        with self._lock:
            if key not in self._derived:
                self._derived[key] = derive(self.entries)
            return self._derived[key]


@dataclass(frozen=True, eq=False)
class CodedStrings:
    """Text or bytes as places in a dictionary. A null is -1."""

    dictionary: Dictionary
    codes: np.ndarray

    def __len__(self) -> int:
        return len(self.codes)

    def slices(self) -> ByteSlices:
        return self.dictionary.entries[self.codes]

    def decoded(self) -> ByteSlices | pa.Array:
        """As the column is held without a dictionary."""
        return self.slices().to_arrow().view(pa.large_string()) if self.dictionary.text else self.slices()

    def to_list(self) -> list[Any]:
        """Equal values share one object, unless they repeat too seldom to be worth keeping."""
        dictionary = self.dictionary
        if len(dictionary.entries) * _SHARED_USES > dictionary.uses:
            return self.slices().to_list(text=dictionary.text)
        objects = dictionary.derived(list, lambda entries: np.fromiter(entries.to_list(text=dictionary.text), object))
        return objects.take(self.codes).tolist()


Values: TypeAlias = np.ndarray | ByteSlices | CodedStrings | pa.Array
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
    values = _uncoded(values)
    return values.to_arrow() if isinstance(values, ByteSlices) else values


def lengths_of(values: Values) -> np.ndarray:
    """Each record's items, or its bytes if it is a string, or itself if it is a number. A null has 0."""
    if isinstance(values, np.ndarray):
        return values
    if isinstance(values, pa.Array) and is_list(values.type):
        return list_lengths(values)
    if isinstance(values, pa.Array) and numpy_type(values.type) is not None:
        slots, valid = number_slots(values)
        return slots if valid is None else np.where(valid, slots, slots.dtype.type(0))
    if not isinstance(values, ByteSlices):
        values = values.slices() if isinstance(values, CodedStrings) else ByteSlices.of(values)
    return np.maximum(values.slices[:, 1], 0)


def _uncoded(values: Any) -> Any:
    return values.decoded() if isinstance(values, CodedStrings) else values


def join(parts: Sequence[Columns], order: np.ndarray | None = None) -> Columns:
    """The parts end to end, and then, if `order` is given, those records of them."""
    joined = {name: _concatenate([_uncoded(part[name]) for part in parts]) for name in parts[0]}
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
