"""Tell what a file is, from its name and from its first bytes. Opening shards in place and `build` both ask here.

A *kind* is a shard format's name, another `--input-format` of `build`, or one of the constants below.
"""

from __future__ import annotations

import re

from shardstream.formats import get_format, refuse_lfs_pointer
from shardstream.formats.traits import SHARD_FORMATS
from shardstream.storage import Entry, Store

SIDECAR = "sidecar"  # it describes the data beside it, and is no part of it
EMPTY = "empty"
UNKNOWN = "unknown"

HEAD_BYTES = 4096

_SHARD_KINDS = {suffix: name for name, traits in SHARD_FORMATS.items() for suffix in traits.suffixes}
_KINDS = _SHARD_KINDS | {
    suffix: kind
    for kind, suffixes in {
        "csv": "csv psv",
        "tsv": "tsv tab",
        "jsonl": "jsonl ndjson jsonlines",
        "json": "json",
        "text": "txt text",
        "arrow": "arrow arrows feather ipc",
        "webdataset": "tar tgz tzst",
        SIDECAR: "md rst crc idx index tfindex tfidx md5 sha1 sha256 yaml yml toml lock py sh",
    }.items()
    for suffix in suffixes.split()
}
_SHARD_NAME = re.compile(rf"\.({'|'.join(_SHARD_KINDS)}|rio)\b|-\d+-of-\d+", re.IGNORECASE)
_WRAPPING = re.compile(r"(-\d+-of-\d+|\.(gz|gzip|zst|zstd|zz|zlib|bz2|xz))+$")
_METADATA_NAME = re.compile(
    r"(readme|licen[cs]e|notice|copying|changelog|citation)(\.(md|txt|rst|cff|html))?"
    r"|(dataset_infos?|dataset_dict|features|state|sizes|wids_index)\.json|_[^/]*\.(pb|json)|(md5|sha\d+)sums(\.txt)?"
)
# These could be data on their own, but among shards they are statistics, vocabularies, plots and the like.
_BESIDE_SHARDS = re.compile(
    r"json|jsonl|txt|pdf|html|ini|cfg|xml|csv|tsv|pb|pbtxt|proto|ipynb|log|png|jpe?g|svg|npy|npz|vocab|model|labels|names"
)
_STEM_BESIDE_SHARDS = re.compile(r"[_.]|(readme|licen[cs]e|notice|copying|changelog|manifest|(md5|sha\d+)sums)(\.|$)")


def _name(path: str) -> str:
    return path.rpartition("/")[2].lower()


def suffix_of(path: str) -> str:
    """Without any suffix of compression, or a count such as -00001-of-00008."""
    _, dot, suffix = _WRAPPING.sub("", _name(path)).rpartition(".")
    return suffix if dot else ""


def is_named_like_a_shard(path: str) -> bool:
    return _SHARD_NAME.search(_name(path)) is not None


def is_metadata(path: str) -> bool:
    """Whether this is a README, a licence or a tool's own description of a dataset."""
    return _METADATA_NAME.fullmatch(_name(path)) is not None


def may_lie_beside_shards(path: str) -> bool:
    """Whether the name says that this is no shard. Any other file among shards may be a damaged one."""
    name = _name(path)
    suffix = name.rpartition(".")[2] if "." in name else ""
    if is_metadata(name) or _KINDS.get(suffix) == SIDECAR or _BESIDE_SHARDS.fullmatch(suffix):
        return True
    return _STEM_BESIDE_SHARDS.match(name) is not None and not is_named_like_a_shard(name)


def kind_by_name(path: str) -> str:
    return SIDECAR if is_metadata(path) else _KINDS.get(suffix_of(path), UNKNOWN)


def kind_among_shards(store: Store, entry: Entry) -> str:
    """A shard format, told by content whatever the name, or else one of the constants."""
    sidecar = may_lie_beside_shards(entry.path)
    if not entry.size:
        return SIDECAR if sidecar or entry.path.endswith("$folder$") else EMPTY
    head = bytes(store.read(entry.path, 0, min(entry.size, HEAD_BYTES)))
    for name in sorted(SHARD_FORMATS):
        if get_format(name).recognise(store, entry, head, doubtful=sidecar):
            return name
    if not sidecar:
        refuse_lfs_pointer(head, store.locate(entry.path))
    return SIDECAR if sidecar else UNKNOWN
