"""Errors for values that do not fit their column. They name no file or record: the caller adds that."""

from __future__ import annotations

import reprlib
from typing import Any

from shardstream.columns.schema import Column
from shardstream.errors import SchemaError

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 60
_BRIEF.maxlevel = 2


class ConversionError(Exception):
    """A value cannot take the type that is asked for. The message goes on from the column's name: "holds 300"."""


def mismatch(column: Column, found: str) -> SchemaError:
    return SchemaError(f"column {column.name!r} is {column.type_text}, but it holds {found}")


def brief(value: Any) -> str:
    """A short, printable form of a user's value."""
    if isinstance(value, int) and value.bit_length() > 256:
        return f"an integer of {value.bit_length()} bits"
    return _BRIEF.repr(value)
