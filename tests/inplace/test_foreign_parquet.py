"""Parquet that other programs wrote, read where it lies."""

import datetime
import json

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardstream.columns.schema import Column, plain_type
from shardstream.columns.values import to_values
from shardstream.datasets.opening import open_catalog
from shardstream.errors import DamagedError, SchemaError
from shardstream.formats import parquet
from tests.parquet.helpers import every_type, exactly, read, types_of
from tests.support.datasets import write_dataset

DAMAGED = {"datapage_v1-corrupt-checksum.parquet": "row group 0.*checksum", "incorrect_map_schema.parquet": "Map keys"}
# DuckDB does not decode Hadoop's framing of LZ4, or Spark's overflowed times. Another test has their values.
NOT_FOR_DUCKDB = ("hadoop_lz4_compressed.parquet", "int96_from_spark.parquet")


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def loosely(value):
    """Python's own values, for comparing with a reader that picks other widths and containers."""
    if isinstance(value, (np.datetime64, np.timedelta64)):
        return value
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist()
    if isinstance(value, dict):
        return {key: loosely(item) for key, item in value.items()}
    return list(map(loosely, value)) if isinstance(value, list) else value


def test_the_corpus_reads_as_duckdb_reads_it(corpus):
    facts = json.loads((corpus / "expected.json").read_text())
    paths = sorted((corpus / "parquet").glob("*.parquet"))
    assert len(paths) >= 19
    for path in paths:
        if path.name in DAMAGED:
            with pytest.raises(DamagedError, match=f"{path.name}.*{DAMAGED[path.name]}"):
                read(path)
            continue
        found = read(path)
        assert {len(values) for values in found.values()} == {facts[f"parquet/{path.name}"]["records"]}, path.name
        assert exactly(read(path, streamed_records=700)) == exactly(found), path.name
        if path.name not in NOT_FOR_DUCKDB:
            table = pa.table(duckdb.read_parquet(str(path)))
            theirs = {f.name: to_values(table[f.name], Column("", plain_type(f.type), (), True)) for f in table.schema}
            assert loosely(found) == loosely(theirs), path.name


def test_corpus_files_that_duckdb_cannot_judge(corpus):
    folder = corpus / "parquet"
    assert exactly(read(folder / NOT_FOR_DUCKDB[0])) == exactly(read(folder / "lz4_raw_compressed.parquet"))
    # As int96_from_spark.md in apache/parquet-testing gives them: the third is in 9999, and the last in 290000.
    micros = [1704141296123456, 1704070800000000, 253402225200000000, 1735599600000000, None, 9089380393200000000]
    times = [None if count is None else np.datetime64(count, "us") for count in micros]
    assert exactly(read(folder / NOT_FOR_DUCKDB[1])["a"]) == exactly(times)


def test_int96_times_are_exact_or_refused(tmp_path):
    far, old = datetime.datetime(9999, 12, 31, 1, 2, 3, 4), datetime.datetime(1, 1, 1, 0, 0, 0, 5)
    path = write(
        tmp_path / "a.parquet", {"t": [far, old], "s": [{"l": [far, None]}, None]}, use_deprecated_int96_timestamps=True
    )
    far, old = np.datetime64(far), np.datetime64(old)
    assert exactly(read(path)) == exactly({"t": [far, old], "s": [{"l": [far, None]}, None]})
    with pytest.raises(SchemaError, match="outside 1677"):
        read(path, {"t": "timestamp[ns]"})
    write(path, {"t": pa.array([-1, 1001], pa.timestamp("ns"))}, use_deprecated_int96_timestamps=True)
    assert exactly(read(path, {"t": "timestamp[ns]"})["t"]) == exactly(list(np.array([-1, 1001], "M8[ns]")))
    with pytest.raises(SchemaError, match=r"timestamp\[ns\]"):
        read(path)


INTS = pa.list_(pa.int32())


@pytest.mark.parametrize(
    ("array", "type_text", "expected"),
    [
        (pa.array([1, 2]), "int64", np.array([1, 2])),
        (pa.array([2**53 + 1, None]), "int64?", [np.int64(2**53 + 1), None]),
        (pa.array([[1], [], None], INTS), "int32[?]?", [np.array([1], "i4"), np.array([], "i4"), None]),
        (pa.array([[1], []], pa.large_list(pa.int32())), "int32[?]", [np.array([1], "i4"), np.array([], "i4")]),
        (pa.array([[1, None], []], INTS), "list<item: int32>", [[1, None], []]),
        (pa.array([[[1], [2, 3]]], pa.list_(INTS)), "list<item: list<item: int32>>", [[[1], [2, 3]]]),
        (pa.array([[1, 2]], pa.list_(pa.int32(), 2)), "int32[2]", np.array([[1, 2]], "i4")),
        (pa.array([[1, None]], pa.list_(pa.int32(), 2)), "list<item: int32>", [[1, None]]),
        (pa.array([[[1, 2]]], pa.list_(pa.list_(pa.int8(), 2))), "int8[?,2]", [np.array([[1, 2]], "i1")]),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(x := np.arange(12).reshape(2, 2, 3)), "int64[2,3]", x),
        (pa.array(["a", None, "a"]).dictionary_encode(), "string?", ["a", None, "a"]),
        (pa.array(["a"], pa.large_string()), "string", ["a"]),
        (pa.array([b"ab"], pa.binary(2)), "bytes", [b"ab"]),
        (pa.array([b"u" * 16], pa.uuid()), "bytes", [b"u" * 16]),
        (pa.array([[("k", 1)]], pa.map_(pa.large_string(), pa.int8())), "map<string, int8>", [[("k", 1)]]),
        (pa.array([{"a": None}, {"a": 1}]), "struct<a: int64>", [{"a": None}, {"a": 1}]),
    ],
)
def test_types_are_what_the_footer_proves(tmp_path, array, type_text, expected):
    path = write(tmp_path / "a.parquet", {"a.b": array, "z": np.arange(len(array))})
    assert types_of(path)["a.b"] == type_text
    assert exactly(read(path, ["a.b"])["a.b"]) == exactly(expected)
    assert exactly(read(path, streamed_records=1)["a.b"]) == exactly(expected)


def test_what_a_footer_cannot_tell_is_assumed_until_declared(tmp_path):
    path = tmp_path / "a.parquet"
    duckdb.sql("select * from (values (1, [1], [1]), (2, [], [2, null]), (3, null, [3])) t(n, a, b)").write_parquet(
        str(path)
    )
    assert loosely(read(path)) == {"n": [1, 2, 3], "a": [[1], [], None], "b": [[1], [2, None], [3]]}
    assert exactly(read(path, {"a": "int32[?]?"})["a"]) == exactly([np.array([1], "i4"), np.array([], "i4"), None])
    with pytest.raises(SchemaError, match=r"row group 0: column 'b'.*a null"):
        read(path, {"b": "int32[?]"})


@pytest.mark.parametrize(
    ("text", "decoded"),
    [
        ("repeat('x', 10000)", 40e6),
        ("case i % 4 when 0 then 'a' when 1 then 'z' else repeat('m', 20000) end", 40e6),
        ("'city of ' || i % 50", 4000 * 18),
    ],
)
def test_decoded_sizes_are_honest_without_size_statistics(tmp_path, text, decoded):
    duckdb.sql(f"select {text} as a from range(4000) t(i)").write_parquet(str(tmp_path / "a.parquet"))
    assert open_catalog(tmp_path).manifest.shard(0).decoded["a"] == pytest.approx(decoded, rel=0.2)


def test_files_that_differ_are_joined_without_loss(tmp_path):
    write(tmp_path / "1.parquet", {"n": pa.array([1], pa.int8()), "x": [3], "l": [[1]], "only": ["a"]})
    write(tmp_path / "2.parquet", {"x": [0.5], "n": [2**40], "l": [[None, 2]]})
    write(tmp_path / "3.parquet", {"other": pa.array([], pa.string())})
    assert exactly(read(tmp_path)) == exactly(
        {"n": np.array([1, 2**40]), "x": np.array([3, 0.5]), "l": [[1], [None, 2]], "only": ["a", None]}
    )
    for value in (2**53 + 1, "text"):
        write(tmp_path / "4.parquet", {"x": [value]})
        with pytest.raises(SchemaError, match=r"\d.parquet does not fit.*column 'x'"):
            read(tmp_path)


def test_empty_and_uneven_row_groups(tmp_path):
    table = pa.table({"n": np.arange(1008)})
    with pq.ParquetWriter(tmp_path / "a.parquet", table.schema) as writer:
        for start, stop in [(0, 0), (0, 1), (1, 8), (8, 8), (8, 1008), (1008, 1008)]:
            writer.write_table(table[start:stop])
    catalog = open_catalog(tmp_path)
    shard = catalog.manifest.shard(0)
    assert shard.unit_starts().tolist() == [0, 1, 8, 1008]
    assert read(catalog)["n"].tolist() == list(range(1008))
    batches = parquet.iter_arrow(catalog.data, shard, catalog.manifest.schema, 1, 500)
    assert pa.Table.from_batches(batches)["n"].to_pylist() == list(range(1, 500))


@pytest.mark.parametrize("megabytes", [7, 20, 30])
def test_a_row_group_is_scanned_in_bounded_batches(tmp_path, megabytes):
    numbers = np.arange(megabytes * 2**17 + 1)
    write(tmp_path / "a.parquet", {"n": numbers}, row_group_size=len(numbers), use_dictionary=False, compression="none")
    catalog = open_catalog(tmp_path)
    shard, schema = catalog.manifest.shard(0), catalog.manifest.schema
    batches = list(parquet.iter_arrow(catalog.data, shard, schema, 0, len(numbers)))
    assert max(batch.nbytes for batch in batches) <= 8 * 2**20
    assert np.array_equal(pa.Table.from_batches(batches)["n"].to_numpy(), numbers)


def test_hive_folders_become_columns(tmp_path):
    folders = [
        "year=2023/zip=007/city=S%C3%A3o%20Paulo%2FSP/day=2024-02-29/n=9",
        "year=__HIVE_DEFAULT_PARTITION__/zip=12/city=a=b/day=2024-03-01/n=9/extra=-5",
    ]
    for number, folder in enumerate(folders):
        write(tmp_path / folder / "part=1.parquet", {"n": [number] * 2})
    assert types_of(tmp_path) == {
        "n": "int64",
        "year": "int64?",
        "zip": "string",
        "city": "string",
        "day": "date32[day]",
        "extra": "int64?",
    }
    assert exactly(read(tmp_path, order=[0, 3])) == exactly(
        {
            "n": np.array([0, 1]),
            "year": [np.int64(2023), None],
            "zip": ["007", "12"],
            "city": ["São Paulo/SP", "a=b"],
            "day": [np.datetime64("2024-02-29"), np.datetime64("2024-03-01")],
            "extra": [None, np.int64(-5)],
        }
    )
    assert read(tmp_path, ["zip"], streamed_records=1) == {"zip": ["007", "007", "12", "12"]}


def test_our_note_is_ignored_once_another_tool_rewrites_the_file(tmp_path):
    schema, batch, _ = every_type(["vector"])
    write_dataset(tmp_path / "ours", "parquet", [[batch]], schema)
    note = pq.read_metadata(tmp_path / "ours" / "part-00000.parquet").metadata[b"shardstream"]
    table = pa.table({"vector": [[1, 2, 3], None]}).replace_schema_metadata({b"shardstream": note})
    pq.write_table(table, tmp_path / "a.parquet")
    assert loosely(read(tmp_path / "a.parquet")) == {"vector": [[1, 2, 3], None]}


def test_repeated_names_and_bad_text_are_named(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table([[1], [2]], names=["a", "a"]), path)
    with pytest.raises(SchemaError, match="two columns named 'a'"):
        read(path)
    write(path, {"a": pa.array([b"\xff"]).view(pa.string())})
    with pytest.raises(SchemaError, match=r"a.parquet, row group 0: column 'a'.*UTF-8"):
        read(path)
    assert read(path, {"a": "bytes"}) == {"a": [b"\xff"]}
