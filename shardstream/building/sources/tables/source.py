"""Planning and reading tables."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from shardstream.building.sources.base import Cutter, OnError, Piece, Place, Planning, SourceBatch
from shardstream.building.sources.streams import InputStream, StreamReader
from shardstream.building.sources.tables.cells import MAX_SEARCHED_CELLS, CellFormat, cell_fault, read_cells
from shardstream.building.sources.tables.counts import CellCounts
from shardstream.building.sources.tables.inference import TypeInference
from shardstream.building.sources.tables.layout import find_end, find_layout
from shardstream.building.sources.tables.rows import RowBlock, TableLayout, iter_chunks
from shardstream.columns.errors import ConversionError
from shardstream.errors import DataError, UsageError
from shardstream.storage import Entry

_FILES_AT_A_TIME = 256
_TOTAL = re.compile(r"(grand |sub-?)?totals?( général)?:?|sum(me)?:?|gesamt(summe)?:?|totale:?|合计|合計|итого:?", re.I)


@dataclass
class _TableScan:
    """What reading one file found."""

    layout: TableLayout
    seekable: bool
    columns: dict[str, CellCounts]
    pieces: list[Piece] = field(default_factory=list)
    repeats: int = 0
    blanks: int = 0


def _column_names(layout: TableLayout) -> list[str]:
    def unnamed(number: int) -> str:
        name = f"column_{number + 1}"
        while name in layout.names:
            name += "_"
        return name

    return [name or unnamed(number) for number, name in enumerate(layout.names)]


def _places(name: str, lines: np.ndarray) -> Place:
    return lambda row: f"{name}, line {lines[row]}"


def plan(planning: Planning) -> list[Piece]:
    fine_step = planning.fine_step
    columns: dict[str, CellCounts] = {}
    named: set[str] = set()
    notes: dict[str, str] = {}  # one of each sort
    cuts, semicolons = [], True
    for at in range(0, len(planning.entries), _FILES_AT_A_TIME):
        entries = planning.entries[at : at + _FILES_AT_A_TIME]
        surveys = planning.store.map(lambda entry: _survey(planning, entry, fine_step), entries)
        for entry, survey in zip(entries, surveys, strict=True):
            if survey is None:
                notes.setdefault("empty", f"{entry.path} is empty.")
                continue
            if named and named != set(survey.layout.names) - {""}:
                if named.isdisjoint(survey.layout.names):
                    raise DataError(
                        f"{planning.store.locate(entry.path)} shares no column with the files before it. If it lacks "
                        "the header, add that. If it is another table, name the files you want with a glob."
                    )
                notes.setdefault("columns", f"{entry.path} has other columns than the files before it. Gaps are null.")
            named.update(filter(None, survey.layout.names))
            semicolons &= survey.layout.dialect.delimiter == b";"
            if survey.layout.skipped:
                above = f"the lines above the header of {entry.path}, from {survey.layout.skipped!r}"
                notes.setdefault("title", f"Left out {above}. Pass --skip-rows to choose the header yourself.")
            if survey.repeats:
                notes.setdefault("repeats", f"Left out {survey.repeats} repeat(s) of the header in {entry.path}.")
            if survey.blanks:
                blanks = f"{survey.blanks:,} blank row(s) in {entry.path}"
                notes.setdefault("blanks", f"Left out {blanks}. If they are records, pass --keep-blank-lines.")
            for name, counted in survey.columns.items():
                columns.setdefault(name, CellCounts()).merge(counted)
            cuts.append((survey.pieces, survey.seekable))
    kept = {name: seen for name, seen in columns.items() if name in named or seen.counts["filled"]}
    _check_declared(planning, kept)
    inference = TypeInference(kept, planning.options, semicolons)
    planning.facts["readings"] = [inference.reading(name, planning.declared.get(name)).to_json() for name in kept]
    planning.notes += [*notes.values(), *inference.notes]
    return planning.final_pieces(cuts)


def _check_declared(planning: Planning, columns: dict[str, CellCounts]) -> None:
    unknown = [name for name in planning.facts["typed"] if name not in columns]
    if columns and unknown:
        known = ", ".join(map(repr, list(columns)[:50]))
        raise UsageError(f"--column-types names {unknown[0]!r}, which the table lacks. Its columns are: {known}.")


def _survey(planning: Planning, entry: Entry, step: int) -> _TableScan | None:
    """Read one file through, to count its cells and cut it into pieces. None if it has no rows."""
    options = planning.options
    stream = InputStream(planning.store, entry, text=True, encoding=options.encoding)
    layout = find_layout(stream, planning.facts["kind"], options)
    if layout is None:
        return None
    survey = _TableScan(layout, stream.seekable, {name: CellCounts() for name in _column_names(layout)})
    cutter = Cutter(entry, step, layout.start, layout.line)
    first = last = None
    stop = find_end(stream, options.skip_footer)
    for chunk in iter_chunks(stream, layout, layout.start, stop, layout.line, strict=options.encoding is None):
        cutter.add_many(chunk.offsets, chunk.lines)
        survey.repeats += chunk.repeats
        survey.blanks += chunk.blanks
        if not len(chunk.lines):
            continue
        place = _places(stream.name, chunk.lines)
        for (name, counted), cells in zip(survey.columns.items(), chunk.columns, strict=True):
            counted.observe(cells, place, options, declared=name in planning.declared)
        first, last = first or _row(chunk, 0, place), _row(chunk, len(chunk.lines) - 1, place)
    survey.pieces = cutter.finish(stream.position)
    if first and last:
        _refuse_odd_rows(planning, survey, first, last)
    return survey


def _row(chunk: RowBlock, row: int, place: Place) -> tuple[str, list[str]]:
    return place(row), [column[row].as_py().strip() for column in chunk.columns]


def _refuse_odd_rows(
    planning: Planning, survey: _TableScan, first: tuple[str, list[str]], last: tuple[str, list[str]]
) -> None:
    """A row of units below the header, or of totals below the data, would pass for a record."""
    numeric = {
        at: seen
        for at, (name, seen) in enumerate(survey.columns.items())
        if name not in planning.declared
        and seen.counts["integer"] + seen.counts["number"] >= max(2, seen.counts["filled"] - 1)
    }
    texts = [seen.firsts["text"] for seen in numeric.values() if seen.firsts.get("text", ("",))[0] == first[0]]
    blanks = [at for at in numeric if not first[1][at]]
    if planning.options.header_rows is None and texts and len(texts) + len(blanks) == len(numeric):
        raise DataError(
            f"{first[0]}: {texts[0][1]!r} stands above a column of numbers. Pass --header-rows 2 if this row holds "
            "units, --skip-rows 1 if it holds the names of the columns, or --header-rows 1 if it is data."
        )
    label = next((cell for cell in last[1] if cell), "")
    if planning.options.skip_footer is None and numeric and first != last and _TOTAL.fullmatch(label):
        raise DataError(
            f"{last[0]}: the last row, {label!r}, looks like a row of totals. "
            "Pass --skip-footer 1 to leave it out, or --skip-footer 0 if it is data."
        )


class TableReader(StreamReader):
    _last: tuple[Entry, TableLayout | None] | None = None

    @cached_property
    def _readings(self) -> list[CellFormat]:
        return [CellFormat.from_json(stored) for stored in self.spec["readings"]]

    def read_stream(self, stream: InputStream, piece: Piece, on_error: OnError) -> Iterator[SourceBatch]:
        if self._last is None or self._last[0] != piece.entry:
            self._last = piece.entry, find_layout(stream, self.spec["kind"], self.options)
        if layout := self._last[1]:
            for chunk in iter_chunks(stream, layout, piece.start, piece.stop, piece.first, strict=False):
                for line, cause in chunk.faults:
                    on_error(f"{stream.name}, line {line}", DataError(cause))
                if len(chunk.lines):
                    texts = pa.record_batch(chunk.columns, _column_names(layout))
                    yield from self._batches(texts, stream.name, chunk.lines, chunk.size, on_error)

    def _batches(
        self, texts: pa.RecordBatch, name: str, lines: np.ndarray, weight: int, on_error: OnError
    ) -> Iterator[SourceBatch]:
        try:
            batch, faults = self._typed(texts)
        except ConversionError:
            for at in range(0, len(texts), MAX_SEARCHED_CELLS):
                part = slice(at, at + MAX_SEARCHED_CELLS)
                share = weight * len(lines[part]) // len(lines)
                yield from self._batches(texts[part], name, lines[part], share, on_error)
            return
        for row in sorted(faults):
            on_error(f"{name}, line {lines[row]}", DataError(faults[row]))
        keep = np.delete(np.arange(len(batch)), list(faults))
        if len(keep):
            yield SourceBatch(batch.take(keep) if faults else batch, _places(name, lines[keep]), weight)

    def _typed(self, texts: pa.RecordBatch) -> tuple[pa.RecordBatch, dict[int, str]]:
        by_name = dict(zip(texts.schema.names, texts.columns, strict=True))
        arrays = []
        faults: dict[int, str] = {}
        for reading in self._readings:
            cells = by_name.get(reading.column.name)
            if cells is None:
                arrays.append(pa.nulls(len(texts), reading.column.arrow))
                continue
            values, wrong = read_cells(cells, reading, self.options)
            arrays.append(values)
            for row in wrong:
                faults.setdefault(row, cell_fault(cells[row].as_py(), reading))
        return pa.record_batch(arrays, [reading.column.name for reading in self._readings]), faults
