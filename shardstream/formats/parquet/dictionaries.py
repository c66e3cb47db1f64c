"""Reading dictionary-encoded strings as a dictionary and codes, rather than as a copy of each value."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardstream.columns.arrays import number_slots
from shardstream.columns.converting import check_values, convert
from shardstream.columns.errors import mismatch
from shardstream.columns.schema import Column
from shardstream.formats.parquet import thrift
from shardstream.formats.parquet.footer import chunk_start

_HEADER_BYTES = 64
_MAX_DICTIONARY_BYTES = 4 * 2**20  # pyarrow copies it into each batch
_CODE_BYTES = 3  # a code takes less than this, and a value in a page without the dictionary takes more


@dataclass(frozen=True)
class Codes:
    """Strings as their places in `dictionary`, with -1 for a null."""

    dictionary: pa.Array
    codes: np.ndarray

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> Codes:
        return Codes(self.dictionary, self.codes[rows])


class Dictionaries:
    """The string columns of some row groups that are worth reading as codes. `leaves` has each candidate's leaf."""

    def __init__(
        self,
        read: Callable[[int, int], pa.Buffer],
        metadata: pq.FileMetaData,
        groups: Sequence[int],
        leaves: Mapping[str, int],
    ) -> None:
        self._sizes: dict[str, list[int]] = {}
        self._last: dict[str, tuple[pa.Array, pa.Array]] = {}  # a column's dictionary as read, and as converted
        for name, leaf in leaves.items():
            if all(sizes := [_entries(read, metadata.row_group(group).column(leaf)) for group in groups]):
                self._sizes[name] = sizes
        self.leaves = [leaves[name] for name in self._sizes]

    def __contains__(self, name: str) -> bool:
        return name in self._sizes

    def are_sound(self, tables: Sequence[pa.Table]) -> bool:
        """Whether the first rows that were read can be trusted.

        pyarrow drops a value that a dictionary page repeats, but keeps the codes, which then name the wrong values.
        """
        found = {
            name: [len(chunk.dictionary) for chunk in column.chunks]
            for table in tables[:1]
            for name, column in zip(table.column_names, table.columns, strict=True)
            if name in self and pa.types.is_dictionary(column.type)
        }
        return found == self._sizes

    def codes(self, array: pa.DictionaryArray, column: Column) -> Codes:
        """Checked against `column`. Batches of one row group share a dictionary."""
        if array.null_count and not column.nullable:
            raise mismatch(column, "a null")
        last = self._last.get(column.name)
        if last is None or not last[0].equals(array.dictionary):
            last = self._last[column.name] = array.dictionary, convert(array.dictionary, column)
            check_values(last[1], column)
        codes, valid = number_slots(array.indices)
        present = codes if valid is None else codes[valid]
        if len(present) and not 0 <= present.min() <= present.max() < len(last[1]):
            raise pa.ArrowInvalid(f"a code of column {column.name!r} lies outside its dictionary")
        codes = codes.astype(np.int32, copy=False)
        return Codes(last[1], codes if valid is None else np.where(valid, codes, np.int32(-1)))


def _entries(read: Callable[[int, int], pa.Buffer], chunk: pq.ColumnChunkMetaData) -> int:
    """How many values the chunk's dictionary has, or 0 unless it has a small one that all its pages use."""
    if chunk.physical_type != "BYTE_ARRAY" or not any("DICTIONARY" in name for name in chunk.encodings):
        return 0
    start = chunk_start(chunk.data_page_offset, chunk.dictionary_page_offset)
    try:
        header, _ = thrift.first_struct(read(start, start + _HEADER_BYTES).to_pybytes())
        size, entries = int(header[2]), int(header[7][1])  # the page's bytes, and a dictionary page's values
    except (IndexError, KeyError, TypeError, ValueError):
        return 0
    only_codes = chunk.total_uncompressed_size - size < _CODE_BYTES * chunk.num_values
    return entries if only_codes and size <= _MAX_DICTIONARY_BYTES and 2 * entries <= chunk.num_values else 0
