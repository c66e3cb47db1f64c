"""Gather records that come one at a time into batches of bounded size."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardstream.columns.schema import MAX_NESTING
from shardstream.errors import SchemaError

BATCH_RECORDS = 4096
BATCH_BYTES = 2**20

_SCALARS = frozenset({int, float, bool, type(None), *(np.dtype(code).type for code in "?bhilqBHILQefd")})


class RecordBuffer:
    """Holds a copy of each record, so that whoever made it may go on to reuse its dict or its arrays."""

    def __init__(self) -> None:
        self.records: list[dict[str, Any]] = []
        self._bytes = 0

    @property
    def full(self) -> bool:
        return len(self.records) >= BATCH_RECORDS or self._bytes >= BATCH_BYTES

    def add(self, record: Mapping[str, Any]) -> None:
        self.records.append(self._copy_mapping(record, 0))

    def take(self) -> list[dict[str, Any]]:
        records, self.records, self._bytes = self.records, [], 0
        return records

    def _copy_mapping(self, mapping: Mapping[Any, Any], depth: int) -> dict[Any, Any]:
        copied = dict(mapping)
        self._bytes += 32 * len(copied)
        for key, value in copied.items():
            if type(value) not in _SCALARS:
                copied[key] = self._copy(value, depth)
        return copied

    def _copy(self, value: Any, depth: int) -> Any:
        if isinstance(value, str | bytes):
            self._bytes += len(value)
            return value
        if isinstance(value, np.ndarray) and value.dtype != object:
            self._bytes += value.nbytes
            return value.copy()
        if isinstance(value, bytearray | memoryview):
            return self._copy(bytes(value), depth)
        if depth > MAX_NESTING:
            raise SchemaError(f"a value is nested more than {MAX_NESTING} deep, which is the limit. Flatten it.")
        if isinstance(value, Mapping):
            return self._copy_mapping(value, depth + 1)
        if isinstance(value, list | tuple):
            self._bytes += 16 * len(value)
            plain = _SCALARS.issuperset(map(type, value))
            items = list(value) if plain else [self._copy(item, depth + 1) for item in value]
            if isinstance(value, list):
                return items
            return value._make(items) if hasattr(value, "_make") else tuple(items)
        self._bytes += size if type(size := getattr(value, "nbytes", None)) is int else 4096
        if hasattr(value, "detach") and hasattr(value, "clone"):  # a tensor, without importing torch
            return value.detach().clone()
        try:
            return copy.deepcopy(value)
        except Exception:
            return value  # nothing that can be stored either, which the converter explains
