"""Planning and reading tables."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from shardstream.building.inference import Place
from shardstream.building.sources.base import OnError, SourceBatch
from shardstream.building.sources.pieces import Cutter, Piece, Planning
from shardstream.building.sources.streams import InputStream, StreamReader
from shardstream.building.sources.tables.cells import MAX_SEARCHED_CELLS, CellFormat, cell_fault, read_cells
from shardstream.building.sources.tables.counts import CellCounts
from shardstream.building.sources.tables.inference import TypeInference
from shardstream.building.sources.tables.layout import find_end, find_layout
from shardstream.building.sources.tables.rows import RowBlock, TableLayout, iter_blocks
from shardstream.columns.errors import ConversionError
from shardstream.errors import DataError, UsageError
from shardstream.storage import Entry

_FILES_AT_A_TIME = 256
_TOTAL = re.compile(r"(grand |sub-?)?totals?( général)?:?|sum(me)?:?|gesamt(summe)?:?|totale:?|合计|合計|итого:?", re.I)


@dataclass
class _TableScan:
    """What planning learns from one file."""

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
    notes: dict[str, str] = {}  # the first on each topic
    cuts, semicolons = [], True
    for at in range(0, len(planning.entries), _FILES_AT_A_TIME):
        entries = planning.entries[at : at + _FILES_AT_A_TIME]
        scans = planning.store.map(lambda entry: _scan_table(planning, entry, fine_step), entries)
        for entry, scan in zip(entries, scans, strict=True):
            if scan is None:
                notes.setdefault("empty", f"{entry.path} is empty.")
                continue
            if named and named != set(scan.layout.names) - {""}:
                if named.isdisjoint(scan.layout.names):
                    raise DataError(
                        f"{planning.store.locate(entry.path)} shares no column with the files before it. If it lacks "
                        "the header, add that. If it is another table, name the files you want with a glob."
                    )
                notes.setdefault("columns", f"{entry.path} has other columns than the files before it. Gaps are null.")
            named.update(filter(None, scan.layout.names))
            semicolons &= scan.layout.dialect.delimiter == b";"
            if scan.layout.skipped:
                above = f"the lines above the header of {entry.path}, from {scan.layout.skipped!r}"
                notes.setdefault("title", f"Left out {above}. Pass --skip-rows to choose the header yourself.")
            if scan.repeats:
                notes.setdefault("repeats", f"Left out {scan.repeats} repeat(s) of the header in {entry.path}.")
            if scan.blanks:
                blanks = f"{scan.blanks:,} blank row(s) in {entry.path}"
                notes.setdefault("blanks", f"Left out {blanks}. If they are records, pass --keep-blank-lines.")
            for name, seen in scan.columns.items():
                columns.setdefault(name, CellCounts()).merge(seen)
            cuts.append((scan.pieces, scan.seekable))
    kept = {name: seen for name, seen in columns.items() if name in named or seen.counts["filled"]}
    _check_declared(planning, kept)
    inference = TypeInference(kept, planning.options, semicolons)
    formats = [inference.cell_format(name, planning.declared.get(name)) for name in kept]
    planning.facts["readings"] = [cell_format.to_json() for cell_format in formats]
    planning.notes += [*notes.values(), *inference.notes]
    return planning.final_pieces(cuts)


def _check_declared(planning: Planning, columns: dict[str, CellCounts]) -> None:
    folders = [column["name"] for column in planning.facts.get("partitions", ())]
    unknown = [name for name in planning.facts["typed"] if name not in columns and name not in folders]
    if columns and unknown:
        known = ", ".join(map(repr, list(columns)[:50]))
        raise UsageError(f"--column-types names {unknown[0]!r}, which the table lacks. Its columns are: {known}.")


def _scan_table(planning: Planning, entry: Entry, step: int) -> _TableScan | None:
    """Read one file through, to count its cells and cut it into pieces. None if it has no rows."""
    options = planning.options
    stream = InputStream(planning.store, entry, text=True, encoding=options.encoding)
    layout = find_layout(stream, planning.facts["kind"], options)
    if layout is None:
        return None
    scan = _TableScan(layout, stream.seekable, {name: CellCounts() for name in _column_names(layout)})
    cutter = Cutter(entry, step, layout.start, layout.line)
    first = last = None
    stop = find_end(stream, options.skip_footer)
    for block in iter_blocks(stream, layout, layout.start, stop, layout.line, strict=options.encoding is None):
        cutter.add_many(block.offsets, block.lines)
        scan.repeats += block.repeats
        scan.blanks += block.blanks
        if not len(block.lines):
            continue
        place = _places(stream.name, block.lines)
        for (name, seen), cells in zip(scan.columns.items(), block.columns, strict=True):
            seen.observe(cells, place, options, declared=name in planning.declared)
        first, last = first or _row_at(block, 0, place), _row_at(block, len(block.lines) - 1, place)
    scan.pieces = cutter.finish(stream.position)
    if first and last:
        _refuse_odd_rows(planning, scan, first, last)
    return scan


def _row_at(block: RowBlock, row: int, place: Place) -> tuple[str, list[str]]:
    return place(row), [column[row].as_py().strip() for column in block.columns]


def _refuse_odd_rows(
    planning: Planning, scan: _TableScan, first: tuple[str, list[str]], last: tuple[str, list[str]]
) -> None:
    """Raise for a row of units below the header, or of totals below the data, which would pass for a record."""
    numeric = {
        at: seen
        for at, (name, seen) in enumerate(scan.columns.items())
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
    """Reads CSV and TSV files, with the cell formats that planning chose."""

    _last_layout: tuple[Entry, TableLayout | None] | None = None

    @cached_property
    def _formats(self) -> list[CellFormat]:
        return [CellFormat.from_json(stored) for stored in self.spec["readings"]]

    def read_stream(self, stream: InputStream, piece: Piece, on_error: OnError) -> Iterator[SourceBatch]:
        if self._last_layout is None or self._last_layout[0] != piece.entry:
            self._last_layout = piece.entry, find_layout(stream, self.spec["kind"], self.options)
        if layout := self._last_layout[1]:
            for block in iter_blocks(stream, layout, piece.start, piece.stop, piece.first, strict=False):
                for line, cause in block.faults:
                    on_error(f"{stream.name}, line {line}", DataError(cause))
                if len(block.lines):
                    texts = pa.record_batch(block.columns, _column_names(layout))
                    yield from self._batches(texts, stream.name, block.lines, block.size, on_error)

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
        for cell_format in self._formats:
            cells = by_name.get(cell_format.column.name)
            if cells is None:
                arrays.append(pa.nulls(len(texts), cell_format.column.arrow))
                continue
            values, wrong = read_cells(cells, cell_format, self.options)
            arrays.append(values)
            for row in wrong:
                faults.setdefault(row, cell_fault(cells[row].as_py(), cell_format))
        return pa.record_batch(arrays, [cell_format.column.name for cell_format in self._formats]), faults
