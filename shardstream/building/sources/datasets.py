"""A shardstream dataset as a source: the version that planning found, through its manifest, with its exact types."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.building.inference.arrays import cast, make_lists, make_maps
from shardstream.building.inference.values import to_arrow
from shardstream.building.sources.base import (
    BATCH_BYTES,
    OnError,
    Piece,
    SourceBatch,
    merged,
    piece_steps,
    record_places,
)
from shardstream.building.sources.options import SourceOptions
from shardstream.building.sources.parquet import ShardReader, cut_shard, shard_weight
from shardstream.columns.schema import Column, Schema, arrow_schema
from shardstream.datasets.opening import open_published, published_version
from shardstream.errors import AccessError, DataError
from shardstream.formats import Block, Columns, Reader, get_format
from shardstream.formats.catalog import Catalog
from shardstream.storage import Entry, Store


def published(source: Any, options: SourceOptions, storage_options: Mapping[str, Any] | None) -> Catalog | None:
    if isinstance(source, Sequence) and not isinstance(source, str) and len(source) == 1:
        source = source[0]
    if not isinstance(source, (str, os.PathLike)) or options.input_format == "files":
        return None
    home = Store(source, storage_options)
    try:
        version = published_version(home)
    except AccessError:
        return None  # a signed URL covers one file; a refused folder is refused again when it is listed
    return open_published(home, version) if version else None


def plan(catalog: Catalog, sizing: Callable[[int], int]) -> tuple[dict[str, Any], list[Piece]]:
    manifest = catalog.manifest
    if not manifest.records:
        raise DataError(f"{catalog.home.url} holds no records. Name another source.")
    steps = piece_steps(sizing, sum(map(shard_weight, manifest.shards())))
    pieces = [
        piece._replace(first=number)
        for number, shard in enumerate(manifest.shards())
        for piece in cut_shard(Entry(shard.path, shard.bytes, shard.signature), shard, *steps)
    ]
    pin = {"dataset_version": manifest.version, "dataset_fingerprint": manifest.fingerprint}
    return {"kind": "dataset", "root": catalog.home.url, **pin}, pieces


class DatasetReader(ShardReader):
    """A piece's `first` is the number of its shard."""

    @cached_property
    def _catalog(self) -> Catalog:
        catalog = open_published(self.store, self.spec["dataset_version"])
        if catalog.manifest.fingerprint != self.spec["dataset_fingerprint"]:
            raise DataError(
                f"{self.store.url}: the dataset was replaced after the build was planned. Build into a fresh folder."
            )
        return catalog

    @cached_property
    def _reader(self) -> Reader:
        manifest = self._catalog.manifest
        return get_format(manifest.format).reader(self._catalog, manifest.schema)

    def close(self) -> None:
        if "_reader" in vars(self):
            vars(self).pop("_reader").close()

    def read(self, pieces: Sequence[Piece], on_error: OnError) -> Iterator[SourceBatch]:
        catalog = self._catalog
        for piece in merged(pieces):
            if catalog.manifest.format == "parquet":
                yield from self.read_shard(
                    catalog.data, catalog.manifest.shard(piece.first), catalog.manifest.schema, piece
                )
            else:
                yield from self._through_windows(piece)

    def _through_windows(self, piece: Piece) -> Iterator[SourceBatch]:
        manifest, end = self._catalog.manifest, 0
        name = self._catalog.data.locate(piece.path) if manifest.format != "files" else self.store.url
        base = int(manifest.starts[piece.first])
        for records, stride, size in manifest.shard(piece.first).segments:
            first, end, rows = end, end + records, max(1, BATCH_BYTES * records // max(size, 1))
            for start in range(max(first, piece.start), min(end, piece.stop), rows):
                count = min(rows, end - start, piece.stop - start)
                block = Block(piece.first, start, start + count, streamed=True)
                if stride <= rows:  # whole units
                    stop = min(end, start + count + (first - start - count) % stride)
                    block = Block(piece.first, start - (start - first) % stride, stop)
                window = self._reader.window([block], start - block.start + np.arange(count))
                window.fetch(0)
                window.seal()
                batch = to_batch(window.take(0, count), manifest.schema)
                place = record_places(name, start + base * (manifest.format == "files"))
                yield SourceBatch(batch, place, size * count // records, manifest.schema)


def to_batch(columns: Columns, schema: Schema) -> pa.RecordBatch:
    """Decoded records as Arrow: the inverse of `to_values`."""
    return pa.RecordBatch.from_arrays([_to_array(columns[c.name], c) for c in schema], schema=arrow_schema(schema))


def _to_array(values: Any, column: Column) -> pa.Array:
    if not isinstance(values, np.ndarray):
        return _from_values(values, column.arrow) if column.numpy is None else cast(to_arrow(values), column.arrow)
    array = pa.array(values.reshape(-1))
    for axis in range(values.ndim - 1, 0, -1):
        array = make_lists(np.full(int(np.prod(values.shape[:axis])), values.shape[axis]), array)
    return array


def _from_values(values: Sequence[Any], dtype: pa.DataType) -> pa.Array:
    """pyarrow alone cannot take the NumPy times that records hold."""
    if pa.types.is_temporal(dtype):
        counts = [None if value is None else int(value.astype(np.int64)) for value in values]
        return pa.array(counts, pa.int32() if dtype.bit_width == 32 else pa.int64()).view(dtype)
    if not dtype.num_fields:
        return pa.array(values, dtype)
    nulls = pa.array([value is None for value in values], pa.bool_())
    if pa.types.is_struct(dtype):
        children = [_from_values([value and value[field.name] for value in values], field.type) for field in dtype]
        return pa.StructArray.from_arrays(children, fields=list(dtype), mask=nulls)
    lengths = [0 if value is None else len(value) for value in values]
    items = [item for value in values if value is not None for item in value]
    if not pa.types.is_map(dtype):
        return make_lists(lengths, _from_values(items, dtype.value_type), nulls)
    halves = [
        _from_values([pair[at] for pair in items], half) for at, half in enumerate((dtype.key_type, dtype.item_type))
    ]
    return make_maps(make_lists(lengths, pa.StructArray.from_arrays(halves, ["key", "value"]), nulls))
