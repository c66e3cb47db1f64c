"""Find the 128-bit integers that Polars puts in an Arrow schema. pyarrow refuses a whole schema that has one.

A serialised schema is a FlatBuffer. The field numbers are those of Message.fbs and Schema.fbs in Arrow's specification.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

_INT = 2  # in the union `Type`
_MAX_FIELDS = 2**20

WIDE_ADVICE = "holds 128-bit integers, which Arrow cannot read. Cast it to Int64, Decimal or String before writing"


def narrowed(message: bytes) -> tuple[bytes, list[str]]:
    """The message with 64 for each wider width, and the columns that had one. Any other data comes back as it is."""
    data, names = bytearray(message), []
    try:
        start = 8 if data.startswith(b"\xff" * 4) else 4
        schema = _follow(data, _member(data, _follow(data, start), 2))
        waiting = [(field, field) for field in _tables(data, _member(data, schema, 1))]
        for count, (column, field) in enumerate(waiting):
            if count > _MAX_FIELDS or len(waiting) > _MAX_FIELDS:
                raise ValueError("the fields form a loop")
            waiting += [(column, child) for child in _tables(data, _member(data, field, 5))]
            if (kind := _member(data, field, 2)) and data[kind] == _INT:
                width = _member(data, _follow(data, _member(data, field, 3)), 0)
                if width and struct.unpack_from("<i", data, width)[0] > 64:
                    struct.pack_into("<i", data, width, 64)
                    name = _follow(data, _member(data, column, 0))
                    names.append(data[name + 4 : name + 4 + struct.unpack_from("<I", data, name)[0]].decode())
    except (struct.error, IndexError, ValueError):
        return message, []
    return bytes(data), list(dict.fromkeys(names))


def _follow(data: bytearray, at: int) -> int:
    return at + int(struct.unpack_from("<I", data, at)[0])


def _member(data: bytearray, table: int, number: int) -> int:
    """Where a table holds that member, or 0 if it is absent."""
    layout = table - struct.unpack_from("<i", data, table)[0]
    present = 4 + 2 * number < struct.unpack_from("<H", data, layout)[0]
    offset = struct.unpack_from("<H", data, layout + 4 + 2 * number)[0] if present else 0
    return offset and table + offset


def _tables(data: bytearray, member: int) -> Iterator[int]:
    vector = _follow(data, member) if member else 0
    for number in range(struct.unpack_from("<I", data, vector)[0] if member else 0):
        yield _follow(data, vector + 4 + 4 * number)
