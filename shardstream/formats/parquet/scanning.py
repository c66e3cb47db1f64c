"""Read a shard front to back as Arrow batches, which is how `build` takes Parquet as its source."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import pyarrow as pa

from shardstream.catalog import Catalog
from shardstream.formats.caching import SharedCache
from shardstream.formats.parquet.footer import Footer
from shardstream.formats.parquet.layout import from_raw
from shardstream.formats.parquet.reading import Cursor, footer_cache
from shardstream.formats.parquet.shard import Arrays, OpenShard
from shardstream.manifest import Manifest, Shard
from shardstream.schema import Schema, arrow_schema, is_list
from shardstream.storage import Store

_BATCH_BYTES = 8 * 2**20


def iter_arrow(
    store: Store, shard: Shard, schema: Schema, start: int, stop: int, footers: SharedCache[Footer] | None = None
) -> Iterator[pa.RecordBatch]:
    """Records [start, stop) of a described shard, in batches of bounded size that have `arrow_schema(schema)`."""
    if start >= stop:
        return
    shard = replace(shard, index=None)  # it lies with the manifest; the page checksums stand in
    catalog = Catalog(Manifest.of("parquet", schema, [shard]), store, store)
    opened = OpenShard(catalog, shard, schema, footers or footer_cache())
    for group in opened.groups(start, stop):
        first, last = opened.starts[group : group + 2].tolist()
        if start <= first and last <= stop and (last - first) * opened.record_bytes(group) <= _BATCH_BYTES:
            yield from _batches(opened, group, opened.read([group]), schema)
            continue
        with closing(Cursor(opened, group)) as cursor:
            for _, arrays in cursor.read(max(start, first), min(stop, last)):
                yield from _batches(opened, group, arrays, schema)
    opened.confirm_unchanged()


def _batches(opened: OpenShard, group: int, arrays: Arrays, schema: Schema) -> list[pa.RecordBatch]:
    columns = []
    with opened.naming([group]):
        for column in schema:
            pieces = [
                from_raw(piece, column) if column.shape and not is_list(piece.type) else piece
                for piece in arrays[column.name]
            ]
            columns.append(pa.chunked_array(pieces))
    return pa.Table.from_arrays(columns, schema=arrow_schema(schema)).to_batches()
