"""What goes wrong while converting, before and after it is known which record is to blame."""

from __future__ import annotations

import reprlib
from typing import Any

from shardstream.errors import SchemaError

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 60
_BRIEF.maxlevel = 2


class ConversionError(Exception):
    """Some value of a batch cannot be stored. The message gives the cause and the fix, but no place."""


class RecordError(SchemaError):
    """One record of a batch cannot be stored. The records before `row` can."""

    row: int = 0
    reason: str = ""  # the message without the place


def brief(value: Any) -> str:
    """A short, printable form of a user's value."""
    if isinstance(value, int) and value.bit_length() > 256:
        return f"an integer of {value.bit_length()} bits"
    return _BRIEF.repr(value)
