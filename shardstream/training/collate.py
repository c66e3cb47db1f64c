"""Records and columns into batches. The schema decides what is a tensor and what is a list, never the values."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardstream.columns.buffers import Columns
from shardstream.errors import UsageError
from shardstream.reading.stream import Stream
from shardstream.training.batch_types import BatchTypes
from shardstream.training.outputs import map_tensors, to_tensors
from shardstream.training.pytorch import get_worker_info, torch

_ALIGNMENT = 64
_SMALL_BYTES = 2**15  # a tensor that shares a storage keeps all the others alive


class Transformed(dict[str, Any]):
    """A transform's result that still holds some of the record's list columns, named in `untouched`."""

    untouched: frozenset[str] = frozenset()


class Collate:
    """The `collate_fn` that gives a stock DataLoader the same batches as StreamLoader.

    With `tensors` off it makes NumPy arrays, also of the tensors that a transform returns. With `watched` off, it is
    for the caller to notice a field whose type changes.
    """

    def __init__(
        self, stream: Stream, batch_size: int | None, *, transformed: bool, tensors: bool = True, watched: bool = True
    ) -> None:
        self._batch_size, self._transformed, self._tensors = batch_size, transformed, tensors and torch is not None
        self._lists = frozenset(column.name for column in stream.schema if not column.dense)
        self._ragged, self._names = stream.decoding.ragged, frozenset(column.name for column in stream.schema)
        self._types = BatchTypes() if watched else None

    def __call__(self, records: Sequence[Any]) -> Any:
        if self._batch_size is not None and len(records) > self._batch_size:
            raise UsageError(
                f"the loader made a batch of {len(records)}, but the dataset has batch_size={self._batch_size}. "
                "Give both the same batch_size."
            )
        ragged = self._joined(records)
        sent = self._tensors and get_worker_info() is not None
        if self._transformed:
            ready = _in_one_storage(ragged) if sent else to_tensors(ragged) if self._tensors else ragged
            batch = self._collate(records, ready)
            if self._types is not None and not getattr(get_worker_info(), "id", 0):  # one worker warns for all
                self._types.watch(batch)
            return batch
        columns = {name: [record[name] for record in records] for name in records[0]}
        arrays = {name: np.array(values) for name, values in columns.items() if name not in self._lists}
        small = {name: array for name, array in arrays.items() if array.nbytes <= _SMALL_BYTES} | ragged
        made = to_tensors(arrays | ragged) if self._tensors else arrays | ragged
        return columns | made | (_in_one_storage(small) if sent else {})

    def _joined(self, records: Sequence[Any]) -> Columns:
        """The columns that have Jagged or Padded. A dict from a transform may lack one that it was given."""
        joined = {}
        for name, (decoder, column) in self._ragged.items():
            found = [record[name] for record in records if isinstance(record, Mapping) and name in record]
            if len(found) == len(records):
                joined[name] = decoder.from_rows(found, name, column)
            elif found or name not in self._names or not isinstance(records[0], Mapping):
                raise UsageError(
                    f"columns= has {decoder!r} for {name!r}, which the transform did not return for every record. "
                    "Return a dict with that key, or check the name."
                )
        return joined

    def _collate(self, values: Sequence[Any], ready: Columns | None = None) -> Any:
        """Like torch's default, except that what it would transpose or fail on stays a list.

        `ready` is given for whole records, and has the columns that are done already.
        """
        first = values[0]
        if isinstance(first, Mapping) and all(isinstance(v, Mapping) and v.keys() == first.keys() for v in values):
            untouched = frozenset().union(*(v.untouched for v in values if isinstance(v, Transformed)))
            columns = {key: [value[key] for value in values] for key in first} | (ready or {})
            kept = untouched.union(ready or ())
            return {key: v if key in kept else self._collate(v) for key, v in columns.items()}
        fields = tuple if ready is None else (tuple, list)
        if isinstance(first, fields) and all(isinstance(v, fields) and len(v) == len(first) for v in values):
            parts = [self._collate(field) for field in zip(*values, strict=True)]
            return type(first)(*parts) if hasattr(first, "_fields") else parts
        if torch is not None and all(isinstance(value, torch.Tensor) for value in values):
            if not self._tensors:
                return self._collate([value.numpy(force=True) for value in values])
            if all(value.shape == first.shape for value in values):
                return torch.utils.data.default_collate(list(values))
        if all(_is_numeric(value) and np.shape(value) == np.shape(first) for value in values):
            return torch.from_numpy(np.array(values)) if self._tensors else np.array(values)
        return list(values)


def _in_one_storage(columns: Columns) -> Columns:
    """A DataLoader's worker pays for each storage that it sends, so small and nested arrays should share one."""
    tensors, sizes = to_tensors(columns), list[int]()
    map_tensors(tensors, lambda tensor: sizes.append(-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT))
    pieces = iter(torch.zeros(sum(sizes), dtype=torch.uint8).split(sizes))
    return map_tensors(tensors, lambda t: next(pieces)[: t.nbytes].view(t.dtype).view(t.shape).copy_(t))


def _is_numeric(value: Any) -> bool:
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind in "biufc"
    return isinstance(value, float) or (isinstance(value, numbers.Integral) and -(2**63) <= int(value) < 2**63)
