"""Choosing how to read each column, from the counts of all its cells.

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
    """Chooses a CellFormat for each column of a table, and collects notes on those choices for the user."""

    def __init__(self, columns: Mapping[str, CellCounts], options: SourceOptions, semicolons: bool) -> None:
        self._columns, self._options, self._semicolons = columns, options, semicolons
        self.notes: list[str] = []
        # Columns that can be read only one way settle the decimal mark and the date order for the others.
        numeric = [seen for seen in columns.values() if _all_in(seen, "integer", "number") and seen.counts["number"]]
        self._sure_marks = {marks[0] for marks in map(_fitting_marks, numeric) if len(marks) == 1}
        self._sure_days = {fits[0].split()[0] for fits in map(_fitting_spellings, columns.values()) if len(fits) == 1}

    def cell_format(self, name: str, declared: Column | None) -> CellFormat:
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
        if _all_in(seen, "integer"):
            if counts["past 64 bits"] or (counts["past int64"] and counts["negative"]):
                return None
            return pa.uint64() if counts["past int64"] else pa.int64(), "."
        if _all_in(seen, "integer", "number"):
            return self._number_type(name, seen)
        if _all_in(seen, "bool"):
            return pa.bool_(), ""
        if fits := _fitting_spellings(seen):
            spelling = self._date_spelling(name, seen, fits)
            timed = any(code in spelling for code in _CLOCK_CODES)
            return pa.timestamp("us", "UTC" if "%z" in spelling else None) if timed else pa.date32(), spelling
        unit = "ns" if counts["nanoseconds"] else "us"
        if not counts[f"invalid {unit}"]:
            if _all_in(seen, "iso date"):
                return pa.date32(), ISO
            if _all_in(seen, "iso date", "iso time") or _all_in(seen, "iso zoned"):
                return pa.timestamp(unit, "UTC" if counts["iso zoned"] else None), ISO
        return None

    def _number_type(self, name: str, seen: CellCounts) -> tuple[pa.DataType, str] | None:
        marks = [mark for mark in _fitting_marks(seen) if self._options.decimal in (None, mark)]
        if not marks:
            return None
        mark = self._decimal_mark(name, seen, marks)
        if mark == "," and not (self._semicolons or self._options.decimal):
            flags = f"--decimal , or {_type_flag(name, 'string')}"
            raise _ambiguity(name, seen, ",", "has a decimal comma, or is a list", flags)
        if seen.counts[f"whole {mark}"] == seen.counts["number"] and not seen.counts["inexact"]:
            if not self._options.decimal:
                sample = brief(seen.firsts[f"whole {mark}"][1])
                self.notes.append(f"Column {name!r} is read as whole numbers with thousands marks, such as {sample}.")
            return pa.int64(), mark
        if seen.counts["inexact"]:
            cause = f"is too long for a float, which {brief(seen.firsts['number'][1])} in the same column needs"
            flags = f"{_type_flag(name, 'string')} or {_type_flag(name, 'float64')}"
            raise _ambiguity(name, seen, "inexact", cause, flags)
        return pa.float64(), mark

    def _decimal_mark(self, name: str, seen: CellCounts, marks: list[str]) -> str:
        ambiguous = [mark for mark in MARKS if seen.counts[f"ambiguous {mark}"]]
        if len(marks) == 1 or not ambiguous:
            return marks[0]
        if len(self._sure_marks) == 1:
            return next(iter(self._sure_marks))
        if ambiguous == ["."] and not self._semicolons:
            return "."
        cause = "may have a decimal mark or a thousands mark"
        flags = "--decimal . or --decimal , to name the decimal mark"
        raise _ambiguity(name, seen, f"ambiguous {ambiguous[-1]}", cause, flags)

    def _date_spelling(self, name: str, seen: CellCounts, fits: list[str]) -> str:
        if self._options.date_format:
            return fits[0]
        if len(fits) > 1 and seen.counts["ambiguous date"]:
            fits = [spelling for spelling in fits if spelling.split()[0] in self._sure_days] or fits
        choices = " or ".join(f"--date-format '{spelling}'" for spelling in fits) + f", or {_type_flag(name, 'string')}"
        if len(fits) > 1 and seen.counts["ambiguous date"]:
            raise _ambiguity(name, seen, "ambiguous date", "may have the day or the month first", choices)
        if "%y" in fits[0]:
            raise _ambiguity(name, seen, "date", "may be a date, but its year has two digits", choices)
        return fits[0]

    def _declared_spelling(self, column: Column, seen: CellCounts) -> str:
        """The spelling that fits most cells. The others are reported when they are read."""
        counts = seen.counts
        if pa.types.is_date(column.dtype) or pa.types.is_timestamp(column.dtype):
            best = max((counts[spelling] for spelling in seen.spellings), default=0)
            if best <= sum(counts[category] for category in ISO_TYPES):
                return ISO
            return self._date_spelling(column.name, seen, [s for s in seen.spellings if counts[s] == best])
        if column.shape or not (column.numpy is not None or pa.types.is_decimal(column.dtype)):
            return ""
        best = max(counts[mark] for mark in MARKS)
        marks = [mark for mark in MARKS if counts[mark] == best]
        return self._options.decimal or self._decimal_mark(column.name, seen, marks)

    def _explain_text(self, name: str, seen: CellCounts) -> None:
        """Say why a column is text, if most of it is something else."""
        counts = seen.counts
        if counts["amount"] and _all_in(seen, "amount", "integer", "number"):
            place, text = seen.firsts["amount"]
            self.notes.append(
                f"Column {name!r} is kept as text, because its numbers carry a unit ({place} holds {brief(text)}). "
                "Convert it in a transform."
            )
            return
        place, text = seen.firsts.get("padded", ("", ""))
        if text.strip() and len(text) <= _LABEL_CHARS:
            self.notes.append(f"Spaces around text are kept ({place} holds {brief(text)}). Pass --trim to remove them.")
        for family, categories in _FAMILIES.items():
            fitting = sum(counts[category] for category in categories)
            if not fitting or 2 * fitting < counts["filled"]:
                continue
            if counts["sheet error"] == counts["text"] > 0:
                token = seen.firsts["sheet error"][1]
                flags = f"--null-values '{token}' or {_type_flag(name, 'string')}"
                raise _ambiguity(name, seen, "sheet error", f"is a spreadsheet's error among {family}", flags)
            others = ("text", "code", "integer", "number", "bool", "date", *ISO_TYPES)
            odd = next((category for category in others if counts[category] and category not in categories), None)
            if odd:
                why = f"{seen.firsts[odd][0]} holds {brief(seen.firsts[odd][1])}"
            else:
                why = "they are not all valid, in range and spelled one way"
            self.notes.append(
                f"Column {name!r} holds {family}, but is kept as text because {why}. "
                "To change that, give it a type with --column-types, or name missing values with --null-values."
            )
            return


def _all_in(seen: CellCounts, *categories: str) -> bool:
    return sum(seen.counts[category] for category in categories) == seen.counts["filled"]


def _fitting_marks(seen: CellCounts) -> list[str]:
    return [mark for mark in MARKS if seen.counts[mark] == seen.counts["number"]]


def _fitting_spellings(seen: CellCounts) -> list[str]:
    return [spelling for spelling in seen.spellings if seen.counts[spelling] == seen.counts["filled"] > 0]


def _type_flag(name: str, dtype: str) -> str:
    return f"--column-types '{name}:{dtype}'"


def _ambiguity(name: str, seen: CellCounts, category: str, cause: str, flags: str) -> DataError:
    place, text = seen.firsts[category]
    return DataError(f"{place}: {brief(text)} in column {name!r} {cause}. Pass {flags}.")
