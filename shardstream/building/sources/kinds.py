"""Telling what kind of source some files are: by their names, and by content where the names do not say."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from shardstream.building.sources.options import SourceOptions
from shardstream.building.sources.streams import InputStream
from shardstream.errors import DataError, UsageError
from shardstream.storage import Entry, Store

_SUFFIXES = {
    suffix: kind
    for kind, suffixes in {
        "parquet": "parquet parq pq",
        "tfrecord": "tfrecord tfrecords tfrec tfr record records",
        "csv": "csv psv",
        "tsv": "tsv tab",
        "jsonl": "jsonl ndjson jsonlines",
        "json": "json",
        "text": "txt text",
        "webdataset": "tar tgz tzst",
    }.items()
    for suffix in suffixes.split()
}
_FAMILIES = {"tsv": "csv", "json": "jsonl", "tfrecord-bytes": "tfrecord"}  # kinds that can be read together
_WRAPPING = re.compile(r"(-\d+-of-\d+|\.(gz|gzip|zst|zstd|zz|zlib|bz2|xz))+$")
_SIDECAR = re.compile(
    r"(readme|licen[cs]e|notice|copying|changelog|citation)(\.(md|txt|rst|cff|html))?"
    r"|(dataset_infos?|dataset_dict|features|state|sizes|wids_index)\.json|_[^/]*\.(pb|json)|(md5|sha\d+)sums(\.txt)?"
)
_SIDECAR_SUFFIXES = frozenset(
    [
        "md",
        "rst",
        "crc",
        "idx",
        "index",
        "tfindex",
        "tfidx",
        "md5",
        "sha1",
        "sha256",
        "yaml",
        "yml",
        "toml",
        "lock",
        "py",
        "sh",
    ]
)
_UNREAD = {
    "xlsx xlsm xls ods numbers": "a spreadsheet. Save the sheet as CSV UTF-8, and build from that",
    "zip 7z rar": "an archive. Unpack it, and build from the folder",
    "arrow feather": "an Arrow file. Save it as Parquet, or pass the table to shardstream.build",
}


def _name(path: str) -> str:
    return path.rpartition("/")[2].lower()


def _suffix(name: str) -> str:
    _, dot, suffix = _WRAPPING.sub("", name).rpartition(".")
    return suffix if dot else ""


def _named_kind(path: str) -> str:
    name = _name(path)
    suffix = _suffix(name)
    if suffix in _SIDECAR_SUFFIXES or _SIDECAR.fullmatch(name):
        return "sidecar"
    return _SUFFIXES.get(suffix, "files")


def _family(kind: str) -> str:
    return _FAMILIES.get(kind, kind)


def _content_kind(store: Store, entry: Entry) -> str | None:
    from shardstream.formats.tfrecord import sniff

    head = store.read(entry.path, 0, min(entry.size, 4096))
    if head.startswith((b"PAR1", b"PARE")):
        return "parquet"
    if head and sniff(head, entry.size):
        return "tfrecord"
    try:
        head = InputStream(store, entry, text=False).head
    except DataError:
        return None
    if head[257:262] == b"ustar":
        return "webdataset"
    return "tfrecord" if head and sniff(head[:4096], 2**62) else None


def choose(store: Store, entries: Sequence[Entry], options: SourceOptions) -> tuple[str, Sequence[Entry], list[str]]:
    """The kind, the files to read as it, and what the user should know of that choice."""
    stated = options.input_format
    if options.label_from_folder and stated not in (None, "files"):
        raise UsageError(f"--label-from-folder labels whole files, so it cannot go with --input-format {stated}.")
    if stated == "files" or options.label_from_folder:
        return "files", entries, []
    kinds = [_named_kind(entry.path) for entry in entries]
    if stated:
        wanted = {kind for kind in kinds if _family(kind) == _family(stated)} or set(kinds) - {"sidecar"} or {"sidecar"}
        if "files" in kinds and _family(stated) in ("parquet", "tfrecord"):
            wanted.add("files")
        return stated, *_only(entries, kinds, wanted)
    counts = Counter(kinds)
    if counts["files"]:
        first = entries[kinds.index("files")]
        if found := _content_kind(store, first):
            kinds = [found if kind == "files" else kind for kind in kinds]
        elif len(entries) == 1:
            raise _unknown(store, first)
    present = [kind for kind in dict.fromkeys(kinds) if kind != "sidecar"]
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
        kinds = [
            "sidecar" if _SIDECAR.fullmatch(_name(entry.path)) and "/" not in entry.path else "files"
            for entry in entries
        ]
    return max(present, key=lambda kind: kind in _FAMILIES and kind != "tsv"), *_only(entries, kinds, set(present))


def _text_files(entries: Sequence[Entry], kinds: list[str]) -> tuple[str, Sequence[Entry], list[str]]:
    kept, notes = _only(entries, kinds, {"text"})
    if all("/" in entry.path for entry in kept):
        return "files", kept, [*notes, "Each text file is one record. For one a line, pass --input-format text."]
    return "text", kept, [*notes, "Each line of text is one record. For one a file, pass --input-format files."]


def _only(entries: Sequence[Entry], kinds: list[str], wanted: set[str]) -> tuple[Sequence[Entry], list[str]]:
    others = [entry for entry, kind in zip(entries, kinds, strict=True) if kind not in wanted]
    if not others:
        return entries, []
    kept = [entry for entry, kind in zip(entries, kinds, strict=True) if kind in wanted]
    names = ", ".join(entry.path for entry in others[:3]) + ", ..." * (len(others) > 3)
    return kept, [f"Left out {len(others)} file(s) of another kind: {names}."]


def _unknown(store: Store, entry: Entry) -> DataError:
    suffix = _suffix(_name(entry.path))
    what = next((what for suffixes, what in _UNREAD.items() if suffix in suffixes.split()), None)
    if what:
        return DataError(f"{store.locate(entry.path)} is {what}. To store it whole, pass --input-format files.")
    return DataError(
        f"{store.locate(entry.path)}: neither its name nor its content says what kind of file it is. Pass "
        "--input-format csv, tsv, jsonl, json or text; or --input-format files to make one record of it."
    )
