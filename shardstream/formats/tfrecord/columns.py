"""Decode one column from the form that a shard stores to the type that the reader delivers, exactly or not at all.

Dense numbers are decoded straight into their array, and single byte strings stay in the window. All else goes through
Arrow and `convert`, as it does from Parquet. Errors here name the column; the window finds and names the record.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.columns.arrays import make_arrays, make_lists, make_numbers
from shardstream.columns.buffers import ByteSlices, Values, from_arrow
from shardstream.columns.casting import cast_numbers
from shardstream.columns.converting import check_values, convert, reshape
from shardstream.columns.errors import ConversionError, mismatch
from shardstream.columns.schema import Column, is_time, list_items
from shardstream.errors import SchemaError
from shardstream.formats.tfrecord import layout
from shardstream.formats.tfrecord.json_values import from_json
from shardstream.native.codec import MAX_RECORD_BYTES, Kind, Ragged, Section, Slot

MAX_EMPTY_LISTS = 2**20  # in one array; they take no room in a record, so their number needs a limit of its own

_INT64 = np.iinfo(np.int64)
_ONE = np.int64(1).tobytes()  # the count of a record that has one value


class ColumnReader:
    """Reads the column `wanted` from shards that store it as `stored`."""

    def __init__(self, stored: Column, wanted: Column) -> None:
        self.stored, self.wanted = stored, wanted
        self._section = layout.section_of(stored)
        self._json = layout.is_json(stored)
        self._element, self._nested = layout.element_of(stored), pa.types.is_nested(wanted.dtype)
        self._kind, self.dtype = self._decode_as()
        self._single = self._kind == Kind.BYTES and wanted.is_bytes
        self.dense = wanted.dense and self._section == Section.CONTEXT and self._kind != Kind.BYTES
        numbers = self._kind in (Kind.INTS, Kind.FLOATS) and wanted.numpy is not None
        self._plain = numbers and wanted.shape in ((), (None,))  # as Arrow holds them too, but for the nulls
        self.slots = [self._slot()]
        reshaped = len(wanted.shape) != len(stored.shape) and not pa.types.is_null(self._element)
        if layout.has_shape_feature(stored) and (self._nested or not reshaped):
            key = layout.key_of(stored) + layout.SHAPE_SUFFIX.encode()
            self.slots.append(Slot(key, Section.CONTEXT, Kind.INTS, 8, 0, 2**31 - 1))

    def _decode_as(self) -> tuple[Kind, np.dtype]:
        """The slot's kind, and the type of the numbers that it yields."""
        if self._section == Section.WHOLE_RECORD and not (self.stored.is_bytes and self.wanted.is_bytes):
            raise self.mismatch("whole records, which are bytes")
        kind, numbers, target = layout.kind_of(self.stored), layout.numbers_of(self._element), self.wanted.numpy
        if numbers is None:
            if self._element == pa.binary() and target is not None and self._section == Section.CONTEXT:
                return Kind.RAW, target
            return Kind.BYTES, np.dtype(np.uint8)
        if kind == Kind.RAW:
            return Kind.BYTES if self.wanted.dtype == pa.binary() else kind, numbers
        if kind == Kind.FLOATS:
            return kind, np.dtype(np.float32)
        narrowed = target is not None and target.kind != "f" and np.uint64 not in (numbers, target)
        return kind, target if narrowed and target is not None else numbers

    def _slot(self) -> Slot:
        low, high = 0, 1
        if self._kind == Kind.INTS and self.dtype.kind != "b":
            limits = _INT64 if self.dtype.itemsize == 8 else np.iinfo(self.dtype)  # uint64 is two's complement
            low, high = limits.min, limits.max
        size = self.dtype.itemsize if self._kind in (Kind.INTS, Kind.FLOATS) else 1
        numbers = math.prod(n or 0 for n in self.wanted.shape)
        if math.prod(n or 1 for n in self.wanted.shape) > MAX_RECORD_BYTES:
            raise SchemaError(f"column {self.wanted.name!r} is {self.wanted.type_text}, which no record can hold")
        width = numbers * self.dtype.itemsize // size if self.dense else -1
        return Slot(layout.key_of(self.stored), self._section, self._kind, size, low, high, width)

    def mismatch(self, found: str) -> SchemaError:
        return mismatch(self.wanted, found)

    def allocate(self, records: int) -> np.ndarray:
        try:
            return np.empty((records, *(size or 0 for size in self.wanted.shape)), self.dtype)
        except (MemoryError, ValueError) as error:
            raise SchemaError(
                f"column {self.wanted.name!r} is {self.wanted.type_text}, and {records} such do not fit in memory"
            ) from error

    def finish_dense(self, array: np.ndarray, shape: Ragged | None) -> np.ndarray:
        if shape is not None:
            self._stated_shapes(shape, np.full(len(array), array.size // max(len(array), 1)))
        return self._exactly(array)

    def finish(self, result: Ragged, shape: Ragged | None) -> Values:
        counts, steps, values = np.frombuffer(result[0], np.int64), np.frombuffer(result[1], np.int64), result[2]
        if self._kind == Kind.BYTES:
            values = ByteSlices(values[0], np.frombuffer(values[1], np.int64).reshape(-1, 2))
        if self._single and not self._json and self._section != Section.SEQUENCE and result[0] == _ONE * len(counts):
            return values
        absent = counts < 0
        if not self.wanted.nullable and absent.any():
            raise self.mismatch("no value")
        if self._section == Section.SEQUENCE:
            return self._delivered(self._sequences(self._items(values), counts, steps))
        if self._json or self._single:
            self._check_counts(counts[~absent], 1)
            if absent.any():
                slices = np.full((len(counts), 2), -1, np.int64)
                slices[~absent] = values.slices
                values = ByteSlices(values.chunks, slices)
            if not self._json:
                return values
            return self._delivered(from_json(values.to_list(), self.stored.arrow, self.wanted.name))
        counts = counts[~absent]
        if self._plain and shape is None:
            return self._plain_numbers(self._exactly(np.frombuffer(values, self.dtype)), counts, absent)
        if self._kind == Kind.RAW:
            if (odd := counts % self.dtype.itemsize).any():
                raise self.mismatch(f"a value of {counts[odd > 0][0]} bytes")
            counts = counts // self.dtype.itemsize
        shaped = replace(self.wanted, shape=self.stored.shape) if self._nested else self.wanted
        shapes = reshape(counts, shaped) if shape is None else self._stated_shapes(shape, counts)
        return self._delivered(make_arrays(self._items(values), shapes, absent))

    def _plain_numbers(self, numbers: np.ndarray, counts: np.ndarray, absent: np.ndarray) -> pa.Array:
        """`numbers` and `counts` are those of the records that have the column."""
        if not self.wanted.shape:
            self._check_counts(counts, 1)
        present = counts if self.wanted.shape else numbers
        (spread := np.zeros(len(absent), present.dtype))[~absent] = present
        if self.wanted.shape:
            return make_lists(spread, pa.array(numbers), absent, large=True)
        return make_numbers(spread, ~absent, self.wanted.dtype)

    def _items(self, values: Any) -> pa.Array:
        if pa.types.is_null(self._element):
            if len(values):
                raise self.mismatch("a bytes_list")
            return pa.nulls(0)
        if self._kind == Kind.BYTES:  # `check_values` sees to it that text is UTF-8
            text = list_items(self.wanted.dtype)[0] == pa.string()
            return values.to_arrow().view(pa.large_string() if text else pa.large_binary())
        items = pa.array(self._exactly(np.frombuffer(values, self.dtype)))
        return items.view(self._element) if is_time(self._element) and self.wanted.numpy is None else items

    def _exactly(self, numbers: np.ndarray) -> np.ndarray:
        if self._kind == Kind.RAW and numbers.dtype == bool:
            numbers = numbers.view(np.uint8) != 0
        try:
            return numbers if self.wanted.numpy is None else cast_numbers(numbers, self.wanted.numpy)
        except ConversionError as error:
            raise self.mismatch(str(error).removeprefix("holds ")) from None

    def _check_counts(self, counts: np.ndarray, expected: int | np.ndarray) -> None:
        if (wrong := counts != expected).any():
            raise self.mismatch(f"a list of {counts[wrong][0]} values")

    def _stated_shapes(self, shape: Ragged, counts: np.ndarray) -> np.ndarray:
        """The shapes in the companion feature, checked against the items of the records that have the column."""
        ranks, rank = np.frombuffer(shape[0], np.int64), len(self.stored.shape)
        if not np.array_equal(ranks[ranks >= 0], np.full(len(counts), rank)):
            raise self.mismatch("an array without its shape")
        shapes = np.frombuffer(shape[2], np.int64).reshape(-1, rank)
        unstated = max(0, len(self.wanted.shape) - rank)  # the dimensions inside lists that were all empty
        shapes = np.pad(shapes, [(0, 0), (0, unstated)])
        lists = shapes.cumprod(axis=1, dtype=float)
        wrong = (lists[:, -1] != counts) | (lists.max(axis=1) > np.maximum(counts, MAX_EMPTY_LISTS))
        for depth, size in enumerate(self.wanted.shape):
            if size is not None:  # the sizes inside an empty dimension are not stored
                wrong |= (shapes[:, depth] != size) & (lists[:, depth - 1] > 0 if depth else True)
        if wrong.any():
            raise self.mismatch(f"an array of shape {shapes[wrong][0].tolist()} with {counts[wrong][0]} values")
        return shapes

    def _sequences(self, items: pa.Array, counts: np.ndarray, steps: np.ndarray) -> pa.Array:
        if len(self.wanted.shape) == 1:
            self._check_counts(np.maximum(steps, 0), 1)
            return _lists(items, counts)
        for size in self.wanted.shape[1:]:
            self._check_counts(steps, np.maximum(steps, 0) if size is None else size)
        return _lists(_lists(items, steps), counts)

    def _delivered(self, array: pa.Array) -> Values:
        check_values(array := convert(array, self.wanted, large=True), self.wanted)
        return from_arrow(array, self.wanted)


def _lists(items: pa.Array, counts: np.ndarray) -> pa.Array:
    """Lists of these lengths, and a null for each -1."""
    return make_lists(np.maximum(counts, 0), items, counts < 0, large=True)
