"""What every decoder provides. `reading.decoding` binds decoders to a dataset's columns, and runs them on chunks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from shardstream.columns.schema import Column, Schema
from shardstream.runtime.threads import Map


class DecodeContext(NamedTuple):
    """What a decoder gets beside the values of a chunk."""

    draws: np.ndarray  # a number for each record, which seeds its random choices
    map: Map  # spreads calls over the consumer's share of the cores
    failures: dict[int, str]  # the decoder notes here, by row, why it could not decode a record


class ColumnDecoder(ABC):
    """An immutable description of how to make one column of a batch from one or more stored columns."""

    takes: ClassVar[str]  # the columns that it fits, in words

    @property
    def is_random(self) -> bool:
        return False

    def sources(self, name: str) -> Sequence[str]:
        """The stored columns that the result called `name` is made from."""
        return [name]

    @classmethod
    @abstractmethod
    def fits(cls, stored: Column) -> bool: ...

    def read_as(self, stored: Column) -> str | None:
        """The type to read a column that fits as, or None for its own."""
        return None

    @abstractmethod
    def result(self, name: str, inputs: Schema) -> Column:
        """The decoded column. Raises UsageError if the settings do not suit the inputs."""

    def record_bytes(self, result: Column) -> int:
        """What decoding makes of one record, where that may be far more than was stored."""
        return 0

    @abstractmethod
    def decode(self, values: Sequence[Any], result: Column, context: DecodeContext) -> Any:
        """The result for a chunk, from the buffers of its sources. A row that fails may hold anything."""
