"""Shardstream datasets as a source. Planning pins their current versions, and their columns keep their exact types."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from shardstream.building.sources.base import BATCH_BYTES, OnError, SourceBatch, SourceReader, record_places
from shardstream.building.sources.options import SourceOptions
from shardstream.building.sources.parquet import cut_shard, shard_weight
from shardstream.building.sources.pieces import Piece, Planning, merged
from shardstream.columns.annotations import class_conflict
from shardstream.columns.arrays import null_mask
from shardstream.columns.buffers import Columns, to_arrow
from shardstream.columns.casting import cast
from shardstream.columns.converting import check_values
from shardstream.columns.joining import unify
from shardstream.columns.schema import Column, Schema, arrow_schema
from shardstream.datasets.classes import LABEL, classes_of, renumbering_advice
from shardstream.datasets.finding import name_source
from shardstream.datasets.opening import open_published, published_version
from shardstream.errors import AccessError, DataError, SchemaError, UsageError
from shardstream.formats import Block, Reader, fetch_all, get_format
from shardstream.formats.catalog import Catalog
from shardstream.formats.traits import FORMATS
from shardstream.storage import Entry, Store


def published(source: Any, options: SourceOptions, storage_options: Mapping[str, Any] | None) -> list[Catalog]:
    """The datasets that `source` names. There are none if it names anything else."""
    items = source if isinstance(source, Sequence) and not isinstance(source, str) else [source]
    if not isinstance(items[0], (str, os.PathLike)) or options.input_format == "files":
        return []

    def opened(item: Any) -> Catalog | None:
        home = Store(item, storage_options)
        try:
            version = published_version(home)
        except AccessError:
            return None  # a signed URL covers one file; a refused folder is refused again when it is listed
        return open_published(home, version) if version else None

    if (first := opened(items[0])) is None:
        return []
    catalogs = [first, *first.home.map(opened, items[1:])]
    if None in catalogs:
        raise UsageError(
            f"{first.home.url} is a dataset, and {name_source(items[catalogs.index(None)])} is none. Build a dataset "
            "from that first, or add it afterwards with --append."
        )
    return list(filter(None, catalogs))


def plan(catalogs: Sequence[Catalog], planning: Planning) -> tuple[list[Piece], Schema | None]:
    """The pieces, and the columns that hold all the records, unless a transform has to make them agree."""
    urls, merging = [catalog.home.url for catalog in catalogs], len(catalogs) > 1
    if not any(catalog.manifest.records for catalog in catalogs):
        raise DataError(f"{urls[0]} holds no records. Name another source.")
    if len(set(urls)) < len(urls):
        planning.notes.append(f"{max(urls, key=urls.count)} is named more than once, so its records repeat.")
    steps = planning.steps(sum(shard_weight(shard) for catalog in catalogs for shard in catalog.manifest.shards()))
    pieces, pins, schemas = [], [], []
    for catalog, labels in zip(catalogs, _new_labels(catalogs, planning), strict=True):
        manifest, lead = catalog.manifest, f"{catalog.home.url}/" * merging
        schemas.append(readable := planning.readable(manifest.schema))
        get_format(manifest.format).select(readable, [column.name for column in readable if column.is_unreadable])
        for number, shard in enumerate(manifest.shards()):
            entry = Entry(lead + shard.path, shard.bytes, shard.signature)
            pieces += [piece._replace(first=number) for piece in cut_shard(entry, shard, *steps)]
        pin = {"dataset_version": manifest.version, "dataset_fingerprint": manifest.fingerprint}
        pins.append({"kind": "dataset", "root": catalog.home.url, **pin} | ({"labels": labels} if labels else {}))
    planning.facts |= {"kind": "datasets", "datasets": pins} if merging else pins[0]
    return pieces, None if planning.transformed else _joined(schemas, urls)


def _joined(schemas: Sequence[Schema], urls: Sequence[str]) -> Schema:
    bare = [tuple(Column(c.name, c.dtype, c.shape, c.nullable) for c in schema) for schema in schemas]
    joined = bare[0]
    for schema, url in zip(bare, urls, strict=True):
        try:
            joined = unify(joined, schema, finest=True)
        except SchemaError as error:
            raise SchemaError(
                f"{url} does not fit the datasets before it: {error}. Make them agree with --transform."
            ) from error
    return joined


def _new_labels(catalogs: Sequence[Catalog], planning: Planning) -> list[list[int]]:
    """Settle the classes. For each dataset, the new number of each of its own, or none if they stay."""
    found = [classes_of(catalog.manifest).get(LABEL, ()) for catalog in catalogs]
    classes, named = max(found, key=len), planning.options.classes is not None
    for catalog, own in zip(catalogs, found, strict=True):
        if named and not own:
            raise UsageError(f"{catalog.home.url} does not name its classes, so --classes cannot renumber them.")
        if named:
            classes = tuple(planning.options.numbered_classes(own, catalog.home.url))
        elif conflict := class_conflict(classes, own):
            raise DataError(
                f"{catalogs[found.index(classes)].home.url} and {catalog.home.url} number their classes differently: "
                f"{conflict}. {renumbering_advice(classes, own)}"
            )
    planning.facts |= {"classes": list(classes)} if classes else {}
    numbers = {name: number for number, name in enumerate(classes)}
    return [[numbers[name] for name in own] if class_conflict(classes, own) else [] for own in found]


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
        return get_format(self._catalog.manifest.format).reader(self._catalog, self.schema)

    @cached_property
    def schema(self) -> Schema:
        return tuple(column for column in self._catalog.manifest.schema if not column.is_unreadable)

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
                batch = to_batch(window.take(slice(count)), self.schema)
                if "labels" in self.spec:
                    classes = self.options.numbered_classes((), self.store.url)
                    batch = _renumbered(batch, self.spec["labels"], classes, self.store.url)
                place = record_places(name, base + start)
                yield SourceBatch(batch, place, size * count // records, self.schema)


def _renumbered(batch: pa.RecordBatch, labels: Sequence[int], classes: Sequence[str], place: str) -> pa.RecordBatch:
    """`labels` has the place in `classes` of each old number. A negative one stands for no class, and stays."""
    error = DataError(f"{place}: its {LABEL!r} does not hold the numbers of its classes. Renumber in a transform.")
    old = batch.column(LABEL) if LABEL in batch.schema.names else pa.nulls(0)
    if not pa.types.is_signed_integer(old.type) or (numbers := old.fill_null(-1).to_numpy()).max() >= len(labels):
        raise error
    numbers = np.where(numbers < 0, numbers, np.take(labels, np.maximum(numbers, 0)))
    # The first release noted a source's classes even where a transform had changed their numbers.
    names, named = batch.column("class").to_pylist() if "class" in batch.schema.names else (), set(classes)
    if any(n >= 0 and str(name) in named and classes[n] != str(name) for n, name in zip(numbers, names, strict=False)):
        raise error
    new = cast(pa.array(numbers, mask=null_mask(old)), old.type)
    return batch.set_column(batch.schema.get_field_index(LABEL), LABEL, new)


class MergingReader:
    """Reads several datasets, whose pieces' paths start with their URLs. It acts as a SourceReader."""

    def __init__(
        self, storage_options: Mapping[str, Any] | None, options: SourceOptions, spec: Mapping[str, Any]
    ) -> None:
        self._readers = {
            f"{pin['root']}/": DatasetReader(Store(pin["root"], storage_options), options, pin)
            for pin in spec["datasets"]
        }

    def read(self, pieces: Sequence[Piece], on_error: OnError) -> Iterator[SourceBatch]:
        def owner(piece: Piece) -> str:
            return max((lead for lead in self._readers if piece.path.startswith(lead)), key=len)

        for lead, own in groupby(pieces, owner):
            with closing(self._readers[lead]) as reader:  # or each dataset's caches would stay
                yield from reader.read([piece._replace(path=piece.path.removeprefix(lead)) for piece in own], on_error)

    def close(self) -> None:
        """Nothing is held between reads."""


def to_batch(columns: Columns, schema: Schema) -> pa.RecordBatch:
    arrays = [cast(to_arrow(columns[column.name]), column.arrow) for column in schema]
    for column, array in zip(schema, arrays, strict=True):
        if column.dtype == pa.string():  # the name of a loose file may not be UTF-8
            check_values(array, column)
    return pa.RecordBatch.from_arrays(arrays, schema=arrow_schema(schema))
