"""How to read a source. The command line makes a flag of each field, so this module imports nothing heavy."""

from __future__ import annotations

import codecs
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from shardstream.errors import UsageError

INPUT_FORMATS = (
    "files",
    "parquet",
    "csv",
    "tsv",
    "jsonl",
    "json",
    "text",
    "tfrecord",
    "tfrecord-bytes",
    "webdataset",
    "arrow",
)
MAX_SKIPPED_ROWS = 10_000

_FORMAT_ALIASES = {
    "ndjson": "jsonl",
    "txt": "text",
    "lines": "text",
    "tar": "webdataset",
    "wds": "webdataset",
    "feather": "arrow",
    "ipc": "arrow",
}
_TEXT_OPTIONS = "input_format classes column_types records_at encoding delimiter quote null_values".split()  # noqa: SIM905
_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}


def _option(help: str, default: Any = None) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class SourceOptions:
    """The options for reading a source. One that is None is detected from the input, with an error if ambiguous."""

    input_format: str | None = _option(f"What the input files are: {', '.join(INPUT_FORMATS)}. Detected if not given.")
    label_from_folder: bool = _option("Add `label` and `class` from the sub-folder that each file lies in.", False)
    classes: str | None = _option("The classes in label order, as in cat,dog. Default: the folders found, sorted.")
    column_types: str | None = _option("Types for columns of a CSV or JSON input, as in zip:string,price:float32.")
    records_at: str | None = _option("The key of a JSON object's list of records, as in data or a.b; `.` for itself.")
    encoding: str | None = _option("The text encoding, such as windows-1252. Default: UTF-8, or what a BOM says.")
    delimiter: str | None = _option("The character between a table's fields, or `tab`. Detected if not given.")
    quote: str | None = _option("The character that quotes a table's fields, or `none`. Default: the double quote.")
    decimal: str | None = _option("The decimal mark of a table's numbers: `.` or `,`. Detected if not given.")
    date_format: str | None = _option("How the input spells dates, in strptime codes, such as %d/%m/%Y.")
    null_values: str | None = _option("More spellings of a missing value in a table, as in ?,-,-999.")
    skip_rows: int | None = _option("Lines above a table's header to leave out. A plain title is detected.")
    header_rows: int | None = _option("Rows in a table's header: 0 for none, 2 to leave out a row of units.")
    skip_footer: int | None = _option("Lines at the end of a table to leave out, such as a row of totals.")
    trim: bool = _option("Remove the spaces around text in a table, and around lines of text.", False)
    keep_blank_lines: bool = _option("Make a record of each blank line of a text file or table too.", False)

    def __post_init__(self) -> None:
        for name in ("classes", "null_values", "column_types"):  # from Python, also a list or a dict
            given = getattr(self, name)
            if isinstance(given, (list, tuple, dict)):
                parts = [f"{key}:{kind}" for key, kind in given.items()] if isinstance(given, dict) else given
                if name != "column_types" and any("," in str(part) for part in parts):
                    raise UsageError(f"{flag_name(name)} cannot take a name with a comma in it. Rename that one.")
                object.__setattr__(self, name, ",".join(map(str, parts)))
        for name in _TEXT_OPTIONS:
            if not isinstance(getattr(self, name), (str, type(None))):
                raise UsageError(f"{flag_name(name)} takes text, not {getattr(self, name)!r}.")
        for name in ("skip_rows", "header_rows", "skip_footer"):
            count = getattr(self, name)
            if count is not None and (type(count) is not int or not 0 <= count <= MAX_SKIPPED_ROWS):
                raise UsageError(f"{flag_name(name)} takes a whole number from 0 to {MAX_SKIPPED_ROWS}, not {count!r}.")
        if self.input_format is not None:
            name = self.input_format.lower()
            object.__setattr__(self, "input_format", _FORMAT_ALIASES.get(name, name))
            if self.input_format not in INPUT_FORMATS:
                raise UsageError(f"--input-format {name!r} is unknown. Choose from: {', '.join(INPUT_FORMATS)}.")
        self._check_text_options()

    def numbered_classes(self, found: Iterable[str], place: str) -> list[str]:
        """The classes in label order: those of --classes, which must include all that were `found` at `place`."""
        named = [name.strip() for name in (self.classes or "").split(",")]
        if len(set(named)) < len(named):
            raise UsageError("--classes names a class twice. Name each once.")
        if missing := sorted(set(found) - set(named)):
            raise UsageError(f"{place} has the class {missing[0]!r}. Add it to --classes.")
        return named

    def _check_text_options(self) -> None:
        if self.delimiter is not None:
            object.__setattr__(self, "delimiter", _DELIMITERS.get(self.delimiter.lower(), self.delimiter))
            if not _is_usable_character(self.delimiter) or self.delimiter == (self.quote or '"'):
                raise UsageError(f"--delimiter {self.delimiter!r} cannot work. Give one ASCII character, or `tab`.")
        if self.quote not in (None, "none") and not (_is_usable_character(self.quote) and self.quote.strip()):
            raise UsageError(f"--quote {self.quote!r} cannot work. Give one ASCII character, or `none`.")
        if self.decimal not in (None, ".", ","):
            raise UsageError(f"--decimal {self.decimal!r} cannot work. Give `.` or `,`.")
        if self.date_format is not None:
            _check_date_format(self.date_format)
        if self.encoding is not None:
            try:
                b"\0\0\0\0".decode(self.encoding, "ignore")  # refuses the codecs that are not for text, too
                object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)
            except (LookupError, ValueError):
                raise UsageError(
                    f"--encoding {self.encoding!r} is unknown. Give a name such as utf-8, windows-1252 or shift-jis."
                ) from None


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def _is_usable_character(text: str) -> bool:
    return len(text) == 1 and text.isascii() and text not in "\0\r\n"


def _check_date_format(spelling: str) -> None:
    import re
    from datetime import datetime, timezone

    try:
        usable = datetime.strptime(datetime(2001, 2, 3, tzinfo=timezone.utc).strftime(spelling), spelling).year == 2001
    except (TypeError, ValueError, re.error):
        usable = False
    if not usable:
        raise UsageError(f"--date-format {spelling!r} cannot work. Use strptime codes with a year, as in %d/%m/%Y.")
