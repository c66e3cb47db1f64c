"""Decodes records of one layout into the chosen columns, with one call to the codec."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.columns.buffers import Columns, Values, from_arrow
from shardstream.columns.errors import mismatch
from shardstream.columns.schema import Column, Schema
from shardstream.errors import DataError, SchemaError
from shardstream.formats.tfrecord import layout
from shardstream.formats.tfrecord.columns import ColumnReader
from shardstream.native.codec import OFFSET_BITS, Buffer, Fault, Kind, Section, Slot, Usage, get_codec


class Decoder:
    """Decodes the `wanted` columns from shards that hold them as `stored`. `strict` refuses any other feature."""

    def __init__(self, stored: Schema, dataset: Schema, wanted: Schema, *, strict: bool) -> None:
        held = {column.name: column for column in stored}
        types = {column.name: column.dtype for column in dataset}
        self._wanted, self._strict = wanted, strict
        self._readers: list[tuple[ColumnReader, int]] = []  # each with the number of its first slot
        slots: list[Slot] = []
        for column in layout.refuse_mixed(wanted):
            source = layout.RECORD_COLUMN if column.encoding == layout.RECORD else held.get(column.name)
            if source is not None:
                _check_bytes(source, types.get(column.name), column)
                self._readers.append((reader := ColumnReader(source, column), len(slots)))
                slots += reader.slots
        # The codec guesses each key from the one before, so it is told of the keys that it passes over too.
        keys = {(slot.section, slot.key) for slot in slots}
        others = {(layout.section_of(column), layout.key_of(column)) for column in stored} - keys
        if any(section != Section.WHOLE_RECORD for section, _ in keys):
            slots += [Slot(key, section, Kind.NONE) for section, key in others if section != Section.WHOLE_RECORD]
        self._slots = tuple(slots)

    def decode(self, chunks: tuple[Buffer, ...], places: np.ndarray) -> Columns:
        """Raises a DataError, which names no record, if any of them does not fit."""
        outputs: list[Any] = [None] * len(self._slots)
        for reader, at in self._readers:
            if reader.dense:
                outputs[at] = reader.allocate(len(places))
        fault, row, slot, results = get_codec().decode(self._slots, tuple(outputs), chunks, places, self._strict)
        if fault:
            chunk, offset = divmod(int(places[row]), 2**OFFSET_BITS)
            raise self._explained(Fault(fault), slot, chunks[chunk], offset)
        found = {}
        for reader, at in self._readers:
            result, shape = results[at], results[at + 1] if len(reader.slots) > 1 else None
            values = reader.finish_dense(outputs[at], shape) if result is None else reader.finish(result, shape)
            found[reader.wanted.name] = values
        if len(found) == len(self._wanted):
            return found
        return {c.name: found[c.name] if c.name in found else _nulls(c, len(places)) for c in self._wanted}

    def _explained(self, fault: Fault, number: int, chunk: Buffer, offset: int) -> DataError:
        malformed, _, features = get_codec().survey(chunk, np.array([offset], np.int64))
        if malformed or fault == Fault.MALFORMED:
            return DataError("the record is not a tf.train.Example or SequenceExample")
        usages = {(section, key): Usage(*usage) for section, key, usage in features}
        if fault == Fault.UNKNOWN_KEY:
            _, key = min(usages.keys() - {(slot.section, slot.key) for slot in self._slots})
            return SchemaError(f"it has a feature {key.decode(errors='replace')!r} that the schema lacks")
        reader = next(reader for reader, at in reversed(self._readers) if at <= number)
        slot = self._slots[number]
        usage = usages.get((slot.section, slot.key))
        if usage is None or not usage.records:
            return reader.mismatch("no value")
        if fault == Fault.OUT_OF_RANGE:
            return reader.mismatch(f"an integer outside the range from {slot.low} to {slot.high}")
        if fault == Fault.WRONG_KIND:
            kinds = " and ".join(name for kind, name in layout.KIND_NAMES.items() if usage.kinds >> kind & 1)
            return reader.mismatch(f"a feature of the kind {kinds}")
        raw = slot.kind == Kind.RAW and usage.longest == 1
        return reader.mismatch(f"a value of {usage.bytes} bytes" if raw else f"a list of {usage.longest} values")


def _check_bytes(stored: Column, dataset_type: pa.DataType | None, wanted: Column) -> None:
    """The bytes of an array are the dataset's only in shards that store the dataset's element type."""
    if wanted.dtype == pa.binary() and stored.numpy is not None and stored.dtype != dataset_type:
        raise SchemaError(
            f"column {wanted.name!r} is stored as {stored.type_text} here and as {dataset_type} in other shards, so "
            "its bytes would differ in meaning. Read it as numbers."
        )


def _nulls(column: Column, count: int) -> Values:
    if not column.nullable:
        raise mismatch(column, "no value")
    return from_arrow(pa.nulls(count), column)
