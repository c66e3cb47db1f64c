"""The decoder that turns strings into rows of an embedding table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.columns.arrays import list_lengths, make_lists
from shardstream.columns.buffers import ByteSlices, CodedStrings
from shardstream.columns.schema import Column, Schema, is_string, list_items
from shardstream.decode.base import ColumnDecoder, DecodeContext
from shardstream.errors import UsageError
from shardstream.native.kernels import gather, hash_slices
from shardstream.runtime.arguments import whole_number

MAX_BUCKETS = 2**32  # a CRC-32 reaches no further


@dataclass(frozen=True)
class Hash(ColumnDecoder):
    """Text or bytes as int64 `zlib.crc32(value) % buckets`, text as UTF-8 and a null as empty.

    A column of lists gives `{"values": ..., "offsets": ...}`, as `Jagged` does.
    """

    buckets: int

    takes = "text, bytes, or lists of them"

    def __post_init__(self) -> None:
        if whole_number("Hash's buckets", self.buckets, 1) > MAX_BUCKETS:
            raise UsageError(f"Hash's buckets is {self.buckets}, and a CRC-32 has only 2**32 values. Give fewer.")

    @classmethod
    def fits(cls, stored: Column) -> bool:
        item, lists = list_items(stored.arrow)
        return (is_string(item) or pa.types.is_null(item)) and len(lists) <= 1

    def read_as(self, stored: Column) -> str:
        return "bytes" + "[?]" * pa.types.is_list(stored.arrow) + "?" * stored.nullable

    def result(self, name: str, inputs: Schema) -> Column:
        return Column(name, pa.int64(), (None,) * pa.types.is_list(inputs[0].arrow))

    def decode(self, values: Sequence[Any], result: Column, context: DecodeContext) -> Any:
        (strings,) = values
        if result.shape:
            hashed = self._hashed(ByteSlices.of(strings.flatten()))
            return make_lists(list_lengths(strings), pa.array(hashed), large=True)
        if isinstance(strings, CodedStrings):
            return gather(strings.dictionary.derived(self, self._hashed), strings.codes)
        return self._hashed(strings if isinstance(strings, ByteSlices) else ByteSlices.of(strings))

    def _hashed(self, strings: ByteSlices) -> np.ndarray:
        hash_slices(strings.chunks, strings.slices, int(self.buckets), out := np.empty(len(strings), np.int64))
        return out
