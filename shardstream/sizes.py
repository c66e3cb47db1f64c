"""Sizes as people write them."""

import re

from shardstream.errors import UsageError

MAX_SIZE = 2**50

_SIZE = re.compile(r"\s*(\d{1,16}(?:\.\d{0,16})?|\.\d{1,16})\s*([kmgt]?)(?:i?b)?\s*", re.IGNORECASE)


def parse_size(size: int | str, name: str) -> int:
    """Bytes, from a number or from text such as `256MB`. Units count in powers of 1,024."""
    found = _SIZE.fullmatch(str(size))
    value = int(float(found[1]) * 1024 ** " kmgt".index(found[2].lower() or " ")) if found else 0
    if not 0 < value <= MAX_SIZE:
        raise UsageError(
            f"{name}: {size!r} is not a size. Write a number of bytes above 0, or as in 512KB, 256MB, 1GB."
        )
    return value
