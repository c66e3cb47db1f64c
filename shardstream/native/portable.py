"""The portable codec, on `tfrecord`'s protobuf messages: the fallback where nothing compiles, and the C codec's oracle.

`Codec` in codec.py describes the functions. Every record is parsed as a SequenceExample, whose context has the same
field number and type as an Example's features.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from functools import cache
from typing import Any

import crc32c
import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from shardstream.native.codec import (
    ENCODING_ROOM,
    FRAME_BYTES,
    HEADER_BYTES,
    MAX_FEATURES,
    MAX_RECORD_BYTES,
    OFFSET_BITS,
    Buffer,
    Fault,
    Field,
    Kind,
    Ragged,
    Section,
    Slot,
    Status,
    Usage,
)

_KINDS = {"bytes_list": Kind.BYTES, "float_list": Kind.FLOATS, "int64_list": Kind.INTS}
_LISTS = {int(kind): name for name, kind in _KINDS.items()}
_WORD = 2**32 - 1


class _Refused(Exception):
    """Carries a Fault out of the loops."""


@cache
def _messages() -> Any:
    from tfrecord import example_pb2  # loads torch, if that is installed

    return example_pb2


def _bytes(buffer: Buffer) -> memoryview:
    view = memoryview(buffer)
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def _masked_crc(data: Buffer) -> int:
    crc = crc32c.crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & _WORD


def _mark(crc: int, number: int) -> int:
    x = (crc + number * 0x9E3779B1) & _WORD
    x = (x ^ x >> 16) * 0x85EBCA6B & _WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & _WORD
    return x ^ x >> 16


def _check_frame(rest: memoryview) -> tuple[Status, int, int]:
    """The status, size and payload checksum of the frame that `rest` starts with."""
    if len(rest) < HEADER_BYTES:
        return Status.CUT_SHORT, 0, 0
    size, crc = struct.unpack_from("<QI", rest)
    if crc != _masked_crc(rest[:8]):
        return Status.BAD_LENGTH, 0, 0
    if size > MAX_RECORD_BYTES:
        return Status.TOO_LARGE, 0, 0
    if size + FRAME_BYTES > len(rest):
        return Status.CUT_SHORT, 0, 0
    (crc,) = struct.unpack_from("<I", rest, HEADER_BYTES + size)
    sound = crc == _masked_crc(rest[HEADER_BYTES : HEADER_BYTES + size])
    return Status.SCANNED if sound else Status.BAD_PAYLOAD, size + FRAME_BYTES, crc


def scan(data: Buffer, first: int, base: int, places: Buffer, marks: Buffer | None, /) -> tuple[int, int, int, int]:
    view, status = _bytes(data), Status.SCANNED
    count = end = total = 0
    while count < len(places) and end < len(view):
        status, size, crc = _check_frame(view[end:])
        if status != Status.SCANNED:
            break
        mark = _mark(crc, first + count)
        places[count] = base + end
        if marks is not None:
            marks[count] = mark
        count, end, total = count + 1, end + size, total + mark
    return status, count, end, total & _WORD


def _payload(chunk: Buffer, offset: int) -> bytes:
    rest = _bytes(chunk)[offset:]
    size = int.from_bytes(rest[:8], "little")
    if HEADER_BYTES + size > len(rest):
        raise _Refused(Fault.MALFORMED)
    return bytes(rest[HEADER_BYTES : HEADER_BYTES + size])


def parse_record(payload: bytes, *, thorough: bool = True) -> Any:
    """A SequenceExample message, or None. Protobuf alone would accept other messages, and hide their fields.

    Unless `thorough`, only the outermost message is searched for such fields.
    """
    try:
        record = _messages().SequenceExample.FromString(payload)
    except (DecodeError, UnicodeDecodeError):
        return None
    if not thorough:
        return None if len(UnknownFieldSet(record)) else record
    size = record.ByteSize()
    record.DiscardUnknownFields()
    return record if record.ByteSize() == size else None


def _features(payload: bytes) -> dict[tuple[int, bytes], Any]:
    """Each Feature and FeatureList, by section and key."""
    if (record := parse_record(payload)) is None:
        raise _Refused(Fault.MALFORMED)
    maps = {Section.CONTEXT: record.context.feature, Section.SEQUENCE: record.feature_lists.feature_list}
    return {(section, key.encode()): found[key] for section, found in maps.items() for key in found}


def _list(feature: Any) -> tuple[Kind, list[Any]]:
    name = feature.WhichOneof("kind")
    return (Kind.NONE, []) if name is None else (_KINDS[name], list(getattr(feature, name).value))


def _read(slot: Slot, feature: Any, values: list[Any], width: int = -1) -> int:
    """Append a Feature's values, and return their count."""
    kind, items = (Kind.NONE, []) if feature is None else _list(feature)
    if items and kind != (Kind.BYTES if slot.kind == Kind.RAW else slot.kind):
        raise _Refused(Fault.WRONG_KIND)
    count = -1 if kind == Kind.NONE else sum(map(len, items)) if slot.kind == Kind.RAW else len(items)
    if (slot.kind == Kind.RAW and len(items) > 1) or 0 <= width != count:
        raise _Refused(Fault.WRONG_COUNT)
    if items and kind == Kind.INTS and not slot.low <= min(items) <= max(items) <= slot.high:
        raise _Refused(Fault.OUT_OF_RANGE)
    values += items
    return count


def _packed(slot: Slot, values: list[Any]) -> Any:
    if slot.kind == Kind.INTS:
        return bytearray(np.array(values, np.int64).astype(f"i{slot.item_size}").tobytes())
    if slot.kind == Kind.FLOATS:
        return bytearray(np.array(values, np.float32).tobytes())
    if slot.kind == Kind.RAW:
        return bytearray().join(values)
    lengths = np.array(list(map(len, values)), np.int64)
    return (b"".join(values),), bytearray(np.stack([lengths.cumsum() - lengths, lengths], axis=1).tobytes())


def _collect(slot: Slot, found: Any, counts: list[int], steps: list[int], values: list[Any]) -> None:
    if slot.section == Section.WHOLE_RECORD:
        counts.append(1)
        values.append(found)
    elif slot.section == Section.CONTEXT:
        counts.append(_read(slot, found, values, slot.width))
    else:
        counts.append(-1 if found is None else len(found.feature))
        steps += [] if found is None else [_read(slot, step, values) for step in found.feature]


def decode(
    slots: tuple[Slot, ...],
    outputs: tuple[Buffer | None, ...],
    chunks: tuple[Buffer, ...],
    places: Buffer,
    strict: bool,
    /,
) -> tuple[int, int, int, list[Ragged | None]]:
    known = {(slot.section, slot.key) for slot in slots if slot.section != Section.WHOLE_RECORD}
    collected: list[tuple[list[int], list[int], list[Any]]] = [([], [], []) for _ in slots]
    for row, place in enumerate(places.tolist()):
        number = -1
        try:
            payload = _payload(chunks[place >> OFFSET_BITS], place % 2**OFFSET_BITS)
            features = _features(payload) if known or strict else {}
            if strict and not known.issuperset(features):
                raise _Refused(Fault.UNKNOWN_KEY)
            for number, slot in enumerate(slots):
                found = payload if slot.section == Section.WHOLE_RECORD else features.get((slot.section, slot.key))
                if slot.kind != Kind.NONE:
                    _collect(slot, found, *collected[number])
        except _Refused as refused:
            return refused.args[0], row, number, []
    results: list[Ragged | None] = []
    for slot, output, (counts, steps, values) in zip(slots, outputs, collected, strict=True):
        if slot.width >= 0:
            _bytes(output)[:] = _packed(slot, values)
        sizes = [bytearray(np.array(numbers, np.int64).tobytes()) for numbers in (counts, steps)]
        ragged = slot.width < 0 and slot.kind != Kind.NONE
        results.append((sizes[0], sizes[1], _packed(slot, values)) if ragged else None)
    return Fault.FINE, -1, -1, results


def _used(usage: Usage, section: int, found: Any) -> Usage:
    kinds, empty_kinds, records, shortest, longest, size, gaps = usage
    lists = list(map(_list, found.feature if section == Section.SEQUENCE else [found]))
    for kind, items in lists:
        if kind == Kind.NONE:
            gaps += section == Section.SEQUENCE
            continue
        kinds |= bool(items) << kind
        empty_kinds |= (not items) << kind
        shortest, longest = min(shortest, len(items)), max(longest, len(items))
        size += sum(map(len, items)) if kind == Kind.BYTES else len(items) * (8 if kind == Kind.INTS else 4)
    records += section == Section.SEQUENCE or lists[0][0] != Kind.NONE
    return Usage(kinds, empty_kinds, records, shortest, longest, size, gaps)


def survey(data: Buffer, places: Buffer, /) -> tuple[int, int, list[tuple[int, bytes, tuple[int, ...]]]]:
    usages: dict[tuple[int, bytes], Usage] = {}
    unused = Usage(0, 0, 0, MAX_RECORD_BYTES, 0, 0, 0)
    for row, place in enumerate(places.tolist()):
        try:
            features = _features(_payload(data, place))
        except _Refused as refused:
            return refused.args[0], row, []
        for name, found in features.items():
            usages[name] = _used(usages.get(name, unused), name[0], found)
        if len(usages) > MAX_FEATURES:
            return Fault.TOO_MANY_KEYS, row, []
    return Fault.FINE, -1, [(int(section), key, usage) for (section, key), usage in usages.items()]


def _row_values(field: Field, row: int) -> list[Any]:
    first, last = (row, row + 1) if field.rows is None else field.rows[row : row + 2].tolist()
    if field.kind != Kind.BYTES or field.items is None:
        return field.values[first:last].tolist()
    data = _bytes(field.values)
    return [bytes(data[field.items[item] : field.items[item + 1]]) for item in range(first, last)]


def _entries(fields: tuple[Field, ...], row: int) -> Iterator[bytes]:
    """One map entry at a time, because protobuf would write the entries of a whole map in an order of its own."""
    for field in fields:
        if field.present is None or field.present[row]:
            features = _messages().Features()
            values = getattr(features.feature[field.key.decode()], _LISTS[field.kind])
            values.SetInParent()
            values.value.extend(_row_values(field, row))
            yield features.SerializeToString()


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def encode(fields: tuple[Field, ...], start: int, stop: int, out: Buffer, /) -> tuple[int, int, int]:
    view, size = _bytes(out), 0
    for row in range(start, stop):
        features = b"".join(_entries(fields, row))
        payload = b"\n" + _varint(len(features)) + features
        if len(payload) > min(MAX_RECORD_BYTES, len(view) - size - ENCODING_ROOM):
            return row, size, len(payload) + ENCODING_ROOM
        length = struct.pack("<Q", len(payload))
        frame = length + struct.pack("<I", _masked_crc(length)) + payload + struct.pack("<I", _masked_crc(payload))
        view[size : size + len(frame)] = frame
        size += len(frame)
    return stop, size, 0
