"""Decoders for arrays whose first dimension varies. They do their work when the batch is made."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.columns.arrays import flatten, list_lengths, make_lists, number_slots
from shardstream.columns.schema import Column, Schema, list_items, numpy_type
from shardstream.decode.base import ColumnDecoder, DecodeContext
from shardstream.decode.numbers import as_filler, check_number
from shardstream.errors import SchemaError
from shardstream.runtime.arguments import whole_number


class RaggedDecoder(ColumnDecoder):
    """In a chunk, and to a transform, its column is an array for each record. A null has become an empty one."""

    takes = "arrays or lists of numbers"

    @classmethod
    def fits(cls, stored: Column) -> bool:
        item, lists = list_items(stored.arrow)
        return pa.types.is_null(item) or (numpy_type(item) is not None and bool(lists))

    def read_as(self, stored: Column) -> str:
        item, lists = list_items(stored.dtype)
        dtype = pa.int64() if pa.types.is_null(item) else item
        return Column("", dtype, (None, *(stored.shape + lists)[1:]), stored.nullable).type_text

    def result(self, name: str, inputs: Schema) -> Column:
        return Column(name, inputs[0].dtype, inputs[0].shape)

    def check(self, column: Column) -> None:
        """Raise UsageError unless batches can be made of this column as it is."""

    def decode(self, values: Sequence[Any], result: Column, context: DecodeContext) -> pa.Array:
        (lists,) = values
        return make_lists(list_lengths(lists), lists.flatten(), large=True) if lists.null_count else lists

    def from_lists(self, lists: pa.Array, column: Column) -> dict[str, np.ndarray]:
        """The batch's value, from its part of a chunk's column."""
        if len(column.shape) == 1:
            offsets = lists.offsets.to_numpy()
            items, _ = number_slots(lists.values[offsets[0] : offsets[-1]])
            return self._batch(items, offsets[1:] - offsets[:-1], column.name)
        items, shapes = flatten(lists, column)
        filled = shapes[shapes[:, 0] > 0]
        inner = _one_shape({tuple(row) for row in np.unique(filled[:, 1:], axis=0).tolist()}, column.name, column)
        return self._batch(items.reshape(shapes[:, 0].sum(), *inner), shapes[:, 0].copy(), column.name)

    def from_rows(self, rows: Sequence[Any], name: str, column: Column | None) -> dict[str, np.ndarray]:
        """The batch's value, from an array, tensor, list or None for each record. `column` says how they were read."""
        try:
            arrays = [np.empty(0) if row is None else np.asarray(row) for row in rows]
        except ValueError as error:
            raise SchemaError(f"{name!r} holds lists of different lengths inside one record") from error
        if odd := [row for row, a in zip(rows, arrays, strict=True) if not a.ndim or a.dtype.kind not in "biufc"]:
            raise SchemaError(f"{name!r} holds a {type(odd[0]).__name__}, and {self!r} takes {self.takes}")
        # An empty list has no type of its own, and an empty array counts only if there is no other.
        typed = [a for a in arrays if len(a)] or [a for a, r in zip(arrays, rows, strict=True) if hasattr(r, "dtype")][
            :1
        ]
        inner = _one_shape({array.shape[1:] for array in typed}, name, column)
        items = np.concatenate(typed) if typed else np.empty((0, *inner), column.numpy if column else np.int64)
        if items.dtype.kind == "f" and typed and all(array.dtype.kind != "f" for array in typed):
            raise SchemaError(
                f"{name!r} holds both int64 and uint64, which no one type can. Give all of them one dtype"
            )
        return self._batch(items, np.fromiter(map(len, arrays), np.int64, len(arrays)), name)

    @abstractmethod
    def _batch(self, items: np.ndarray, lengths: np.ndarray, name: str) -> dict[str, np.ndarray]:
        """`items` has the records' arrays end to end, and may be read-only."""


def _one_shape(found: set[tuple[int, ...]], name: str, column: Column | None) -> tuple[int, ...]:
    """The sizes after the first dimension."""
    if len(found) > 1:
        first, second, *_ = sorted(found)
        raise SchemaError(
            f"{name!r} has items of the shapes {list(first)} and {list(second)}, and only an array's first "
            "dimension may vary. Put the one that varies first"
        )
    return found.pop() if found else tuple(size or 0 for size in column.shape[1:]) if column else ()


@dataclass(frozen=True)
class Jagged(RaggedDecoder):
    """Lists as `{"values": all their items, "offsets": B + 1 places in those}`. A null is an empty list.

    That is what `torch.nn.EmbeddingBag(include_last_offset=True)` takes.
    """

    def _batch(self, items: np.ndarray, lengths: np.ndarray, name: str) -> dict[str, np.ndarray]:
        np.cumsum(lengths, out=(offsets := np.zeros(len(lengths) + 1, np.int64))[1:])
        return {"values": np.require(items, requirements="W"), "offsets": offsets}


@dataclass(frozen=True)
class Padded(RaggedDecoder):
    """Arrays as `{"values": B × T × ..., "lengths": B}`, filled up with `value`. A null is an empty array.

    T is the batch's longest, or else `length`, which also cuts longer arrays short. It is rounded up to `multiple`.
    """

    value: float = 0
    length: int | None = None
    multiple: int = 1

    def __post_init__(self) -> None:
        check_number("Padded's value", self.value)
        whole_number("Padded's multiple", self.multiple, 1)
        if self.length is not None:
            whole_number("Padded's length", self.length, 1)

    def check(self, column: Column) -> None:
        as_filler(self.value, column.numpy, column.name)

    def record_bytes(self, result: Column) -> int:
        item = np.dtype(result.numpy).itemsize * math.prod(size or 1 for size in result.shape)
        return item * max(self.length or 0, self.multiple)

    def _batch(self, items: np.ndarray, lengths: np.ndarray, name: str) -> dict[str, np.ndarray]:
        kept = np.minimum(lengths, self.length or lengths, dtype=np.int64)
        width = -(-(self.length or int(kept.max(initial=0))) // self.multiple) * self.multiple
        if (kept < lengths).any():  # a run of items to keep, then one to drop, for each record
            items = items[np.repeat(np.tile([True, False], len(kept)), np.stack([kept, lengths - kept], 1).ravel())]
        values = np.full((len(kept), width, *items.shape[1:]), as_filler(self.value, items.dtype, name))
        values[np.arange(width) < kept[:, None]] = items
        return {"values": values, "lengths": kept}
