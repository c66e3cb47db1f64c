"""What we write comes back as it went in, in the dataset's types, and other readers see the documented layout."""

import json
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from shardstream.columns.joining import IntegerFacts, unify
from shardstream.columns.schema import Column, parse_column
from shardstream.columns.values import to_values
from shardstream.errors import DataError, SchemaError, UsageError
from shardstream.formats import WriteOptions, tfrecord
from shardstream.formats.catalog import Catalog
from shardstream.formats.tfrecord import writing
from shardstream.manifest import read_manifest
from shardstream.storage import Store
from tests.tfrecord.samples import SCHEMA, VALUES
from tests.tfrecord.shards import batch_of, catalog_of, exact, open_foreign, plain, read, write

GOLDEN = Path(__file__).parents[1] / "golden" / "tfrecord"


def assert_holds(columns, schema, batch):
    assert list(columns) == [column.name for column in schema]
    for column in schema:
        assert exact(columns[column.name]) == exact(to_values(batch[column.name], column)), column.name
        if column.dense:
            assert columns[column.name].flags.writeable and columns[column.name].flags.c_contiguous


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_every_type_comes_back(tmp_path, codec, compression):
    batch = batch_of(SCHEMA, VALUES)
    described = write(tmp_path, "a", SCHEMA, batch[:1], batch[1:1], batch[1:2], batch[2:], compression=compression)
    catalog = catalog_of(tmp_path, SCHEMA, [described])
    assert described.shard.checksum == f"crc32:{zlib.crc32((tmp_path / 'a').read_bytes()):08x}"
    assert described.shard.decoded["int32[40]"] == 4 * 40 * 4
    for order in ([3, 0, 0, 2, 1], [0], [1], [2], [3]):
        assert_holds(read(catalog, order=order), SCHEMA, batch.take(order))
    assert list(tfrecord.verify(catalog, described.shard)) == []


def test_the_golden_shards_open_and_are_still_what_we_write(tmp_path, codec):
    store = Store(GOLDEN)
    catalog = Catalog(read_manifest(store, 1), store, store)
    batch = batch_of(SCHEMA, VALUES)
    assert_holds(read(catalog), SCHEMA, batch.take([0, 1, 2, 3] * 2))
    described = write(tmp_path, "a", SCHEMA, batch)
    assert (tmp_path / "a").read_bytes() == (GOLDEN / "plain.tfrecord").read_bytes()
    assert described.shard.signature == catalog.manifest.shard(0).signature


def test_the_tfrecord_package_reads_the_documented_layout(tmp_path):
    from tfrecord.reader import tfrecord_loader

    described = write(tmp_path, "a", SCHEMA, VALUES, text_index=True)
    (tmp_path / "a.idx").write_bytes(described.files["_shardstream/text-index/a.idx"])
    path, index = str(tmp_path / "a"), str(tmp_path / "a.idx")
    records = [next(iter(tfrecord_loader(path, index, shard=(n, 4)))) for n in range(4)]
    for name in ("bool", "int8", "uint32", "int64", "time32[ms]", "timestamp[ns, tz=UTC]"):
        assert [record[name].item() for record in records] == VALUES[name]
    assert [record["uint64"].view(np.uint64).item() for record in records] == VALUES["uint64"]
    assert [record["int32[40]"].tolist() for record in records] == VALUES["int32[40]"]
    assert [record["string"].decode() for record in records] == VALUES["string"]
    assert [record["bytes"] for record in records] == VALUES["bytes"]
    assert [plain(record.get("int16[?]?")) for record in records] == VALUES["int16[?]?"]
    first = records[0]
    assert first["float32"] == np.float32(0.1) and first["float16"] == np.float16(0.1)
    assert np.frombuffer(first["float64"], "<f8") == 0.1
    assert np.frombuffer(first["raw"], "<i4").tolist() == [1, -2, 3]
    image = np.frombuffer(first["uint8[2,3]"], np.uint8).reshape(first["uint8[2,3].__shape__"])
    assert image.tolist() == VALUES["uint8[2,3]"][0]
    assert json.loads(first["struct"]) == {"b": "/w==", "f": "NaN", "t": [1, None], "d": "1.10"}


def test_the_layout_ignores_sizes_and_nullability(tmp_path):
    loose = tuple(replace(column, shape=(None,) * len(column.shape), nullable=True) for column in SCHEMA)
    assert (
        write(tmp_path, "a", SCHEMA, VALUES).files.popitem()[1]
        == write(tmp_path, "b", loose, VALUES).files.popitem()[1]
    )
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def column_of(kind):
    return parse_column("x", kind) if isinstance(kind, str) else Column("x", kind)


@pytest.mark.parametrize(
    ("narrow", "first", "wide", "second"),
    [
        ("int8", [-1, 2], "int64", [2**40]),
        ("uint8", [200], "uint64", [2**64 - 1]),
        ("int64", [2**53], "float32", [0.5]),
        ("float16", np.array([0.1], np.float16), "float64", [0.1]),
        ("uint8[8]", [[1] * 8], "float64[1]", [[0.1]]),  # eight bytes each
        ("uint8[4]", [[1, 2, 3, 255]], "int32[4]", [[-1, 2, 3, 4]]),
        ("uint8[1,2]", [[[1, 2]]], "float32[2,1]", [[[3], [4]]]),
        ("null?", [None], "string", ["a"]),
        ("null[?]", [[]], "float32[2]", [[1, 2]]),
        ("null[?]", [[]], "int32[1,2]", [[[1, 2]]]),
        ("null[?]", [[]], "decimal(5, 2)[1]", [[1]]),
        ("string[?]", [['["a"]']], pa.list_(pa.string()), [["a", None]]),  # the same bytes_list, were it JSON
        ("int32[2,1]?", [[[1], [2]], None], pa.list_(pa.list_(pa.float32())), [[[0.5], []]]),
        ("timestamp[ns][1]", [[5]], pa.list_(pa.timestamp("ns")), [[None, 6]]),
        (pa.struct([("a", pa.int8())]), [{"a": 1}], pa.struct([("a", pa.float32()), ("b", pa.string())]), [{"a": 0.1}]),
    ],
)
def test_narrower_shards_are_widened_exactly(tmp_path, codec, narrow, first, wide, second):
    schemas = [(column_of(narrow),), (column_of(wide),)]
    batches = [batch_of(schema, {"x": values}) for schema, values in zip(schemas, (first, second), strict=True)]
    described = [write(tmp_path, f"{n}", schemas[n], batches[n]) for n in range(2)]
    (column,) = unify(*schemas, (IntegerFacts(), IntegerFacts()))
    whole = pa.concat_arrays([batch["x"].cast(column.arrow, safe=False) for batch in batches])
    order = [len(whole) - 1, *range(len(whole))]
    found = read(catalog_of(tmp_path, (column,), described), order=order)
    assert exact(found["x"]) == exact(to_values(whole.take(order), column))


@pytest.mark.parametrize(
    ("narrow", "values", "wide", "expected"),
    [
        ("int64", [5], "uint64", np.array([5], np.uint64)),
        ("null[0]", [[]], "uint8[?,?,3]", [np.empty((0, 0, 3), np.uint8)]),
        ("null[2,0]", [[[], []]], "float32[2,?,3]", [np.empty((2, 0, 3), np.float32)]),
        ("null[2,0]", [[[], []]], "string[?,?,?]", [[[], []]]),
        (pa.struct([]), [{}], pa.struct([("a", pa.int8())]), [{"a": None}]),
    ],
)
def test_the_widenings_that_only_inference_makes(tmp_path, narrow, values, wide, expected):
    described = write(tmp_path, "a", (column_of(narrow),), {"x": values})
    assert exact(read(catalog_of(tmp_path, (column_of(wide),), [described]))["x"]) == exact(expected)


def test_a_column_that_a_shard_lacks_is_null_there(tmp_path):
    a, b = parse_column("a", "int64"), parse_column("b", "float32[2]")
    described = [write(tmp_path, "0", (a,), {"a": [1]}), write(tmp_path, "1", (b, a), {"a": [2], "b": [[3, 4]]})]
    found = read(catalog_of(tmp_path, unify((a,), (b, a)), described), order=[1, 0])
    assert plain(found) == {"a": [2, 1], "b": [[3, 4], None]}


@pytest.mark.parametrize(
    ("kind", "values", "asked", "expected"),
    [
        ("int64[2]", [[1, 70_000]], "int32[2]", np.array([[1, 70_000]], np.int32)),
        ("int64[4]", [[1, 2, 3, 4]], "uint8[2,2]", np.array([[[1, 2], [3, 4]]], np.uint8)),
        ("int16[?]", [[1, 2]], "float32[2]", np.array([[1, 2]], np.float32)),
        ("int16[?]", [[1, 2, 3, 4]], "int64[?,2]", [np.array([[1, 2], [3, 4]])]),
        ("uint8[2]", [[1, 255]], "int32", np.array([[1, 255]], np.int32)),
        ("uint8[2]", [[1, 255]], "byte", [b"\x01\xff"]),
        ("bytes", [b"\x01\0\0\0\xff\xff\xff\xff"], "int32[2]", np.array([[1, -1]], np.int32)),
        ("bytes", [b"\x01\0\x02\0", b""], "uint16[?]", [np.array([1, 2], np.uint16), np.array([], np.uint16)]),
        ("bytes", ["é".encode()], "string", ["é"]),
        ("string[1]", [["é"]], "byte", [["é".encode()]]),
        ("int8?", [3, None], "int", [np.int8(3), None]),
        ("float32", [0.5], "float", np.array([0.5], np.float32)),
        ("date32", [7], "int", np.array([7])),
    ],
)
def test_columns_are_delivered_in_the_type_asked_for(tmp_path, codec, kind, values, asked, expected):
    schema = (column_of(kind),)
    catalog = catalog_of(tmp_path, schema, [write(tmp_path, "a", schema, {"x": values})])
    assert exact(read(catalog, {"x": asked})["x"]) == exact(expected)


@pytest.mark.parametrize(
    ("kind", "values", "asked", "cause"),
    [
        ("int64", [1, 2**31, 3], "int32", "outside the range"),
        ("int64[?]", [[1], [5] * 99 + [2**16] + [5] * 99, [3]], "uint16[?]", "outside the range"),
        ("int64", [1, -1, 3], "uint64", "cannot hold exactly"),
        ("uint64", [1, 2**63, 3], "int64", "cannot hold exactly"),
        ("int64", [1, 2**63 - 1, 3], "float64", "cannot hold exactly"),
        ("float64", [1, 0.1, 3], "float32", "cannot hold exactly"),
        ("int8", [1, 2, 0], "bool", "outside the range"),
        ("int8[?]", [[1, 2], [1, 2, 3], [1, 2]], "int8[2]", "a list of 3 values"),
        ("int8[?]?", [[1, 2], None, [1, 2]], "int8[2]", "no value"),
        ("int8[?,?]", [[[1, 2]], [[1], [2]], [[1, 2]]], "int8[1,2]", r"shape \[2, 1\]"),
        ("bytes", [b"abcd", b"abc", b"abcd"], "int32[1]", "3 bytes"),
        ("bytes", [b"abcd", b"abc", b"abcd"], "int32[?]", "3 bytes"),
        ("bytes", [b"a", b"\xff", b"c"], "string", "not UTF-8"),
    ],
)
def test_a_value_that_does_not_fit_is_named(tmp_path, codec, kind, values, asked, cause):
    schema = (column_of(kind),)
    catalog = catalog_of(tmp_path, schema, [write(tmp_path, "a", schema, {"x": values})])
    with pytest.raises(DataError, match=rf"/a: record 1, at byte \d+: column 'x'.*{cause}"):
        read(catalog, {"x": asked}, order=[2, 0, 1, 0])


@pytest.mark.parametrize(
    ("kind", "asked"), [("int64", "float"), ("float32", "int"), ("int64", "string"), ("string", "int32[2]")]
)
def test_an_impossible_type_is_refused_at_once(kind, asked):
    with pytest.raises(UsageError, match="cannot be read as"):
        tfrecord.select((column_of(kind),), {"x": asked})


def test_our_shards_open_without_their_manifest(tmp_path):
    described = write(tmp_path, "a", SCHEMA, VALUES)
    catalog = open_foreign(tmp_path / "a")
    assert catalog.manifest.shard(0).signature == described.shard.signature
    asked = {name: name for name in ("bool", "int64?", "string", "float64?", "int16[?]?", "uint8[2,3]", "float32[?,2]")}
    assert plain(read(catalog, asked)) == {name: VALUES[name] for name in asked}


def test_what_cannot_be_written_is_refused(tmp_path, monkeypatch):
    for options in (WriteOptions(compression="zstd"), WriteOptions(compression="gzip", text_index=True)):
        with pytest.raises(UsageError):
            tfrecord.check_options(options)
    grid = column_of("int8[?,?]")
    with pytest.raises(SchemaError, match="different lengths"):
        write(tmp_path, "a", (grid,), {"x": [[[1], [2, 3]]]})
    with pytest.raises(SchemaError, match="holds a null"):
        write(tmp_path, "a", (grid,), {"x": [[[None]]]})
    with pytest.raises(SchemaError, match="Rename"):
        write(tmp_path, "a", (grid, parse_column("x.__shape__", "int8")))
    monkeypatch.setattr(writing, "MAX_RECORD_BYTES", 2**20)
    with pytest.raises(DataError, match="past TFRecord's limit"):
        write(tmp_path, "a", (column_of("bytes"),), {"x": [bytes(2**21)]})
