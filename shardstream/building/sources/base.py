"""What every kind of source shares: pieces, batches of records, and the bases for planning and reading.

A *weight* is an estimate of work in bytes. Builds use it to size their tasks and to report progress.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardstream.building.inference import Converter
from shardstream.building.inference.arrays import infer_column, plain
from shardstream.building.sources.options import SourceOptions
from shardstream.columns.errors import ConversionError
from shardstream.columns.schema import Column, Schema
from shardstream.columns.values import to_values
from shardstream.errors import DataError, SchemaError
from shardstream.storage import Entry, Store

BATCH_BYTES = 4 * 2**20
BATCH_ROWS = 8192  # for records that are Python objects
MAX_RECORD_BYTES = 2**30  # one file, tar member, line or JSON value
TO_END = -1

# Reaching a piece of an unsplittable file means reading all before it, so such files are cut only this finely.
_MIN_FORWARD_PIECES = 16
_FORWARD_BUDGET_BYTES = 2**29

# Called with the place of a bad line, row or file, and its cause. It returns to skip that input, or raises to stop.
OnError = Callable[[str, Exception], None]
Place = Callable[[int], str]  # from a row of a batch to where it came from, as in "a.csv, line 7"


class Piece(NamedTuple):
    """A part of one input that can be read on its own. `start` and `stop` count bytes or records, by kind."""

    path: str
    size: int
    start: int
    stop: int
    weight: int  # about how many bytes of work
    stamp: str = ""
    first: int = 0  # the number of the line or record at `start`, where planning found it out

    @classmethod
    def of(cls, entry: Entry, start: int, stop: int, weight: int, first: int = 0) -> Piece:
        return cls(entry.path, entry.size, start, stop, max(weight, 1), entry.stamp, first)

    @property
    def entry(self) -> Entry:
        return Entry(self.path, self.size, self.stamp)


def piece_steps(sizing: Callable[[int], int], total: int) -> tuple[int, int]:
    """The weight to aim for in a piece: of a seekable file, and of one that can only be read from its start."""
    step = max(1, sizing(total))
    return step, max(step, total // max(_MIN_FORWARD_PIECES, _FORWARD_BUDGET_BYTES // max(total, 1)))


@dataclass
class Planning:
    """The argument of each kind's `plan` function, which returns pieces and may add to `facts` and `notes`."""

    store: Store
    entries: Sequence[Entry]
    options: SourceOptions
    sizing: Callable[[int], int]  # from the weight of the whole source to that of a piece
    declared: Mapping[str, Column]  # the columns whose types the user gave
    facts: dict[str, Any] = field(default_factory=dict)  # JSON for the kind's reader; it is stored in the spec
    notes: list[str] = field(default_factory=list)
    transformed: bool = False  # the records go to a transform, not straight into shards

    def steps(self, total: int) -> tuple[int, int]:
        return piece_steps(self.sizing, total)

    @property
    def fine_step(self) -> int:
        """How finely to cut while scanning, before the decompressed size of the source is known."""
        return self.steps(sum(entry.size for entry in self.entries))[0]

    def final_pieces(self, cuts: Sequence[tuple[list[Piece], bool]]) -> list[Piece]:
        """Join the small pieces of a scan to their final size. `cuts` has each file's, and whether it is seekable."""
        step, forward_step = self.steps(sum(piece.weight for pieces, _ in cuts for piece in pieces))
        return [piece for pieces, seekable in cuts for piece in merged(pieces, step if seekable else forward_step)]


class Cutter:
    """Cuts a file into pieces of at least `step` bytes, as a scan of it finds where records start."""

    def __init__(self, entry: Entry, step: int, start: int = 0, first: int = 0) -> None:
        self._entry, self._step, self._start, self._first = entry, step, start, first
        self._pieces: list[Piece] = []

    def add(self, offset: int, number: int = 0) -> None:
        """The record or line `number` starts at `offset`."""
        if offset - self._start >= self._step:
            self._cut(offset)
            self._first = number

    def add_many(self, offsets: np.ndarray, numbers: np.ndarray) -> None:
        while (row := int(np.searchsorted(offsets, self._start + self._step))) < len(offsets):
            self.add(int(offsets[row]), int(numbers[row]))

    def _cut(self, offset: int) -> None:
        self._pieces.append(Piece.of(self._entry, self._start, offset, offset - self._start, self._first))
        self._start = offset

    def finish(self, end: int) -> list[Piece]:
        if end > self._start:
            self._cut(end)
        return self._pieces


class SourceBatch:
    """One or more records of a source, as an Arrow batch or as Python objects, whichever its reader made."""

    def __init__(self, data: pa.RecordBatch | list[Any], place: Place, weight: int = 0, schema: Schema = ()) -> None:
        self._data = data
        self._schema = {column.name: column for column in schema}
        self.place = place
        self.weight = weight
        self.is_arrow = not isinstance(data, list)

    def __len__(self) -> int:
        return len(self._data)

    def arrow(self) -> pa.RecordBatch:
        if isinstance(self._data, list):
            return Converter(None, raw_arrays=False).from_records(self._data, self.place)
        return self._data

    def records(self) -> list[Any]:
        if isinstance(self._data, list):
            return self._data
        names = self._data.schema.names
        columns = [self._values(name, array) for name, array in zip(names, self._data.columns, strict=True)]
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]

    def _values(self, name: str, array: pa.Array) -> Any:
        try:
            array = plain(array)
            return record_values(array, self._schema.get(name) or infer_column(name, array))
        except (ConversionError, UnicodeDecodeError) as error:
            raise SchemaError(f"{self.place(0)} or after: column {name!r} cannot be read: {error}") from error


_NATIVE = (pa.int64(), pa.float64(), pa.bool_(), pa.time64("us"))
_DATES = (pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC"))


def record_values(array: pa.Array, column: Column) -> Any:
    """An Arrow column as values for records: Python's types where those are exact, and else NumPy's."""
    if array.type in _NATIVE or (array.type in _DATES and _in_python_range(array)):
        return array.to_pylist()
    values = to_values(array, column)
    return list(map(_as_dict, values)) if pa.types.is_map(array.type) else values


def _as_dict(pairs: list[tuple[Any, Any]] | None) -> Any:
    """An Arrow map as a dict. One that repeats a key, or whose keys are lists, stays a list of pairs."""
    if pairs is None or any(isinstance(key, (list, dict)) for key, _ in pairs):
        return pairs
    return found if len(found := dict(pairs)) == len(pairs) else pairs


def _in_python_range(times: pa.Array) -> bool:
    found = times.drop_null().to_numpy(zero_copy_only=False)
    return bool(((found >= np.datetime64("0001-01-02")) & (found < np.datetime64("9999-12-31"))).all())


class SourceReader:
    """Reads a source's pieces as batches of records, in any order. One thread uses it at a time."""

    def __init__(self, store: Store, options: SourceOptions, spec: Mapping[str, Any]) -> None:
        self.store = store
        self.options = options
        self.spec = spec

    @cached_property
    def schema(self) -> Schema:
        """The columns that planning found, for the kinds whose files have types of their own."""
        return tuple(map(Column.from_json, self.spec["columns"]))

    def read(self, pieces: Sequence[Piece], on_error: OnError) -> Iterator[SourceBatch]:
        """The batches' weights add up to about that of the pieces."""
        for piece in merged(pieces):
            check_unchanged(self.store, piece.entry)
            yield from self.read_piece(piece, on_error)
            check_unchanged(self.store, piece.entry)

    def read_piece(self, piece: Piece, on_error: OnError) -> Iterator[SourceBatch]:
        raise NotImplementedError

    def close(self) -> None:
        """Let go of what is held between reads."""


def merged(pieces: Sequence[Piece], weight: float = math.inf) -> Iterator[Piece]:
    """`pieces`, with those that follow one another in a file joined until they reach `weight`."""
    held = None
    for piece in pieces:
        if held and held.path == piece.path and held.start < held.stop == piece.start and held.weight < weight:
            held = held._replace(stop=piece.stop, weight=held.weight + piece.weight)
            continue
        if held:
            yield held
        held = piece
    if held:
        yield held


def even_pieces(entry: Entry, length: int, weight: int, step: int) -> list[Piece]:
    """Cut `length` bytes or records, which weigh `weight`, into pieces of about `step`."""
    count = max(1, min(length, -(-weight // step)))
    edges = [length * number // count for number in range(count + 1)]
    return [Piece.of(entry, edges[at], edges[at + 1], weight // count) for at in range(count)]


def describe_change(now: Entry | None, planned: Entry) -> str:
    """How an input differs from what was planned, or "" if it does not."""
    if now is None:
        what = "is gone"
    elif now.size != planned.size:
        what = f"has {now.size} bytes instead of {planned.size}"
    elif now.stamp and planned.stamp and now.stamp != planned.stamp:
        what = "was written again"
    else:
        return ""
    return f"the input changed after the build was planned: it {what}. Restore it, or build into a fresh folder."


def check_unchanged(store: Store, entry: Entry) -> None:
    if cause := describe_change(store.stat(entry.path), entry):
        raise DataError(f"{store.locate(entry.path)}: {cause}")


def report_file(place: str, error: DataError, on_error: OnError) -> None:
    """Report a whole file as one bad input. `error` starts with its place, which `on_error` adds again."""
    cause = re.sub(f"^{re.escape(place)}[:,] ", "", str(error))
    on_error(place, type(error)(cause.replace(place, "the file", 1)))


def record_places(name: str, first: int) -> Place:
    """Places for a batch that starts at record `first` of a binary file. Those count from 0."""
    return lambda row: f"{name}, record {first + row}"
