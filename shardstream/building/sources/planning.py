"""From a source as users name it to pieces, and from a stored spec back to a reader."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from shardstream.building.inference import OTHERS, parse_schema
from shardstream.building.sources import archives, arrow, datasets, files, kinds, lines, objects, parquet, tfrecords
from shardstream.building.sources.base import SourceReader
from shardstream.building.sources.options import SourceOptions, flag_name
from shardstream.building.sources.partitions import PartitionedReader, partition_columns
from shardstream.building.sources.pieces import Piece, Planning
from shardstream.building.sources.tables import source as tables
from shardstream.columns.schema import Schema
from shardstream.datasets.finding import (
    matched_files,
    name_source,
    refuse_unpublished,
    warn_of_merged_splits,
    warn_of_repeats,
)
from shardstream.datasets.tables import refuse_tables
from shardstream.errors import DataError, UsageError
from shardstream.formats.traits import SHARD_FORMATS
from shardstream.storage import Entry, Store, expand, folder_of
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
    "arrow": (arrow.plan, arrow.ArrowReader, ()),
    "dataset": (None, datasets.DatasetReader, ("classes",)),
    "datasets": (None, datasets.MergingReader, ("classes",)),
    "code": (None, objects.ObjectReader, ()),
    "object": (None, objects.ObjectReader, ()),
}
_CUT_BY_RECORD = ("parquet", "arrow", "dataset", "datasets", "code", "object")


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
    existing: Schema = (),
) -> SourcePlan:
    """List a source and cut it into pieces.

    `piece_bytes` may be a function of the whole source's weight. `declared` gives types to the input's columns.
    `existing` has those of the dataset that this is appended to.
    """
    sizing = piece_bytes if callable(piece_bytes) else lambda _: piece_bytes
    if objects.is_object(source) or (usercode.is_spec(source) and not os.path.exists(source)):
        facts, pieces = objects.plan(source, sizing)
        _check_options(facts["kind"], options)
        return _make_plan(facts, options, pieces)
    typed = parse_schema(options.column_types) if options.column_types else ()
    types = {column.name: column for column in (*(declared or ()), *typed) if column != OTHERS}
    wanted: dict[str, Any] = {
        "declared": types,
        "transformed": transformed,
        "closed": bool(declared) and OTHERS not in (declared or ()),
    }
    if catalogs := datasets.published(source, options, storage_options):
        _check_options("dataset", options)
        planning = Planning(catalogs[0].home, (), options, sizing, **wanted)
        pieces, schema = datasets.plan(catalogs, planning)
        return _make_plan(planning.facts, options, pieces, planning.notes, schema)
    store, listed = expand(source, storage_options)
    if not listed:
        raise DataError(f"{name_source(source)} holds no files. Check the path; hidden files are left out.")
    if options.input_format != "files" and not options.label_from_folder:
        refuse_tables(store, matched_files(store, listed, source), name_source(source))
    kind, entries, notes = kinds.choose(store, listed, options)
    _check_options(kind, options)
    _check_listing(store, entries, source, kind, options)
    facts = {"kind": kind, "root": store.url, "typed": [column.name for column in typed if column != OTHERS]}
    planning = Planning(store, entries, options, sizing, facts=facts, notes=notes, **wanted)
    if folders := partition_columns(planning, existing):
        facts["partitions"] = [column.to_json() for column in folders]
    pieces = _KINDS[kind][0](planning)
    if not pieces or (kind != "files" and not any(entry.size for entry in entries)):
        raise DataError(f"{name_source(source)} holds no records. Check that it was exported or downloaded whole.")
    stored = {column["name"] for column in facts.get("columns", ())}
    if implied := [*facts.pop("implied", ()), *(column.name for column in folders if column.name not in stored)]:
        facts["implied"] = implied
    return _make_plan(facts, options, pieces, notes)


def _check_listing(store: Store, entries: Sequence[Entry], source: Any, kind: str, options: SourceOptions) -> None:
    if kind in SHARD_FORMATS:
        refuse_unpublished(store, entries, source)
    warn_of_repeats(store, entries)
    if not options.label_from_folder:  # which has its own words for that
        paths = {folder_of(entry.path) if kind == "files" else entry.path for entry in entries}
        warn_of_merged_splits(store, paths, source)


def _check_options(kind: str, options: SourceOptions) -> None:
    if options.classes is not None and not options.label_from_folder and kind != "dataset":
        raise UsageError(
            "--classes numbers the folders of --label-from-folder, or renumbers a dataset's classes. "
            "Pass both flags, or neither."
        )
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


def counted_in(spec: Mapping[str, Any]) -> str:
    """What the `start` and `stop` of the source's pieces count."""
    return "records" if spec["kind"] in _CUT_BY_RECORD else "bytes"


def open_source(spec: Mapping[str, Any], storage_options: Mapping[str, Any] | None, held: Any = None) -> SourceReader:
    """A reader for the pieces of a planned source. `held` is the source itself, if that is a Python object."""
    if spec.get("version") != SPEC_VERSION or spec.get("kind") not in _KINDS:
        raise DataError(
            "the build was planned by another version of shardstream. Use that, or build into a fresh folder."
        )
    reader = _KINDS[spec["kind"]][1]
    if spec["kind"] in ("code", "object"):
        return reader(spec, held)
    options = SourceOptions(**spec["options"])
    if spec["kind"] == "datasets":
        return reader(storage_options, options, spec)
    opened = reader(Store(spec["root"], storage_options), options, spec)
    return PartitionedReader(opened) if "partitions" in spec else opened
