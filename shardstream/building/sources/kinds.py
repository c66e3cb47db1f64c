"""Decide which one kind of input a build reads, and which files to leave out, from what each file is."""

from __future__ import annotations

from collections.abc import Sequence

from shardstream.building.sources.arrow import FILE_MAGIC
from shardstream.building.sources.options import SourceOptions
from shardstream.building.sources.streams import InputStream
from shardstream.datasets.classifying import (
    HEAD_BYTES,
    SIDECAR,
    UNKNOWN,
    is_metadata,
    kind_among_shards,
    kind_by_name,
    may_lie_beside_shards,
    suffix_of,
)
from shardstream.errors import DataError, UsageError
from shardstream.formats import get_format
from shardstream.formats.traits import SHARD_FORMATS, TFRECORD
from shardstream.storage import Entry, Store

_FAMILIES = {"tsv": "csv", "json": "jsonl", "tfrecord-bytes": "tfrecord"}  # kinds that can be read together
# Sidecars that outnumber or outweigh the shards by more than this may be the data, as images beside their labels are.
_EXTRA_SIDECARS, _EXTRA_SIDECAR_BYTES = 8, 4096
_SAVED_WITH_ARROW = ("state.json", "dataset_info.json", "dataset_dict.json")  # by Hugging Face's `save_to_disk`
_UNSUPPORTED = {
    "xlsx xlsm xls ods numbers": "a spreadsheet. Save the sheet as CSV UTF-8, and build from that",
    "zip 7z rar": "an archive. Unpack it, and build from the folder",
}


def _family(kind: str) -> str:
    return _FAMILIES.get(kind, kind)


def _content_kind(store: Store, entry: Entry) -> str | None:
    """The kind that a file's first bytes show: a shard format, Arrow, tar, or TFRecord in any compression."""
    try:
        if (kind := kind_among_shards(store, entry)) in SHARD_FORMATS:
            return kind
        head = InputStream(store, entry).head
    except DataError:
        return None
    if head.startswith(FILE_MAGIC):
        return "arrow"
    if head[257:262] == b"ustar":
        return "webdataset"
    inflated = entry._replace(size=2**62)
    found = head and get_format(TFRECORD.name).recognise(store, inflated, head[:HEAD_BYTES], doubtful=False)
    return TFRECORD.name if found else None


def _beside_shards(store: Store, entries: Sequence[Entry], kinds: list[str]) -> list[str]:
    """Among shards, a file is left out if opening the same folder in place would leave it out."""
    others = [at for at, entry in enumerate(entries) if kinds[at] != SIDECAR and may_lie_beside_shards(entry.path)]
    shards = sum(kind in SHARD_FORMATS for kind in kinds)
    if not shards or len(others) > shards + _EXTRA_SIDECARS:
        return kinds
    found = dict(zip(others, store.map(lambda at: kind_among_shards(store, entries[at]), others), strict=True))
    settled = [found.get(at, kind) for at, kind in enumerate(kinds)]
    kept = sum(entry.size for entry, kind in zip(entries, settled, strict=True) if kind in SHARD_FORMATS)
    left_out = sum(entries[at].size for at in others if settled[at] == SIDECAR)
    return kinds if left_out > kept + _EXTRA_SIDECAR_BYTES else settled


def choose(store: Store, entries: Sequence[Entry], options: SourceOptions) -> tuple[str, Sequence[Entry], list[str]]:
    """The kind, the files to read as it, and what the user should know of that choice."""
    stated = options.input_format
    if options.label_from_folder and stated not in (None, "files"):
        raise UsageError(f"--label-from-folder labels whole files, so it cannot go with --input-format {stated}.")
    if stated == "files" or options.label_from_folder:
        return "files", entries, []
    if any(kind_by_name(entry.path) == "arrow" for entry in entries):
        entries = [entry for entry in entries if entry.path.rpartition("/")[2] not in _SAVED_WITH_ARROW]
    kinds = ["files" if (kind := kind_by_name(entry.path)) == UNKNOWN else kind for entry in entries]
    if stated:
        wanted = {kind for kind in kinds if _family(kind) == _family(stated)} or set(kinds) - {SIDECAR} or {SIDECAR}
        if "files" in kinds and _family(stated) in SHARD_FORMATS:
            wanted.add("files")
        return stated, *_keep_kinds(entries, kinds, wanted)
    if "files" in kinds:
        first = entries[kinds.index("files")]
        if found := _content_kind(store, first):
            kinds = [found if kind == "files" else kind for kind in kinds]
        elif len(entries) == 1:
            raise _unknown_file_error(store, first)
    kinds = _beside_shards(store, entries, kinds)
    present = [kind for kind in dict.fromkeys(kinds) if kind != SIDECAR]
    if len(set(map(_family, present))) > 1:
        samples = ", ".join(f"{kind} ({entries[kinds.index(kind)].path})" for kind in present)
        raise DataError(
            f"{store.url} holds more than one kind of input: {samples}. Pick one with --input-format or a glob. "
            "--input-format files makes a record of every file."
        )
    if not present:
        return "files", entries, []
    if present == ["text"] and len(entries) > 1:
        return _text_files(entries, kinds)
    if present == ["files"]:  # among source files or documents, a .py or .md file is data
        kinds = [SIDECAR if is_metadata(entry.path) and "/" not in entry.path else "files" for entry in entries]
    return max(present, key=lambda kind: kind in _FAMILIES and kind != "tsv"), *_keep_kinds(
        entries, kinds, set(present)
    )


def _text_files(entries: Sequence[Entry], kinds: list[str]) -> tuple[str, Sequence[Entry], list[str]]:
    """Text files give a record each if all lie in sub-folders, and otherwise a record a line."""
    kept, notes = _keep_kinds(entries, kinds, {"text"})
    if all("/" in entry.path for entry in kept):
        return "files", kept, [*notes, "Each text file is one record. For one a line, pass --input-format text."]
    return "text", kept, [*notes, "Each line of text is one record. For one a file, pass --input-format files."]


def _keep_kinds(entries: Sequence[Entry], kinds: list[str], wanted: set[str]) -> tuple[Sequence[Entry], list[str]]:
    others = [entry for entry, kind in zip(entries, kinds, strict=True) if kind not in wanted]
    if not others:
        return entries, []
    kept = [entry for entry, kind in zip(entries, kinds, strict=True) if kind in wanted]
    names = ", ".join(entry.path for entry in others[:3]) + ", ..." * (len(others) > 3)
    return kept, [f"Left out {len(others)} file(s) of another kind: {names}."]


def _unknown_file_error(store: Store, entry: Entry) -> DataError:
    suffix = suffix_of(entry.path)
    what = next((what for suffixes, what in _UNSUPPORTED.items() if suffix in suffixes.split()), None)
    if what:
        return DataError(f"{store.locate(entry.path)} is {what}. To store it whole, pass --input-format files.")
    return DataError(
        f"{store.locate(entry.path)}: neither its name nor its content says what kind of file it is. Pass "
        "--input-format csv, tsv, jsonl, json or text; or --input-format files to make one record of it."
    )
