"""Parquet, TFRecord and shardstream datasets as sources, and widening through both real formats."""

import datetime as dt
import gzip
import json
import zlib
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardstream.building.inference import Converter, reconcile
from shardstream.datasets.opening import open_catalog
from shardstream.errors import DamagedError, DataError, ShardstreamError
from shardstream.formats import Block, WriteOptions, get_format
from shardstream.manifest import Manifest, encode_manifest, manifest_path
from tests.sources.helpers import batches, plain, plan, put, read, read_apart
from tests.support.datasets import numbered
from tests.support.windows import take

FORMATS = ("tfrecord", "parquet")


@pytest.mark.parametrize("row_group_size", [7, 1000])
def test_parquet_is_cut_within_and_between_row_groups(tmp_path, row_group_size):
    for year in (2023, 2024):
        table = pa.table({"n": np.arange(100, dtype=np.int32), "v": pa.array([[n] * (n % 3) for n in range(100)])})
        (tmp_path / f"year={year}").mkdir()
        pq.write_table(table, tmp_path / f"year={year}" / "part-0", row_group_size=row_group_size)
    put(tmp_path, "_SUCCESS", "")
    planned = plan(tmp_path, 300)
    records, places, _ = read_apart(planned)
    assert len(planned.pieces) > 8 and places[105].endswith("year=2024/part-0, record 5")
    assert plain(records) == [{"n": n, "v": [n] * (n % 3), "year": year} for year in (2023, 2024) for n in range(100)]
    assert type(records[0]["n"]) is np.int32 and all(batch.is_arrow for batch in batches(planned))


def test_an_unreadable_parquet_file_is_one_bad_input(tmp_path):
    pq.write_table(pa.table({"n": [1]}), tmp_path / "a.parquet")
    put(tmp_path, "b.parquet", (tmp_path / "a.parquet").read_bytes()[:-9])
    planned = plan(tmp_path)
    records, _, errors = read_apart(planned)
    assert records == [{"n": 1}] and len(errors) == 1 and errors[0].count("b.parquet") == 1
    assert "b.parquet" in planned.notes[0]


WRAPPERS = {"none": bytes, "gzip": gzip.compress, "zlib": zlib.compress}
WRAPPERS["zstd"] = lambda data: pa.compress(data, "zstd", asbytes=True)


@pytest.mark.parametrize("compression", WRAPPERS)
def test_tfrecord_files(tmp_path, compression):
    numbered(tmp_path / "made", [200], filler_bytes=20)
    data = (tmp_path / "made" / "part-00000.tfrecord").read_bytes()
    path = put(tmp_path, "part-m-00000", WRAPPERS[compression](data))
    planned = plan(path, 1000)
    records, places, _ = read_apart(planned)
    assert len(planned.pieces) > 5 and [record["n"] for record in records] == list(range(200))
    assert places[150] == f"{path}, record 150"
    assert read(path, input_format="tfrecord-bytes")[0]["data"] == data[12 : 12 + data[0]]
    for damaged in (data[:-3], data[:5000] + b"\xff\xff" + data[5002:]):
        with pytest.raises(DamagedError, match=r"record \d+, at byte"):
            read(put(tmp_path, "b.tfrecord", WRAPPERS[compression](damaged)))


def test_the_corpus_gives_the_counts_that_readers_give(corpus):
    compared = 0
    for path in sorted(path for kind in FORMATS for path in (corpus / kind).rglob("*") if path.is_file()):
        try:
            expected = open_catalog(path).manifest
        except ShardstreamError:
            continue
        if not expected.records or "corrupt" in path.name:
            with pytest.raises(DataError):
                read(path, input_format=expected.format)
            continue
        kind = expected.format
        if expected.schema[0].name == "__record__":
            with pytest.raises(DataError, match="--input-format tfrecord-bytes"):
                plan(path, input_format=kind)
            kind = "tfrecord-bytes"
        converter, found = Converter(None, raw_arrays=False), batches(plan(path, input_format=kind))
        assert sum(len(converter.from_arrow(batch.arrow(), batch.place)) for batch in found) == expected.records, path
        assert len(found[0].records()) == len(found[0])
        compared += 1
    assert compared > 25


def write_tasks(folder, format, tasks, raw=False):
    """A shard for each task, in the schema that the task saw, under the schema of them all."""
    states, shards = [], []
    for number, records in enumerate(tasks):
        converter = Converter(None, raw_arrays=raw)
        batch = converter.from_records(records, str)
        states.append(json.loads(json.dumps(converter.state())))
        with open(put(folder, f"{number}.{format}", ""), "wb") as sink:
            writer = get_format(format).writer(sink, converter.schema, WriteOptions())
            writer.write(batch)
            described = writer.finish(f"{number}.{format}")
        shards.append(described.shard)
        for path, data in described.files.items():
            put(folder, path, data)
    schema = reconcile(states)
    put(folder, manifest_path(1), encode_manifest(Manifest.of(format, schema, shards)))
    return schema


def read_by_window(folder):
    catalog = open_catalog(folder)
    manifest = catalog.manifest
    blocks = [Block(number, 0, shard.records) for number, shard in enumerate(manifest.shards())]
    return take(get_format(manifest.format).reader(catalog, manifest.schema), blocks)


u8 = np.array([1, 255], np.uint8)
WIDENINGS = [
    [np.uint8(255), np.int16(-1)],
    [np.uint32(2**32 - 1), -1],
    [np.uint8(7), np.uint64(2**64 - 1)],
    [2**62, 2**64 - 1],
    [2**53, 0.1],
    [np.uint64(5), 0.1],
    [np.float16(0.5), np.float32(0.25), 0.1],
    [np.int8(3), np.float32(0.5)],
    [None, 1, 0.5],
    [None, "a"],
    [None, u8],
    [u8, np.array([-1, 2, 300], np.int16)],
    [u8, [0.1, 2.0]],
    [np.ones(2, np.float32), np.full(2, 0.1)],
    [np.ones((2, 2), np.int8), np.ones((1, 2), np.int8), np.ones((1, 3), np.int8)],
    [[2**62], [2**64 - 1]],
    [[], [1, 2]],
    [[], ["a"]],
    [[], [[1.5, 2.5]]],
    [[[]], [[1]]],
    [[], [{"a": 1}]],
    [[1], [None, 2]],
    [u8, [None]],
    [["a"], [None]],
    [[[1, 2]], [[1], [2, 3]], [[0.5]]],
    [[dt.date(2024, 1, 31)], [None]],
    [{"a": 1}, {"a": 0.5, "b": [b"x"]}],
    [{"a": 1}, {"a": 2**63}],
    [{"a": None}, {"a": {"b": 1}}],
    [{}, {"a": 1}],
    [{"a": {}}, {"a": {"b": "x"}}],
    [{}],
]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("values", WIDENINGS, ids=range(len(WIDENINGS)))
def test_readers_can_do_every_widening_that_inference_allows(tmp_path, format, values):
    schema = write_tasks(tmp_path, format, [[{"x": value, "n": 0}] for value in values] + [[{"x": values[0], "y": 1}]])
    whole = Converter(None, raw_arrays=False)
    expected = whole.from_records([{"x": value} for value in [*values, values[0]]], str)["x"].to_pylist()
    assert whole.schema[0] == schema[0]
    columns = read_by_window(tmp_path)
    assert plain(columns["x"]) == expected and plain(columns["y"]) == [None] * len(values) + [1]
    assert [value for batch in batches(plan(tmp_path)) for value in batch.arrow()["x"].to_pylist()] == expected


@pytest.mark.parametrize("format", FORMATS)
def test_raw_arrays_widen_in_shape(tmp_path, format):
    values = [[], np.ones((2, 2), np.int16), None, np.ones((1, 3), np.int16)]
    schema = write_tasks(tmp_path, format, [[{"x": value}] for value in values], raw=True)
    assert (schema[0].type_text, schema[0].encoding) == ("int16[?,?]?", "raw")
    assert plain(read_by_window(tmp_path)["x"]) == plain(values)


@pytest.mark.parametrize("format", FORMATS)
def test_a_dataset_is_a_source_with_its_exact_types(tmp_path, format):
    records = [
        {
            "n": np.int16(n),
            "half": np.float16(n) if n % 2 else None,
            "image": np.full((2, n % 3, 3), n % 256, np.uint8),
            "grid": np.full((2, 2), n, np.float32),
            "when": dt.datetime(2024, 1, 1, microsecond=n),
            "price": Decimal(n) / 4,
            "map": {n: "x"},
            "nested": {"days": [dt.date(2024, 1, 1), None], "at": dt.time(1)},
        }
        for n in range(300)
    ]
    schema = write_tasks(tmp_path, format, [records[:200], records[200:]])
    put(tmp_path, f"stray.{format}", (tmp_path / f"0.{format}").read_bytes())
    planned = plan(tmp_path, 2000)
    expected = Converter(None, raw_arrays=False).from_records(records, str)
    assert planned.schema == schema and len(planned.pieces) > 5
    found = [batch.arrow() for piece in planned.pieces for batch in batches(planned, [piece])]
    assert pa.Table.from_batches(found) == pa.Table.from_batches([expected])
    unchanged = Converter(None, raw_arrays=False).from_records(read_apart(planned)[0], str)
    assert unchanged.drop_columns(["nested"]) == expected.drop_columns(["nested"])
