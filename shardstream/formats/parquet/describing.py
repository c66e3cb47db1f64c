"""Examine Parquet files that anything wrote, and find the one schema that holds them all.

Types are what the footers prove. Where a footer cannot rule out a null, the column gets a type that can hold one.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.columns.joining import IntegerFacts, unify
from shardstream.columns.schema import Column, Schema, is_list, plain_type
from shardstream.errors import DataError, SchemaError
from shardstream.formats import Description
from shardstream.formats.parquet.footer import (
    KEY,
    MAX_RECORD_BYTES,
    Footer,
    decoding,
    fetch_footer,
    footer_cuts,
    open_file,
)
from shardstream.formats.parquet.index import ParquetIndex, mark_offsets
from shardstream.formats.parquet.layout import item_bytes
from shardstream.formats.parquet.partitions import partition_column, partition_values
from shardstream.formats.parquet.survey import Leaf, survey
from shardstream.formats.parquet.writing import NOTE_VERSION
from shardstream.formats.segments import to_segments
from shardstream.manifest import Shard, checksum_text
from shardstream.native.kernels import crc32c
from shardstream.storage import Entry, Store
from shardstream.storage.documents import digest

_SAMPLE_BYTES = 64 * 2**20
_SAMPLE_ROWS = 2**16
_PIECE_BYTES = 4 * 2**20


def describe(store: Store, entry: Entry, *, thorough: bool, text_index: bool = False) -> Description:
    place = store.locate(entry.path)

    def examine() -> tuple[bytes, Footer, list[Leaf]]:
        data = fetch_footer(store, entry)
        footer = Footer(data, entry.size, place)
        return data, footer, survey(data, footer, place)

    data, footer, leaves = store.rechecking(examine)
    columns = _noted_columns(footer, place) or _columns(footer, leaves, place)
    rows = footer.rows[footer.rows > 0]
    sizes = {column.name: _decoded_bytes(store, entry, footer, leaves, column) for column in columns}
    for name, value in partition_values(entry.path).items():
        sizes.setdefault(name, rows * (8.0 + len(value or "")))
    totals = sum(sizes.values(), np.zeros(len(rows)))
    if (totals > rows * float(MAX_RECORD_BYTES)).any() or totals.sum() >= 2**60:
        raise DataError(
            f"{place}: its records decode to more than the limit of {MAX_RECORD_BYTES} bytes. Split them up."
        )
    codecs = sorted({chunk.codec for leaf in leaves for chunk in leaf.chunks} - {"none"})
    shard = Shard(
        entry.path,
        records=int(rows.sum()),
        bytes=entry.size,
        segments=to_segments(zip(rows.tolist(), map(int, totals), strict=True)),
        signature=digest(data),
        decoded={name: int(size.sum()) for name, size in sizes.items()},
        details={"footer": len(data), "row_groups": len(rows)} | ({"compression": "+".join(codecs)} if codecs else {}),
    )
    wide = [
        column.name
        for column in columns
        for leaf in footer.leaves[column.name]
        if not all(chunk.fits_float for chunk in leaves[leaf].chunks)
    ]
    findings = {"columns": [column.to_json() for column in columns], "wide_integers": wide}
    if not thorough:
        return Description(shard, findings=findings)
    index, checksum = _take_checksums(store, entry, footer, footer_cuts(data))
    shard = replace(shard, checksum=checksum, index=digest(index))
    return Description(shard, {shard.index_path: index}, findings)


def _noted_columns(footer: Footer, place: str) -> Schema | None:
    """The columns that our writer noted, unless another tool has rewritten the file and carried the note along."""
    try:
        note = json.loads((footer.metadata.metadata or {})[KEY])
        newer = note["version"] > NOTE_VERSION
        columns = () if newer else tuple(map(Column.from_json, note["columns"]))
        current = not newer and note["bytes"] == footer.start and [c.name for c in columns] == footer.schema.names
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError):
        return None
    if newer:
        raise DataError(f"{place} was written by a newer shardstream. Upgrade shardstream.")
    return columns if current else None


def _columns(footer: Footer, leaves: Sequence[Leaf], place: str) -> Schema:
    _refuse_repeated_names(pa.struct(list(footer.schema)), place)
    try:
        return tuple(_column(field, [leaves[leaf] for leaf in footer.leaves[field.name]]) for field in footer.schema)
    except SchemaError as error:
        raise SchemaError(f"{place}: {error}") from error


def _refuse_repeated_names(dtype: pa.DataType, place: str) -> None:
    seen = set()
    for field in map(dtype.field, range(dtype.num_fields)):
        if field.name in seen:
            raise SchemaError(f"{place} has two columns named {field.name!r}, and a record can hold one. Rename one.")
        seen.add(field.name)
        _refuse_repeated_names(field.type, place)


def _column(field: pa.Field, leaves: Sequence[Leaf]) -> Column:
    nullable = not all(map(any, zip(*(leaf.free_of_nulls() for leaf in leaves), strict=True)))
    nested = Column(field.name, plain_type(field.type), (), nullable or pa.types.is_null(field.type))
    item = field.type
    shape: list[int | None] = []
    while is_list(item) or isinstance(item, pa.BaseExtensionType):
        if isinstance(item, pa.FixedShapeTensorType) and all(item.shape):
            shape.extend(item.shape)
            item = item.value_type
        elif is_list(item):
            shape.append(item.list_size if isinstance(item, pa.FixedSizeListType) else None)
            item = item.value_type
        else:
            item = item.storage_type
    if not shape or item.num_fields or None in shape[1:]:
        return nested
    if not leaves[0].free_of_inner_nulls():
        return replace(nested, dtype=Column("", plain_type(item), tuple(shape)).arrow)
    return Column(field.name, plain_type(item), tuple(shape), nullable)


def _decoded_bytes(store: Store, entry: Entry, footer: Footer, leaves: Sequence[Leaf], column: Column) -> np.ndarray:
    """What the column takes in a reader's memory, for each row group that has rows."""
    groups = np.flatnonzero(footer.rows)
    rows = footer.rows[groups].astype(float)
    total = rows * (4 if column.shape or column.dtype.num_fields else 0)
    fixed = column.encoding != "raw" and (column.numpy is not None or pa.types.is_decimal(column.dtype))
    for number in footer.leaves[column.name]:
        chunks = leaves[number].chunks
        width = item_bytes(column.dtype) if fixed else leaves[number].width
        sizes = np.array([chunk.values * width + (0 if fixed else chunk.text_bytes) for chunk in chunks], float)
        doubts = np.array([chunk.doubt * chunk.values for chunk in chunks], float) / rows
        if doubts.any() and not fixed:
            worst = int(doubts.argmax())
            measured = _sample(store, entry, footer, int(groups[worst]), number, doubts[worst])
            sizes = np.where(doubts > 0, np.maximum(sizes, measured * rows), sizes)
        total += sizes
    return total


def _sample(store: Store, entry: Entry, footer: Footer, group: int, leaf: int, most_bytes: float) -> float:
    """The mean decoded size of a chunk's first rows, for the few chunks whose size the footer leaves in doubt."""
    rows = size = 0
    with decoding(f"{store.locate(entry.path)}, row group {group}"), store.open(entry.path, entry.size) as source:
        reader = open_file(source, footer.metadata, buffer_size=2**16)
        step = int(min(max(_PIECE_BYTES // most_bytes, 1), 4096))
        for batch in reader.iter_batches(step, [group], [leaf], use_threads=False):
            array = batch.column(0)
            rows, size = rows + len(array), size + array.cast(plain_type(array.type)).nbytes
            if size >= _SAMPLE_BYTES or rows >= min(_SAMPLE_ROWS, 1024 * step):
                break
    return size / max(rows, 1)


def _take_checksums(store: Store, entry: Entry, footer: Footer, cuts: Sequence[int]) -> tuple[bytes, str]:
    spans = footer.all_spans()
    marks, crc32 = {0: 0}, 0
    with store.open(entry.path, entry.size) as source:
        for start, end in pairwise(mark_offsets(spans, entry.size).tolist()):
            piece = source.read(end - start)
            marks[end], crc32 = crc32c(piece, marks[start]), zlib.crc32(piece, crc32)
    return ParquetIndex.of(footer.rows, spans, marks, written=False, plain={}, cuts=cuts).encode(), checksum_text(crc32)


def merge(described: Sequence[Description]) -> Schema:
    """Files without records have no say, unless there are no others. A file's own column outranks a folder's."""
    described = [found for found in described if found.shard.records] or described[:1]
    partitions = [partition_values(found.shard.path) for found in described]
    values: dict[str, set[str | None]] = {}
    for partition in partitions:
        for name, value in partition.items():
            values.setdefault(name, set()).add(value)
    folders = {name: partition_column(name, found) for name, found in values.items()}
    wide = {name for found in described for name in found.findings["wide_integers"]}
    schemas: dict[Schema, str] = {}
    last: Any = None
    for found, partition in zip(described, partitions, strict=True):
        if last != (last := (found.findings["columns"], list(partition))):
            columns = {column["name"]: Column.from_json(column) for column in found.findings["columns"]}
            extra = [folders[name] for name in partition if name not in columns]
            schemas.setdefault((*columns.values(), *extra), found.shard.path)
    return _unified(schemas, wide)


def _unified(schemas: dict[Schema, str], wide: set[str]) -> Schema:
    def known(schema: Schema) -> IntegerFacts:
        facts = IntegerFacts.unknown(schema)
        return facts._replace(large=frozenset(leaf for leaf in facts.large if leaf[0] in wide))

    merged = next(iter(schemas), ())
    for schema, path in schemas.items():
        try:
            merged = unify(merged, schema, (known(merged), known(schema)), finest=True)
        except SchemaError as error:
            raise SchemaError(
                f"{path} does not fit the files before it, which start with {next(iter(schemas.values()))}: {error}. "
                "Open them apart, or convert the column with `shardstream build --transform`."
            ) from error
    return merged


def column_advice(schema: Schema) -> list[tuple[str, str]]:
    return []
