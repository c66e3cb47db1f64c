"""Writes a shard: Arrow columns become flat arrays, and the codec turns those into framed Examples."""

from __future__ import annotations

import zlib
from collections import Counter
from dataclasses import replace
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from shardstream.columns.arrays import byte_spans, measure, null_mask, without_nulls
from shardstream.columns.schema import Column, Schema, count_type
from shardstream.errors import DataError, SchemaError, UsageError
from shardstream.formats import Description, WriteOptions
from shardstream.formats.tfrecord import layout
from shardstream.formats.tfrecord.index import COMPRESSIONS, IndexBuilder
from shardstream.formats.tfrecord.json_values import to_json
from shardstream.formats.tfrecord.streams import WINDOW_BITS, scan_frames
from shardstream.formats.tfrecord.text_index import index_lines
from shardstream.native.codec import ENCODING_ROOM, MAX_FEATURES, MAX_RECORD_BYTES, Field, Kind, Section, get_codec
from shardstream.native.kernels import crc32

_SCRATCH_BYTES = 2**20  # small enough to stay in cache while it is encoded, checksummed and written


def check_options(options: WriteOptions) -> None:
    compression = options.compression or "none"
    if compression not in COMPRESSIONS:
        raise UsageError(f"TFRecord has no compression {compression!r}. Choose from: {', '.join(COMPRESSIONS)}.")
    if options.text_index and compression != "none":
        raise UsageError("a text index holds file offsets, which a compressed shard lacks. Drop one of the two.")


def writer(sink: BinaryIO, schema: Schema, options: WriteOptions) -> TFRecordWriter:
    check_options(options)
    names = {column.name for column in schema}
    if len(names) + sum(map(layout.has_shape_feature, schema)) > MAX_FEATURES:
        raise SchemaError(f"the records have more than {MAX_FEATURES} features, which is the limit. Use arrays.")
    for column in schema:
        if layout.section_of(column) != Section.CONTEXT:
            raise SchemaError(
                f"column {column.name!r} belongs to records that are not Examples, and shardstream writes only "
                "Examples. Build into a new folder."
            )
        if layout.has_shape_feature(column) and (taken := column.name + layout.SHAPE_SUFFIX) in names:
            raise SchemaError(f"TFRecord keeps the shape of column {column.name!r} in {taken!r}. Rename that column.")
    return TFRecordWriter(sink, schema, options)


class TFRecordWriter:
    def __init__(self, sink: BinaryIO, schema: Schema, options: WriteOptions) -> None:
        self._sink, self._schema = sink, schema
        self._compression = options.compression or "none"
        self._deflater = None if self._compression == "none" else zlib.compressobj(wbits=WINDOW_BITS[self._compression])
        self._lines: list[bytes] | None = [] if options.text_index else None
        self._index = IndexBuilder()
        self._decoded: Counter[str] = Counter()
        self._scratch = np.empty(_SCRATCH_BYTES, np.uint8)
        self._crc = 0
        self.size = 0

    def write(self, batch: pa.RecordBatch) -> None:
        if not batch.num_rows:
            return
        fields: list[Field] = []
        for column, array in zip(self._schema, batch.columns, strict=True):
            added, size = _fields(column, array)
            fields += added
            self._decoded[column.name] += size
        row = 0
        while row < batch.num_rows:
            row, size, needed = get_codec().encode(tuple(fields), row, batch.num_rows, self._scratch)
            self._append(self._scratch.data[:size])
            if needed - ENCODING_ROOM > MAX_RECORD_BYTES:
                raise DataError(
                    f"a record takes {needed - ENCODING_ROOM} bytes, past TFRecord's limit of {MAX_RECORD_BYTES}. "
                    "Split it into several records."
                )
            if needed > len(self._scratch):
                self._scratch = np.empty(needed + needed // 4, np.uint8)

    def finish(self, path: str) -> Description:
        if self._deflater is not None:
            self._store(self._deflater.flush())
        self._sink.flush()
        index = self._index.finish(self._compression, layout=layout.encode_layout(self._schema))
        shard, files = index.shard(path, self.size, dict(self._decoded), self._crc)
        if self._lines is not None:
            files[shard.text_index_path] = b"".join(self._lines)
        return Description(shard, files)

    def _append(self, data: memoryview) -> None:
        if not data:
            return
        frames = scan_frames(data, self._index.records, self._index.bytes)[1]
        if self._lines is not None:
            self._lines.append(index_lines(frames.offset, frames.ends))
        self._index.add(frames.ends, frames.marks)
        self._store(data if self._deflater is None else self._deflater.compress(data))

    def _store(self, data: bytes | memoryview) -> None:
        self._crc = crc32(data, self._crc)
        self._sink.write(data)
        self.size += len(data)


def _fields(column: Column, array: pa.Array) -> tuple[list[Field], int]:
    """The features that hold a column, and the bytes that its values take in memory."""
    if array.null_count == len(array):
        return [], 0
    key, kind = layout.key_of(column), layout.kind_of(column)
    nulls, items = null_mask(array), without_nulls(array)
    present = None if nulls is None else ~nulls
    counts, shape_fields = None, []
    if layout.is_json(column):
        items = to_json(items)
    elif column.shape:
        items, shapes = measure(items, replace(column, shape=(None,) * len(column.shape)))
        counts = shapes.prod(axis=1)
        if items.null_count:
            raise SchemaError(f"column {column.name!r} is {column.type_text}, but one of its arrays holds a null")
        if layout.has_shape_feature(column):
            rows = _row_offsets(np.full(len(shapes), len(column.shape)), present)
            shape_fields = [Field(key + layout.SHAPE_SUFFIX.encode(), Kind.INTS, shapes.ravel(), present, rows)]
    if kind == Kind.BYTES:
        data, offsets = byte_spans(items)
        return [Field(key, kind, data, present, _row_offsets(counts, present), offsets), *shape_fields], len(data)
    numbers = items.view(count_type(items.type)).to_numpy(zero_copy_only=False)
    if kind == Kind.RAW:
        offsets = np.arange(len(numbers) + 1, dtype=np.int64) if counts is None else np.append(0, counts.cumsum())
        field = Field(key, Kind.BYTES, numbers, present, _row_offsets(None, present), offsets * numbers.itemsize)
    else:
        values = numbers.astype(np.int64 if kind == Kind.INTS else np.float32, copy=False)
        field = Field(key, kind, values, present, _row_offsets(counts, present))
    return [field, *shape_fields], numbers.nbytes


def _row_offsets(counts: np.ndarray | None, present: np.ndarray | None) -> np.ndarray | None:
    """`counts` are the items of the rows that are present; None means one each."""
    if present is not None:
        spread = np.zeros(len(present), np.int64)
        spread[present] = 1 if counts is None else counts
        counts = spread
    return None if counts is None else np.append(0, counts.cumsum(dtype=np.int64))
