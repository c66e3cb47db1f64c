"""Checks of the arguments that users give."""

import numbers
import re
import warnings
from typing import Any

from shardstream.errors import UsageError

MAX_SIZE = 2**50

_LIKELY_MEGABYTES = 1024, 8192  # up to these, a number, or text with no unit, was hardly meant as bytes
_SIZE = re.compile(r"\s*(\d{1,16}(?:\.\d{0,16})?|\.\d{1,16})\s*([kmgt]?)(?:i?b)?\s*", re.IGNORECASE)


def parse_size(size: int | str, name: str) -> int:
    """Bytes, from a number or from text such as `256MB`. Units count in powers of 1,024."""
    found = _SIZE.fullmatch(str(size))
    value = int(float(found[1]) * 1024 ** " kmgt".index(found[2].lower() or " ")) if found else 0
    if not 0 < value <= MAX_SIZE:
        raise UsageError(
            f"{name}: {size!r} is not a size. Write a number of bytes above 0, or as in 512KB, 256MB, 1GB."
        )
    if str(size).strip().isdecimal() and value <= _LIKELY_MEGABYTES[isinstance(size, str)]:
        warnings.warn(f"{name} is {value} bytes, as it has no unit. For megabytes, write {value}MB.", stacklevel=3)
    return value


def whole_number(name: str, value: Any, least: int | None = 0) -> int:
    """`value` as an int, for an argument that may also arrive as a NumPy integer."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or (least is not None and value < least):
        bound = "" if least is None else f" of at least {least}"
        raise UsageError(f"{name} must be a whole number{bound}, not {value!r}.")
    return int(value)


def seconds(name: str, value: Any) -> float:
    """A length of time, in which None counts as 0."""
    if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) < 1e9):
        raise UsageError(f"{name} must be a number of seconds, not {value!r}.")
    return float(value or 0)
