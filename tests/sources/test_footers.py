"""A Parquet source parses a footer once, however many pieces it reads."""

import pyarrow as pa
import pyarrow.parquet as pq

from shardstream.formats.parquet.shard import OpenShard
from tests.sources.helpers import plan, read_apart


def test_pieces_out_of_order_share_one_parsed_footer(tmp_path, monkeypatch):
    pq.write_table(pa.table({"n": range(200)}), tmp_path / "a.parquet", row_group_size=10)
    planned, parses, parse = plan(tmp_path / "a.parquet", 1), [], OpenShard._parse_footer
    monkeypatch.setattr(OpenShard, "_parse_footer", lambda shard: parses.append(1) or parse(shard))
    assert len(planned.pieces) >= 20
    assert read_apart(planned)[0] == [{"n": n} for n in range(200)]
    assert len(parses) == 1
