"""Choosing how to read each column, from the evidence of all its cells.

A column takes a type only if every cell fits it. Otherwise it is text, which loses nothing. Where two spellings fit
and give different values, the user is asked.
"""

from __future__ import annotations

from collections.abc import Mapping

import pyarrow as pa

from shardstream.building.sources.options import SourceOptions
from shardstream.building.sources.tables.cells import ISO, MARKS, CellFormat
from shardstream.building.sources.tables.counts import ISO_TYPES, CellCounts
from shardstream.columns.errors import brief
from shardstream.columns.schema import Column
from shardstream.errors import DataError

_CLOCK_CODES = ("%H", "%I", "%M", "%S", "%X", "%c")
_LABEL_CHARS = 40  # a stray space matters in a label, where it makes another class, more than in prose
_FAMILIES = {"numbers": ("integer", "number"), "dates": ("date", *ISO_TYPES), "true and false": ("bool",)}


class TypeInference:
    def __init__(self, columns: Mapping[str, CellCounts], options: SourceOptions, semicolons: bool) -> None:
        self._columns, self._options, self._semicolons = columns, options, semicolons
        self.notes: list[str] = []
        # What the columns that can be read only one way say of the whole table.
        numeric = [seen for seen in columns.values() if _all(seen, "integer", "number") and seen.counts["number"]]
        self._sure_marks = {marks[0] for marks in map(_marks, numeric) if len(marks) == 1}
        self._sure_days = {fits[0].split()[0] for fits in map(_spellings, columns.values()) if len(fits) == 1}

    def reading(self, name: str, declared: Column | None) -> CellFormat:
        seen = self._columns[name]
        if declared is not None:
            return CellFormat(declared, self._declared_spelling(declared, seen))
        found = self._inferred(name, seen) if seen.counts["filled"] else None
        if found is None:
            self._explain_text(name, seen)
            return CellFormat(Column(name, pa.string()))
        return CellFormat(Column(name, found[0]), found[1], checked=True)

    def _inferred(self, name: str, seen: CellCounts) -> tuple[pa.DataType, str] | None:
        counts = seen.counts
        if _all(seen, "integer"):
            if counts["past 64 bits"] or (counts["past int64"] and counts["negative"]):
                return None
            return pa.uint64() if counts["past int64"] else pa.int64(), "."
        if _all(seen, "integer", "number"):
            return self._number_type(name, seen)
        if _all(seen, "bool"):
            return pa.bool_(), ""
        if fits := _spellings(seen):
            spelling = self._date_spelling(name, seen, fits)
            timed = any(code in spelling for code in _CLOCK_CODES)
            return pa.timestamp("us", "UTC" if "%z" in spelling else None) if timed else pa.date32(), spelling
        unit = "ns" if counts["nanoseconds"] else "us"
        if not counts[f"invalid {unit}"]:
            if _all(seen, "iso date"):
                return pa.date32(), ISO
            if _all(seen, "iso date", "iso time") or _all(seen, "iso zoned"):
                return pa.timestamp(unit, "UTC" if counts["iso zoned"] else None), ISO
        return None

    def _number_type(self, name: str, seen: CellCounts) -> tuple[pa.DataType, str] | None:
        marks = [mark for mark in _marks(seen) if self._options.decimal in (None, mark)]
        if not marks:
            return None
        mark = self._mark(name, seen, marks)
        if mark == "," and not (self._semicolons or self._options.decimal):
            raise _ask(name, seen, ",", "has a decimal comma, or is a list", f"--decimal , or {_as(name, 'string')}")
        if seen.counts[f"whole {mark}"] == seen.counts["number"] and not seen.counts["inexact"]:
            if not self._options.decimal:
                sample = brief(seen.firsts[f"whole {mark}"][1])
                self.notes.append(f"Column {name!r} is read as whole numbers with thousands marks, such as {sample}.")
            return pa.int64(), mark
        if seen.counts["inexact"]:
            cause = f"is too long for a float, which {brief(seen.firsts['number'][1])} in the same column needs"
            raise _ask(name, seen, "inexact", cause, f"{_as(name, 'string')} or {_as(name, 'float64')}")
        return pa.float64(), mark

    def _mark(self, name: str, seen: CellCounts, marks: list[str]) -> str:
        twofold = [mark for mark in MARKS if seen.counts[f"twofold {mark}"]]
        if len(marks) == 1 or not twofold:
            return marks[0]
        if len(self._sure_marks) == 1:
            return next(iter(self._sure_marks))
        if twofold == ["."] and not self._semicolons:
            return "."
        cause = "may have a decimal mark or a thousands mark"
        raise _ask(name, seen, f"twofold {twofold[-1]}", cause, "--decimal . or --decimal , to name the decimal mark")

    def _date_spelling(self, name: str, seen: CellCounts, fits: list[str]) -> str:
        if self._options.date_format:
            return fits[0]
        if len(fits) > 1 and seen.counts["twofold date"]:
            fits = [spelling for spelling in fits if spelling.split()[0] in self._sure_days] or fits
        choices = " or ".join(f"--date-format '{spelling}'" for spelling in fits) + f", or {_as(name, 'string')}"
        if len(fits) > 1 and seen.counts["twofold date"]:
            raise _ask(name, seen, "twofold date", "may have the day or the month first", choices)
        if "%y" in fits[0]:
            raise _ask(name, seen, "date", "may be a date, but its year has two digits", choices)
        return fits[0]

    def _declared_spelling(self, column: Column, seen: CellCounts) -> str:
        """The spelling that fits most cells. The others are reported when they are read."""
        counts = seen.counts
        if pa.types.is_date(column.dtype) or pa.types.is_timestamp(column.dtype):
            best = max((counts[spelling] for spelling in seen.spellings), default=0)
            if best <= sum(counts[sort] for sort in ISO_TYPES):
                return ISO
            return self._date_spelling(column.name, seen, [s for s in seen.spellings if counts[s] == best])
        if column.shape or not (column.numpy is not None or pa.types.is_decimal(column.dtype)):
            return ""
        best = max(counts[mark] for mark in MARKS)
        marks = [mark for mark in MARKS if counts[mark] == best]
        return self._options.decimal or self._mark(column.name, seen, marks)

    def _explain_text(self, name: str, seen: CellCounts) -> None:
        """Say why a column is text, if most of it is something else."""
        counts = seen.counts
        if counts["amount"] and _all(seen, "amount", "integer", "number"):
            place, text = seen.firsts["amount"]
            self.notes.append(
                f"Column {name!r} is kept as text, because its numbers carry a unit ({place} holds {brief(text)}). "
                "Convert it in a transform."
            )
            return
        place, text = seen.firsts.get("padded", ("", ""))
        if text.strip() and len(text) <= _LABEL_CHARS:
            self.notes.append(f"Spaces around text are kept ({place} holds {brief(text)}). Pass --trim to remove them.")
        for family, sorts in _FAMILIES.items():
            fitting = sum(counts[sort] for sort in sorts)
            if not fitting or 2 * fitting < counts["filled"]:
                continue
            if counts["sheet error"] == counts["text"] > 0:
                token = seen.firsts["sheet error"][1]
                cause = f"is a spreadsheet's error among {family}"
                raise _ask(name, seen, "sheet error", cause, f"--null-values '{token}' or {_as(name, 'string')}")
            others = ("text", "code", "integer", "number", "bool", "date", *ISO_TYPES)
            odd = next((sort for sort in others if counts[sort] and sort not in sorts), None)
            if odd:
                why = f"{seen.firsts[odd][0]} holds {brief(seen.firsts[odd][1])}"
            else:
                why = "they are not all valid, in range and spelled one way"
            self.notes.append(
                f"Column {name!r} holds {family}, but is kept as text because {why}. "
                "To change that, give it a type with --column-types, or name missing values with --null-values."
            )
            return


def _all(seen: CellCounts, *sorts: str) -> bool:
    return sum(seen.counts[sort] for sort in sorts) == seen.counts["filled"]


def _marks(seen: CellCounts) -> list[str]:
    return [mark for mark in MARKS if seen.counts[mark] == seen.counts["number"]]


def _spellings(seen: CellCounts) -> list[str]:
    return [spelling for spelling in seen.spellings if seen.counts[spelling] == seen.counts["filled"] > 0]


def _as(name: str, dtype: str) -> str:
    return f"--column-types '{name}:{dtype}'"


def _ask(name: str, seen: CellCounts, sort: str, cause: str, flags: str) -> DataError:
    place, text = seen.firsts[sort]
    return DataError(f"{place}: {brief(text)} in column {name!r} {cause}. Pass {flags}.")
