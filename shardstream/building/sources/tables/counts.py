"""Counting a column's cells by what they could be. Counts add up across blocks and files, so no cut changes them."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardstream.building.inference import Place
from shardstream.building.sources.options import SourceOptions
from shardstream.building.sources.tables.cells import MARKS, matches, number_pattern, parse_time, stripped, thousands
from shardstream.columns.arrays import without_nulls

ISO_TYPES = {"iso date": pa.date32(), "iso time": pa.timestamp("us"), "iso zoned": pa.timestamp("us", "UTC")}

_ENOUGH_TEXT = 1000  # past this many cells of text, a column that is mostly text is no longer looked at
_SHORT_INTEGER = r"0|-?[1-9]\d{0,14}|\+[1-9]\d{0,5}|[+-]0"
_LONG_INTEGER = r"-?[1-9]\d{15,}"
_PLAIN_FLOAT = r"-?(?:0\.\d+|[1-9]\d{0,14}\.(?:\d\d?|\d{4,}))(?:[eE][+-]?\d\d?)?"  # cannot be a number of thousands
_CODE = r"[+-]?0\d+|\+\d+"  # postal codes, padded ids and phone numbers
_SHEET_ERROR = r"#(?:DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|##+)"
_AMOUNT = r"[+-]?[$€£¥] ?[+-]?\d[\d.,]*|[+-]?\d[\d.,]*(?:[ \xa0]?[%$€£¥]|[ \xa0][\pL°/]{1,4})"
_ISO_DATE = r"\d{4}-\d\d-\d\d"
_ISO_TIME = _ISO_DATE + r"[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,9})?)?"
_ISO = {"iso date": _ISO_DATE, "iso time": _ISO_TIME, "iso zoned": _ISO_TIME + r"(?:Z|[+-]\d\d(?::?\d\d)?)"}
_DATE_LIKE = r"(?:\d{1,4}[-./ ]\w{1,9}[-./ ]\d{1,4}|[A-Za-z]{3,9} \d{1,2},? \d{4})(?: \d[\d:. APMapm]+)?"
_DAYS = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y"),
    *("%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%d-%b-%y"),
)
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_MAX_DATE_TRIES = 20


@dataclass
class CellCounts:
    """How many of a column's cells fall in each category, from which its type is inferred.

    "filled" counts the cells that are not missing. Each of those is one of integer, number, code, bool, an ISO type,
    date or text. The other categories overlap with these.
    """

    counts: Counter[str] = field(default_factory=Counter)
    firsts: dict[str, tuple[str, str]] = field(default_factory=dict)  # the place and text of the first of each
    spellings: list[str] = field(default_factory=list)  # the strptime formats that fit its first date

    def merge(self, other: CellCounts) -> None:
        self.counts.update(other.counts)
        self.firsts = other.firsts | self.firsts
        self.spellings = list(dict.fromkeys(self.spellings + other.spellings))

    def observe(self, texts: pa.Array, place: Place, options: SourceOptions, *, declared: bool) -> None:
        counts = self.counts
        if not declared and counts["text"] > _ENOUGH_TEXT and 2 * counts["text"] > counts["filled"]:
            counts.update(text=len(texts), filled=len(texts))
            return
        if not options.trim and "padded" not in self.firsts:
            whole = _UnclassifiedCells(self, texts, place)
            whole.count("padded", np.asarray(pc.starts_with(texts, " ")) | np.asarray(pc.ends_with(texts, " ")))
        cells = _UnclassifiedCells(self, stripped(texts, options), place)
        counts["filled"] += len(cells.left)
        if options.date_format:
            self.spellings = [options.date_format]
            if counts["date"] == counts["filled"] - len(cells.left) or declared:
                self._dates(cells)
        self._numbers(cells)
        cells.take("bool", "(?i:true|false)")
        for category, pattern in _ISO.items():
            found = cells.take(category, pattern)
            if len(found):
                self._check_iso(found, ISO_TYPES[category])
        if not options.date_format:
            self._find_spellings(cells)
            self._dates(cells)
        cells.count("sheet error", cells.match(_SHEET_ERROR))
        cells.count("amount", cells.match(_AMOUNT))
        cells.take("text", np.ones(len(cells.left), bool))

    def _numbers(self, cells: _UnclassifiedCells) -> None:
        counts = self.counts
        integers = cells.take("integer", _SHORT_INTEGER)
        counts["negative"] += pc.starts_with(integers, "-").true_count
        counts["."] += len(cells.take("number", _PLAIN_FLOAT))
        if not len(cells.left):
            return
        long = cells.match(r"-?[1-9]\d{15,}(?:[.,]0*)?")
        if long.any():
            numbers = [int(re.split("[.,]", text)[0][:40]) for text in cells.left.filter(long).to_pylist()]
            inexact = long.copy()
            inexact[long] = [float(number) != number or abs(number) >= 2**64 for number in numbers]
            cells.count("inexact", inexact)
            counts["negative"] += min(numbers) < 0
            counts["past int64"] += max(numbers) >= 2**63
            counts["past 64 bits"] += max(numbers) >= 2**64 or min(numbers) < -(2**63)
            cells.take("integer", _LONG_INTEGER)
        cells.take("code", _CODE)
        point, comma = (cells.match(number_pattern(mark)) for mark in MARKS)
        for mark, fits in zip(MARKS, (point, comma), strict=True):
            if fits.any():
                cells.count(mark, fits)
                cells.count(f"ambiguous {mark}", point & comma & cells.match(f".*[{mark}].*"))
                cells.count(f"whole {mark}", cells.match(rf"[+-]?[1-9]\d{{0,2}}(?:[{thousands(mark)}]\d{{3}}){{1,5}}"))
        cells.take("number", point | comma)

    def _check_iso(self, found: pa.Array, dtype: pa.DataType) -> None:
        is_date, zone = dtype == pa.date32(), getattr(dtype, "tz", None)
        if not is_date and pc.match_substring_regex(found, r"\.\d{7}").true_count:
            self.counts["nanoseconds"] += 1
        for unit in ("us", "ns"):
            try:
                found.cast(dtype if is_date and unit == "us" else pa.timestamp(unit, zone))
            except pa.ArrowInvalid:
                self.counts[f"invalid {unit}"] += 1

    def _find_spellings(self, cells: _UnclassifiedCells) -> None:
        if self.spellings or not len(cells.left):
            return
        for text in cells.left.filter(cells.match(_DATE_LIKE))[:_MAX_DATE_TRIES].to_pylist():
            clocks = _CLOCKS[1:] if ":" in text else _CLOCKS[:1]
            self.spellings = [day + clock for day in _DAYS for clock in clocks if parse_time(text, day + clock)]
            if self.spellings:
                return

    def _dates(self, cells: _UnclassifiedCells) -> None:
        if not self.spellings or not len(cells.left):
            return
        coded = cells.left.dictionary_encode()
        texts, codes = coded.dictionary.to_pylist(), coded.indices.to_numpy()
        times = [[parse_time(text, spelling) for text in texts] for spelling in self.spellings]
        fits = [np.array([time is not None for time in found])[codes] for found in times]
        for spelling, mask in zip(self.spellings, fits, strict=True):
            cells.count(spelling, mask)
        cells.count("ambiguous date", np.array([len(set(row) - {None}) > 1 for row in zip(*times, strict=True)])[codes])
        cells.take("date", np.any(fits, axis=0))


class _UnclassifiedCells:
    """The cells of one column of a block that are in no category yet. `left` holds them."""

    def __init__(self, seen: CellCounts, cells: pa.Array, place: Place) -> None:
        self._seen, self._place = seen, place
        self._rows = np.flatnonzero(np.asarray(cells.is_valid())) if cells.null_count else np.arange(len(cells))
        self.left = without_nulls(cells)

    def match(self, pattern: str) -> np.ndarray:
        return np.asarray(matches(self.left, pattern)) if len(self.left) else np.zeros(0, bool)

    def count(self, category: str, mask: np.ndarray) -> int:
        count = int(np.count_nonzero(mask))
        if count:
            self._seen.counts[category] += count
            if category not in self._seen.firsts:
                at = int(mask.argmax())
                self._seen.firsts[category] = self._place(int(self._rows[at])), self.left[at].as_py()[:200]
        return count

    def take(self, category: str, which: str | np.ndarray) -> pa.Array:
        """Count, remove and return the cells that match a pattern or a mask."""
        mask = self.match(which) if isinstance(which, str) else which
        count, cells = self.count(category, mask), self.left
        if not count:
            return cells[:0]
        if count == len(cells):
            self.left = cells[:0]
            return cells
        self.left, self._rows = cells.filter(~mask), self._rows[~mask]
        return cells.filter(mask)
