"""From a source as users name it to pieces, and from a stored spec back to a reader."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from shardstream.building.inference import OTHERS, parse_schema
from shardstream.building.sources import archives, datasets, files, kinds, lines, objects, parquet, tfrecords
from shardstream.building.sources.base import SourceReader
from shardstream.building.sources.options import SourceOptions, flag_name
from shardstream.building.sources.pieces import Piece, Planning
from shardstream.building.sources.tables import source as tables
from shardstream.columns.schema import Schema
from shardstream.datasets.finding import name_source, refuse_stale_shards
from shardstream.errors import DataError, UsageError
from shardstream.formats.traits import SHARD_FORMATS
from shardstream.storage import Store, expand
from shardstream.workers import usercode

SPEC_VERSION = 1

_JSON = ("encoding", "column_types", "date_format")
_LINES = ("trim", "keep_blank_lines")
_TABLE = (*_JSON, *_LINES, "decimal", "delimiter", "quote", "null_values", "skip_rows", "header_rows", "skip_footer")
# For each kind of input: what cuts its files into pieces, what reads those, and the options that mean something to it.
_KINDS: dict[str, tuple[Any, Any, tuple[str, ...]]] = {
    "files": (files.plan, files.FolderReader, ("label_from_folder", "classes")),
    "csv": (tables.plan, tables.TableReader, _TABLE),
    "tsv": (tables.plan, tables.TableReader, _TABLE),
    "jsonl": (lines.plan, lines.LineReader, (*_JSON, "records_at")),
    "json": (lines.plan, lines.LineReader, (*_JSON, "records_at")),
    "text": (lines.plan, lines.LineReader, ("encoding", *_LINES)),
    "webdataset": (archives.plan, archives.TarReader, ()),
    "parquet": (parquet.plan, parquet.ParquetFileReader, ()),
    "tfrecord": (tfrecords.plan, tfrecords.TFRecordFileReader, ()),
    "tfrecord-bytes": (tfrecords.plan, tfrecords.TFRecordFileReader, ()),
    "dataset": (None, datasets.DatasetReader, ()),
    "code": (None, objects.ObjectReader, ()),
    "object": (None, objects.ObjectReader, ()),
}


@dataclass(frozen=True)
class SourcePlan:
    """A source, listed and cut into pieces."""

    spec: dict[str, Any]  # small JSON for `open_source`, with no secret
    pieces: Sequence[Piece]  # in the source's order
    fingerprint: str  # of the inputs and how they are read, whatever the cut and wherever they lie
    notes: Sequence[str] = ()  # choices that the user should be shown
    schema: Schema | None = None  # the exact types, if the source is a shardstream dataset


def plan_source(
    source: Any,
    options: SourceOptions,
    storage_options: Mapping[str, Any] | None,
    *,
    piece_bytes: int | Callable[[int], int],
    declared: Schema | None = None,
    transformed: bool = False,
) -> SourcePlan:
    """List a source and cut it into pieces.

    `piece_bytes` may be a function of the whole source's weight. `declared` gives types to the input's columns.
    """
    sizing = piece_bytes if callable(piece_bytes) else lambda _: piece_bytes
    if objects.is_object(source) or (usercode.is_spec(source) and not os.path.exists(source)):
        facts, pieces = objects.plan(source, sizing)
        _check_options(facts["kind"], options)
        return _make_plan(facts, options, pieces)
    typed = parse_schema(options.column_types) if options.column_types else ()
    types = {column.name: column for column in (*(declared or ()), *typed) if column != OTHERS}
    if catalog := datasets.published(source, options, storage_options):
        _check_options("dataset", options)
        facts, pieces = datasets.plan(catalog, sizing)
        return _make_plan(facts, options, pieces, schema=catalog.manifest.schema)
    store, listed = expand(source, storage_options)
    if not listed:
        raise DataError(f"{name_source(source)} holds no files. Check the path; hidden files are left out.")
    kind, entries, notes = kinds.choose(store, listed, options)
    _check_options(kind, options)
    if kind in SHARD_FORMATS:
        refuse_stale_shards(store, listed, entries, source)
    facts = {"kind": kind, "root": store.url, "typed": [column.name for column in typed if column != OTHERS]}
    planning = Planning(store, entries, options, sizing, types, facts, notes, transformed)
    pieces = _KINDS[kind][0](planning)
    if not pieces or (kind != "files" and not any(entry.size for entry in entries)):
        raise DataError(f"{name_source(source)} holds no records. Check that it was exported or downloaded whole.")
    return _make_plan(facts, options, pieces, notes)


def _check_options(kind: str, options: SourceOptions) -> None:
    for option in fields(options):
        if option.name not in ("input_format", *_KINDS[kind][2]) and getattr(options, option.name) != option.default:
            raise UsageError(
                f"{flag_name(option.name)} means nothing for this source, which is read as {kind}. "
                "Leave it out, or name the kind of input with --input-format."
            )


def _make_plan(
    facts: dict[str, Any],
    options: SourceOptions,
    pieces: Sequence[Piece],
    notes: Sequence[str] = (),
    schema: Schema | None = None,
) -> SourcePlan:
    spec = {"version": SPEC_VERSION, **facts, "options": asdict(options)}
    running = hashlib.sha256(json.dumps([facts["kind"], spec["options"]]).encode())
    last = None
    for piece in pieces:
        if piece.path != last:
            running.update(f"{piece.path!a} {piece.size} {piece.stamp!a}\n".encode())
            last = piece.path
    return SourcePlan(spec, pieces, running.hexdigest()[:16], notes, schema)


def open_source(spec: Mapping[str, Any], storage_options: Mapping[str, Any] | None, held: Any = None) -> SourceReader:
    """A reader for the pieces of a planned source. `held` is the source itself, if that is a Python object."""
    if spec.get("version") != SPEC_VERSION or spec.get("kind") not in _KINDS:
        raise DataError(
            "the build was planned by another version of shardstream. Use that, or build into a fresh folder."
        )
    reader = _KINDS[spec["kind"]][1]
    if spec["kind"] in ("code", "object"):
        return reader(spec, held)
    return reader(Store(spec["root"], storage_options), SourceOptions(**spec["options"]), spec)
