"""Parquet shards. A unit is a row group; pyarrow encodes and decodes, and this package decides which bytes move.

Writing: `writing`. Examining any file: `survey` (facts in the footer) -> `describing`. Reading: `footer` and `index`
say where the bytes are -> `shard` fetches, checks and decodes them -> `casting` -> `buffers` keep them for `reading`.
"""

from shardstream.formats.parquet.describing import describe, merge
from shardstream.formats.parquet.reading import ParquetReader as reader
from shardstream.formats.parquet.scanning import iter_arrow
from shardstream.formats.parquet.selecting import select
from shardstream.formats.parquet.verifying import verify
from shardstream.formats.parquet.writing import ParquetWriter as writer
from shardstream.formats.parquet.writing import check_options

__all__ = ["check_options", "describe", "iter_arrow", "merge", "reader", "select", "verify", "writer"]
