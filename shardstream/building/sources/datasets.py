"""A shardstream dataset as a source. Planning pins its current version, and its columns keep their exact types."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.building.sources.base import BATCH_BYTES, OnError, SourceBatch, SourceReader, record_places
from shardstream.building.sources.options import SourceOptions
from shardstream.building.sources.parquet import cut_shard, shard_weight
from shardstream.building.sources.pieces import Piece, merged, piece_steps
from shardstream.columns.buffers import Columns, to_arrow
from shardstream.columns.casting import cast
from shardstream.columns.converting import check_values
from shardstream.columns.schema import Schema, arrow_schema
from shardstream.datasets.opening import open_published, published_version
from shardstream.errors import AccessError, DataError
from shardstream.formats import Block, Reader, fetch_all, get_format
from shardstream.formats.catalog import Catalog
from shardstream.formats.traits import FORMATS
from shardstream.storage import Entry, Store


def published(source: Any, options: SourceOptions, storage_options: Mapping[str, Any] | None) -> Catalog | None:
    """The dataset that `source` names, or None if it names anything else."""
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


class DatasetReader(SourceReader):
    """Reads a dataset with its format's own reader. A piece counts records, and its `first` is its shard's number."""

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
        for piece in merged(pieces):
            yield from self.read_piece(piece, on_error)

    def read_piece(self, piece: Piece, on_error: OnError) -> Iterator[SourceBatch]:
        manifest, end = self._catalog.manifest, 0
        name, base = self._catalog.data.locate(piece.path), 0
        if FORMATS[manifest.format].loose:  # a page of a listing is no place that a user could look up
            name, base = self.store.url, int(manifest.starts[piece.first])
        for records, stride, size in manifest.shard(piece.first).segments:
            first, end, rows = end, end + records, max(1, BATCH_BYTES * records // max(size, 1))
            for start in range(max(first, piece.start), min(end, piece.stop), rows):
                count = min(rows, end - start, piece.stop - start)
                block = Block(piece.first, start, start + count, streamed=True)
                if stride <= rows:  # read whole units, such as row groups
                    stop = min(end, start + count + (first - start - count) % stride)
                    block = Block(piece.first, start - (start - first) % stride, stop)
                window = self._reader.window([block], start - block.start + np.arange(count))
                fetch_all(window)
                window.seal()
                batch = to_batch(window.take(slice(count)), manifest.schema)
                place = record_places(name, base + start)
                yield SourceBatch(batch, place, size * count // records, manifest.schema)


def to_batch(columns: Columns, schema: Schema) -> pa.RecordBatch:
    arrays = [cast(to_arrow(columns[column.name]), column.arrow) for column in schema]
    for column, array in zip(schema, arrays, strict=True):
        if column.dtype == pa.string():  # the name of a loose file may not be UTF-8
            check_values(array, column)
    return pa.RecordBatch.from_arrays(arrays, schema=arrow_schema(schema))
