"""Records and columns into batches. The schema decides what is a tensor and what is a list, never the values."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from shardstream.columns.buffers import Columns
from shardstream.columns.schema import Schema
from shardstream.errors import UsageError

_ALIGNMENT = 64
_SMALL_BYTES = 2**15  # a tensor that shares a storage keeps all the others alive


class Transformed(dict[str, Any]):
    """A transform's result that still holds some of the record's list columns, named in `untouched`."""

    untouched: frozenset[str] = frozenset()


def to_batch(columns: Columns) -> dict[str, Any]:
    return {name: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for name, v in columns.items()}


class Collate:
    """The `collate_fn` that gives a stock DataLoader the same batches as StreamLoader."""

    def __init__(self, schema: Schema, batch_size: int | None, *, transformed: bool) -> None:
        self._batch_size, self._transformed = batch_size, transformed
        self._lists = frozenset(column.name for column in schema if not column.dense)

    def __call__(self, records: Sequence[Any]) -> Any:
        if self._batch_size is not None and len(records) > self._batch_size:
            raise UsageError(
                f"the loader made a batch of {len(records)}, but the dataset has batch_size={self._batch_size}. "
                "Give both the same batch_size."
            )
        if self._transformed:
            return _collate(records)
        columns = {name: [record[name] for record in records] for name in records[0]}
        arrays = {name: np.array(values) for name, values in columns.items() if name not in self._lists}
        small = {name: array for name, array in arrays.items() if array.nbytes <= _SMALL_BYTES}
        return columns | to_batch(arrays) | (_in_one_storage(small) if small and get_worker_info() else {})


def _in_one_storage(arrays: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
    """A DataLoader's worker pays for each storage that it sends, so many small columns should share one."""
    sizes = [-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays.values()]
    pieces = torch.zeros(sum(sizes), dtype=torch.uint8).split(sizes)
    return {
        name: piece[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        for (name, tensor), piece in zip(to_batch(dict(arrays)).items(), pieces, strict=True)
    }


def _collate(values: Sequence[Any], *, whole_records: bool = True) -> Any:
    """Like torch's default, except that what it would transpose or fail on stays a list."""
    first = values[0]
    if isinstance(first, Mapping) and all(isinstance(v, Mapping) and v.keys() == first.keys() for v in values):
        untouched = frozenset().union(*(v.untouched for v in values if isinstance(v, Transformed)))
        columns = {key: [value[key] for value in values] for key in first}
        return {key: v if key in untouched else _collate(v, whole_records=False) for key, v in columns.items()}
    fields = (tuple, list) if whole_records else tuple
    if isinstance(first, fields) and all(isinstance(v, fields) and len(v) == len(first) for v in values):
        parts = [_collate(field, whole_records=False) for field in zip(*values, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else parts
    if all(isinstance(value, torch.Tensor) and value.shape == first.shape for value in values):
        return default_collate(list(values))
    if all(_is_numeric(value) and np.shape(value) == np.shape(first) for value in values):
        return torch.from_numpy(np.array(values))
    return list(values)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind in "biufc"
    return isinstance(value, float) or (isinstance(value, numbers.Integral) and -(2**63) <= int(value) < 2**63)


def map_tensors(batch: Any, change: Callable[[Any], Any], other: Callable[[Any], Any] = lambda item: item) -> Any:
    """The batch with each of its tensors changed, in the same containers. `other` gets all that is neither."""
    if isinstance(batch, torch.Tensor):
        return change(batch)
    if isinstance(batch, MutableMapping):
        changed = copy.copy(batch)
        changed.update({key: map_tensors(value, change, other) for key, value in batch.items()})
        return changed
    if isinstance(batch, Mapping):
        return {key: map_tensors(value, change, other) for key, value in batch.items()}
    if isinstance(batch, (list, tuple)) and not (batch and all(isinstance(item, (bytes, str)) for item in batch)):
        items = [map_tensors(item, change, other) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if hasattr(batch, "__dataclass_fields__") and not isinstance(batch, type):
        changed = copy.copy(batch)
        for name in batch.__dataclass_fields__:
            object.__setattr__(changed, name, map_tensors(getattr(batch, name), change, other))
        return changed
    return other(batch)
