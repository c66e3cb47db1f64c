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
from shardstream.errors import SchemaError
from shardstream.formats.parquet import thrift
from shardstream.formats.parquet.footer import chunk_start

_CODED = {"PLAIN_DICTIONARY", "RLE_DICTIONARY"}
_WRITERS_OF_DISTINCT_VALUES = ("parquet-cpp", "parquet-mr", "parquet-rs", "DuckDB")  # they build theirs by hashing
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
        leaves: Mapping[Column, int],
    ) -> None:
        self._sizes: dict[Column, list[int]] = {}
        self._last: dict[Column, tuple[pa.Array, pa.Array]] = {}  # a column's dictionary as read, and as converted
        for column, leaf in leaves.items():
            chunks = [metadata.row_group(group).column(leaf) for group in groups]
            if all(sizes := [_entries(read, chunk, metadata.created_by or "") for chunk in chunks]):
                self._sizes[column] = sizes
        self.leaves = [leaves[column] for column in self._sizes]

    def __contains__(self, column: Column) -> bool:
        return column in self._sizes

    def are_usable(self, tables: Sequence[pa.Table]) -> bool:
        """Whether the first rows that were read can stay codes. If not, the caller reads them again as plain strings.

        pyarrow drops a value that a dictionary page repeats, but keeps the codes, which then name the wrong values.
        A dictionary may also hold a value that does not fit the column, and that no record has.
        """
        try:
            return all(
                sizes == [len(self._converted(chunk.dictionary, column)) for chunk in tables[0][column.name].chunks]
                for column, sizes in self._sizes.items()
            )
        except (SchemaError, KeyError, AttributeError):  # the last two if no rows came, or no dictionary
            return False

    def _converted(self, dictionary: pa.Array, column: Column) -> pa.Array:
        """Batches of one row group share the result."""
        last = self._last.get(column)
        if last is None or not last[0].equals(dictionary):
            check_values(converted := convert(dictionary, column), column)
            last = self._last[column] = dictionary, converted
        return last[1]

    def codes(self, array: pa.DictionaryArray, column: Column) -> Codes:
        """Checked against `column`."""
        if array.null_count and not column.nullable:
            raise mismatch(column, "a null")
        dictionary = self._converted(array.dictionary, column)
        codes, valid = number_slots(array.indices)
        present = codes if valid is None else codes[valid]
        if len(present) and not 0 <= present.min() <= present.max() < len(dictionary):
            raise pa.ArrowInvalid(f"a code of column {column.name!r} lies outside its dictionary")
        codes = codes.astype(np.int32, copy=False)
        return Codes(dictionary, codes if valid is None else np.where(valid, codes, np.int32(-1)))


def _entries(read: Callable[[int, int], pa.Buffer], chunk: pq.ColumnChunkMetaData, writer: str) -> int:
    """How many values the chunk's dictionary has, or 0 unless it has a small one that nearly all its pages use."""
    encodings = set(chunk.encodings) - {"RLE", "BIT_PACKED"}  # those are for the levels
    if chunk.physical_type != "BYTE_ARRAY" or not encodings & _CODED:
        return 0
    # The values of plain pages are added to the dictionary, and could hide from `are_usable` that it has lost some.
    if encodings - _CODED and not writer.startswith(_WRITERS_OF_DISTINCT_VALUES):
        return 0
    start = chunk_start(chunk.data_page_offset, chunk.dictionary_page_offset)
    try:
        header, _ = thrift.first_struct(read(start, start + _HEADER_BYTES).to_pybytes())
        size, entries = int(header[2]), int(header[7][1])  # the page's bytes, and a dictionary page's values
    except (IndexError, KeyError, TypeError, ValueError):
        return 0
    only_codes = chunk.total_uncompressed_size - size < _CODE_BYTES * chunk.num_values
    return entries if only_codes and size <= _MAX_DICTIONARY_BYTES and 2 * entries <= chunk.num_values else 0
