"""The forms in which a batch is handed over: torch tensors, NumPy arrays, or an Arrow record batch."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.columns.buffers import Columns
from shardstream.errors import UsageError
from shardstream.training.pytorch import torch

OUTPUTS = ("torch", "numpy", "arrow")


def check_output(output: str, *, collate_fn: object, device: object, pin_memory: bool) -> None:
    if output not in OUTPUTS:
        raise UsageError(f"output is {output!r}. Choose from: {', '.join(map(repr, OUTPUTS))}.")
    if output == "torch" and torch is None:
        raise ModuleNotFoundError(
            "batches of tensors need torch. Install it, or shardstream with its [torch] extra, or read without it: "
            "StreamLoader(dataset, output='numpy').",
            name="torch",
        )
    if output != "torch" and (device is not None or pin_memory):
        raise UsageError(f"device and pin_memory are for tensors, and output is {output!r}. Leave them out.")
    if output == "arrow" and collate_fn is not None:
        raise UsageError("collate_fn makes the batch itself, so output='arrow' has no use. Use batch_transform.")


def to_tensors(columns: Columns) -> Columns:
    """The arrays among `columns`, and in their dicts, as tensors that share their memory."""
    return {
        name: torch.from_numpy(v) if isinstance(v, np.ndarray) else to_tensors(v) if isinstance(v, dict) else v
        for name, v in columns.items()
    }


def to_record_batch(columns: Mapping[str, Any]) -> pa.RecordBatch:
    return pa.RecordBatch.from_pydict({name: _to_array(values) for name, values in columns.items()})


def _to_array(values: Any) -> pa.Array:
    if isinstance(values, dict) and list(values) == ["values", "offsets"]:
        return pa.LargeListArray.from_arrays(values["offsets"], _to_array(values["values"]))
    if isinstance(values, dict) and list(values) == ["values", "lengths"]:  # T may change with the batch; the type not
        size, width, *inner = (padded := values["values"]).shape
        items = _to_array(padded.reshape(size * width, *inner))
        values = values | {"values": pa.LargeListArray.from_arrays(np.arange(size + 1) * width, items)}
    if isinstance(values, dict):
        return pa.StructArray.from_arrays([_to_array(field) for field in values.values()], list(values))
    if isinstance(values, list):  # from a transform
        return pa.array([v.tolist() if isinstance(v, np.ndarray) and v.ndim > 1 else v for v in values])
    if not isinstance(values, np.ndarray):
        return values
    array = pa.array(values.reshape(-1))
    for depth in reversed(range(1, values.ndim)):
        dtype = pa.list_(array.type, values.shape[depth])
        array = pa.Array.from_buffers(dtype, math.prod(values.shape[:depth]), [None], children=[array])
    return array


def map_tensors(batch: Any, change: Callable[[Any], Any], other: Callable[[Any], Any] = lambda item: item) -> Any:
    """The batch with each of its dense tensors changed, in the same containers. `other` gets all that is neither.

    That includes a tuple with a `to` method, such as a PackedSequence, part of which stays on the CPU.
    """
    if isinstance(batch, torch.Tensor):
        return change(batch) if batch.layout == torch.strided and not batch.is_nested else other(batch)
    if isinstance(batch, tuple) and callable(getattr(type(batch), "to", None)):
        return other(batch)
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
