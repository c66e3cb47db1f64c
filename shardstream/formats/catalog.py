"""An opened dataset: a pinned manifest, and the stores that its shards and indexes are read from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from shardstream.errors import DamagedError, NotFoundError
from shardstream.manifest import Manifest, Shard, digest
from shardstream.storage import Store


@dataclass(frozen=True, eq=False)
class Catalog:
    """All that a reader needs. It holds no connection, so it can be pickled or inherited through a fork."""

    manifest: Manifest
    data: Store  # shard paths are relative to this
    home: Store  # holds `_shardstream/`; the same as `data` unless the manifest has a `root`
    held: Mapping[str, bytes] = field(default_factory=dict)  # indexes made while opening files in place, by path

    def read_index(self, shard: Shard) -> bytes:
        """The shard's index file, checked against the manifest."""
        path = shard.index_path
        if path in self.held:
            return self.held[path]
        advice = "Restore it from a copy, or run `shardstream index` on the shards to write a new one."

        def checked(data: bytes | memoryview) -> bytes:
            if digest(data) != shard.index:
                raise DamagedError(f"{self.home.locate(path)}: the index fails its checksum. {advice}")
            return bytes(data)

        # No index outgrows this, so a huge file in its place is refused unread.
        limit = 2**20 + 4096 * shard.records + shard.bytes
        try:
            return self.home.read_checked(path, 0, None, checked, limit=limit)
        except NotFoundError as error:
            raise DamagedError(f"{self.home.locate(path)}: the index is missing. {advice}") from error
