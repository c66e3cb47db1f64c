"""Converting a table's text cells to typed values."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from datetime import datetime, timezone
from decimal import Decimal
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shardstream.building.inference.arrays import infer_column
from shardstream.building.inference.values import to_arrow
from shardstream.building.sources.base import record_values
from shardstream.building.sources.options import SourceOptions
from shardstream.columns.casting import cast
from shardstream.columns.errors import ConversionError, brief
from shardstream.columns.schema import Column, is_string

types = pa.types

# Missing values in any column but one of text, where "NA" may be Namibia.
NULLS = ("", "NA", "N/A", "n/a", "na", "#N/A", "<NA>", "null", "NULL", "Null", "None", "NaT", "\\N")
ISO = "iso"
MAX_SEARCHED_CELLS = 8192
MARKS = (".", ",")  # decimal marks

_EXPONENT = r"(?:[eE](?:-\d{1,3}|\+?(?:0?\d{1,2}|[12]\d\d|30[0-7])))?"
_GROUP_SEPARATORS = "\u00a0\u202f'’"
_BOOLS = {"true": True, "yes": True, "t": True, "y": True, "1": True} | dict.fromkeys(
    ("false", "no", "f", "n", "0"), False
)


class CellFormat(NamedTuple):
    """How to parse one column's cells: its type, and how its values are written."""

    column: Column
    spelling: str = ""  # the decimal mark of numbers; ISO or a strptime format for dates
    checked: bool = False  # planning found that every cell fits

    def to_json(self) -> list[Any]:
        return [self.column.to_json(), self.spelling, self.checked]

    @classmethod
    def from_json(cls, stored: list[Any]) -> CellFormat:
        return cls(Column.from_json(stored[0]), *stored[1:])


def number_pattern(mark: str, whole: str = r"(?:0|[1-9]\d*)") -> str:
    """A regex for numbers with this decimal mark, and perhaps the other one or a space between thousands."""
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands(mark)}]\d{{3}})+"
    return rf"[+-]?(?:(?:(?:{whole}|{grouped})(?:[{mark}]\d*)?|[{mark}]\d+){_EXPONENT}|(?i:inf|infinity|nan))"


def thousands(mark: str) -> str:
    return ("," if mark == "." else ".") + _GROUP_SEPARATORS


def matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def user_nulls(options: SourceOptions) -> list[str]:
    return [token.strip() for token in options.null_values.split(",")] if options.null_values else []


def blank_to_null(cells: pa.Array, tokens: list[str]) -> pa.Array:
    missing = pc.is_in(cells, pa.array(tokens, pa.string()))
    return pc.if_else(missing, None, cells) if missing.true_count else cells


def stripped(cells: pa.Array, options: SourceOptions) -> pa.Array:
    """Cells without the spaces around them, and with missing values as nulls. Every type but text starts here."""
    return blank_to_null(pc.ascii_trim_whitespace(cells), [*NULLS, *user_nulls(options)])


def parse_time(text: str, spelling: str) -> datetime | None:
    try:
        found = datetime.strptime(text, spelling)
        return found.astimezone(timezone.utc) if found.tzinfo else found
    except (ValueError, OverflowError):
        return None


def read_cells(cells: pa.Array, cell_format: CellFormat, options: SourceOptions) -> tuple[pa.Array, list[int]]:
    """The cells as values of the format's type, and the rows whose cells do not fit it. Those are null.

    Finding bad cells is slow, so with more than MAX_SEARCHED_CELLS it raises ConversionError instead.
    """
    column = cell_format.column
    if not column.shape and is_string(column.dtype):
        cells = pc.utf8_trim_whitespace(cells) if options.trim else cells
        tokens = user_nulls(options) + [""] * column.nullable
        return (blank_to_null(cells, tokens) if tokens else cells).cast(column.dtype), []
    if cell_format.checked and cell_format.spelling == "." and column.numpy is not None and not options.null_values:
        try:
            return cells.cast(column.dtype), []
        except pa.ArrowInvalid:
            pass  # a missing value, a space or a thousands mark
    return _convert_or_bisect(stripped(cells, options), cell_format)


def _convert_or_bisect(cells: pa.Array, cell_format: CellFormat) -> tuple[pa.Array, list[int]]:
    try:
        return _convert(cells, cell_format), []
    except (ConversionError, ValueError, ArithmeticError, RecursionError, pa.ArrowException):
        if len(cells) == 1:
            return pa.nulls(1, cell_format.column.arrow), [0]
        if len(cells) > MAX_SEARCHED_CELLS:
            raise ConversionError from None
    half = len(cells) // 2
    left, early = _convert_or_bisect(cells[:half], cell_format)
    right, late = _convert_or_bisect(cells[half:], cell_format)
    return pa.concat_arrays([left, right]), early + [half + row for row in late]


def _convert(cells: pa.Array, cell_format: CellFormat) -> pa.Array:
    """Raises if any cell does not fit."""
    column, dtype = cell_format.column, cell_format.column.arrow
    if types.is_nested(dtype):
        return cast(to_arrow([cell and json.loads(cell) for cell in cells.to_pylist()], dtype), dtype, declared=True)
    if types.is_boolean(dtype):
        found = pc.index_in(pc.ascii_lower(cells), pa.array(list(_BOOLS)))
        if found.null_count > cells.null_count:
            raise ValueError("not a bool")
        return pa.array(list(_BOOLS.values())).take(found)
    if column.numpy is not None or types.is_decimal(dtype):
        return _numbers(cells, cell_format)
    if cell_format.spelling not in ("", ISO):
        coded = cells.dictionary_encode()
        times = [parse_time(text, cell_format.spelling) for text in coded.dictionary.to_pylist()]
        if None in times:
            raise ValueError("not a date")
        parsed = pa.array(times, pa.timestamp("us", "UTC" if "%z" in cell_format.spelling else None))
        return (parsed.cast(dtype) if types.is_date(dtype) else cast(parsed, dtype, declared=True)).take(coded.indices)
    if types.is_time(dtype):
        return pc.binary_join_element_wise("1970-01-01T", cells, "").cast(pa.timestamp("ns")).cast(dtype)
    return cells.cast(pa.int64()).cast(dtype) if types.is_duration(dtype) else cells.cast(dtype)


def _numbers(cells: pa.Array, cell_format: CellFormat) -> pa.Array:
    dtype, mark = cell_format.column.dtype, cell_format.spelling or "."
    if not cell_format.checked and matches(cells, number_pattern(mark, r"\d+")).false_count:
        raise ValueError("not a number")
    if pc.match_substring_regex(cells, f"^\\+|[{thousands(mark)}]").true_count:
        cells = pc.replace_substring_regex(cells, f"^\\+|[{thousands(mark)}]", "")
    if mark == ",":
        cells = pc.replace_substring(cells, ",", ".")
    if types.is_floating(dtype):
        return cast(cells.cast(pa.float64()), dtype, declared=True)
    try:
        return cells.cast(dtype)
    except pa.ArrowInvalid:
        if types.is_decimal(dtype):
            raise
    exact = [cell and Decimal(cell) for cell in cells.to_pylist()]  # such as 12.0, 1e3 and -0
    if any(number is not None and number != number.to_integral_value() for number in exact):
        raise ValueError("not a whole number")
    return pa.array([None if number is None else int(number) for number in exact], dtype)


def cell_fault(cell: str, cell_format: CellFormat) -> str:
    column = cell_format.column
    fix = "Correct it, name it in --null-values, or give the column another type."
    if column.numpy is not None and re.search(r"\d[.,]\d", cell) and re.fullmatch(r"[\d., +-]+", cell):
        fix = f"If {cell_format.spelling or '.'!r} is not the decimal mark, pass --decimal. Otherwise change the type."
    elif types.is_temporal(column.dtype):
        fix = "Correct it, or give its spelling with --date-format, as in %d/%m/%Y."
    return f"column {column.name!r} is {column.type_text}, but holds {brief(cell)}. {fix}"


def retype(values: Sequence[Any], column: Column, options: SourceOptions) -> tuple[list[Any], dict[int, str]]:
    """JSON values as their declared type, read as a table's cells would be, and the cause for each row that fails."""
    if not column.shape and is_string(column.dtype):
        texts = [v if v is None or isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values]
        as_text = column.dtype == pa.string()
        return [text if as_text or text is None else text.encode(errors="surrogatepass") for text in texts], {}
    cells = [v if v is None or (isinstance(v, str) and v.isascii()) else json.dumps(v) for v in values]
    cell_format = CellFormat(column, (options.date_format or "") if types.is_temporal(column.dtype) else "")
    found, wrong = read_cells(pa.array(cells, pa.string()), cell_format, options)
    faults = {row: cell_fault(str(cells[row]), cell_format) for row in wrong}
    return list(record_values(found, infer_column(column.name, found))), faults
