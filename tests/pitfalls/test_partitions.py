"""A folder named key=value gives a column, to every kind of file, also when the source is that folder."""

import datetime
import tarfile

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardstream import Files, Mix, ShardedDataset, ShardedIterableDataset, Shuffle, StreamLoader
from tests.inspection.commands import as_json
from tests.pitfalls.helpers import build, built, column, index, plain, put, rows, save

EXPECTED = [{"n": 1, "label": 0}, {"n": 2, "label": 0}, {"n": 3, "label": 1}]


def partitioned(folder, suffix):
    save(folder / "label=0" / f"a.{suffix}", [1, 2])
    save(folder / "label=1" / f"a.{suffix}", [3])
    return folder


@pytest.mark.parametrize("suffix", ["tfrecord", "parquet", "jsonl", "csv", "arrow"])
def test_builds(tmp_path, suffix):
    folder = partitioned(tmp_path / "t", suffix)
    assert built(folder, tmp_path / "all") == built(f"{folder}/*/*.{suffix}", tmp_path / "glob") == EXPECTED
    assert built(folder / "label=1", tmp_path / "one") == EXPECTED[2:]
    assert built(folder, tmp_path / "rows", transform=lambda row: {"sum": row["n"] + row["label"]})[2] == {"sum": 4}
    assert built(folder, tmp_path / "batches", batch_transform=lambda batch: batch) == EXPECTED


@pytest.mark.parametrize("suffix", ["tfrecord", "parquet"])
def test_shards_in_place_and_indexed(tmp_path, suffix):
    folder = partitioned(tmp_path / "t", suffix)
    assert rows(folder) == rows(index(folder, tmp_path / "index")) == EXPECTED
    assert rows(folder / "label=1") == rows(folder / "label=1" / f"a.{suffix}") == EXPECTED[2:]
    assert sorted(rows(folder, shuffle=True), key=str) == EXPECTED
    assert plain(ShardedDataset(folder, columns={"label": "float32"})[2]) == {"label": 1.0}
    index(folder / "label=0")
    moved = (folder / "label=0").rename(tmp_path / "moved")
    assert rows(moved) == built(moved, tmp_path / "copy") == EXPECTED[:2] and as_json("verify", moved)["ok"]


def test_loose_files_text_and_tar(tmp_path):
    for name in ("lang=de/a.txt", "lang=en/b.txt"):
        put(tmp_path / "t" / name, "line\n")
        with tarfile.open(put(tmp_path / "tars" / name.replace("txt", "tar")), "w") as archive:
            archive.add(tmp_path / "t" / name, "a.txt")
    assert column(Files(tmp_path / "t"), "lang") == ["de", "en"]
    assert column(index(tmp_path / "t", tmp_path / "listing", "--files"), "lang") == ["de", "en"]
    for folder, kind in [("t", "files"), ("t", "text"), ("tars", None)]:
        assert [row["lang"] for row in built(tmp_path / folder, tmp_path / str(kind), input_format=kind)] == [
            "de",
            "en",
        ]


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_what_duckdb_writes_is_what_it_reads(tmp_path, format):
    day, name = "date '2024-01-01' + (i % 2)::int", "['a/b', '007', null][1 + i % 3]"
    query = f"select i n, {day} as day, {name} as name from range(12) t(i)"
    duckdb.sql(f"copy ({query}) to '{tmp_path}/t' (format {format}, partition_by (day, name))")
    for number, source in enumerate([tmp_path / "t", tmp_path / "t" / "day=2024-01-02"]):
        expected = duckdb.sql(f"select n, day, name from '{source}/**/*.{format}' order by n").fetchall()
        assert (
            sorted((row["n"], row["day"], row["name"]) for row in built(source, tmp_path / f"out{number}")) == expected
        )
    assert expected[0][1] == datetime.date(2024, 1, 2)


def test_a_records_own_value_and_a_declared_type_count_first(tmp_path):
    save(tmp_path / "own" / "n=9" / "a.jsonl", [1])
    assert built(tmp_path / "own", tmp_path / "a") == [{"n": 1}]
    folder = partitioned(tmp_path / "t", "csv")
    assert [row["label"] for row in built(folder, tmp_path / "b", column_types="label:string")] == ["0", "0", "1"]


@pytest.mark.parametrize(("months", "values"), [(["09", "10"], ["09", "10"]), (["12", "01"], [12, 1])])
def test_partitions_that_are_appended_one_by_one_have_one_type(tmp_path, months, values):
    for month in months:
        build(save(tmp_path / f"month={month}" / "a.jsonl", [1]).parent, tmp_path / "out", append=True)
    assert column(tmp_path / "out", "month") == values
    with pytest.warns(
        UserWarning, match="type of month|column 'day', which the dataset's earlier records lack"
    ) as caught:
        build(save(tmp_path / "day=1" / "a.jsonl", [1]).parent, tmp_path / "out", append=True)
    assert len(caught) == 2


def test_programs_that_did_not_get_the_column_still_work(tmp_path):
    folder, other = partitioned(tmp_path / "t", "parquet"), save(tmp_path / "other.parquet", [4])
    assert sorted(rows(Mix({folder / "label=1": 1, other: 1})), key=str) == [{"n": 3}, {"n": 4}]
    lines = partitioned(tmp_path / "lines", "jsonl")
    for number, transform in enumerate([None, lambda row: row]):
        assert built(lines, tmp_path / f"out{number}", schema="n:int64", transform=transform) == [
            {"n": n} for n in (1, 2, 3)
        ]
    put(tmp_path / "encoded" / "aGk=" / "a.jpg", "picture")
    assert list(rows(Files(tmp_path / "encoded"))[0]) == ["path", "data"]


def test_the_new_column_does_not_change_the_order(tmp_path):
    """Large row groups are mixed by how many fit the buffer, which follows from the number of columns."""
    for number in range(12):
        table = pa.table({"n": pa.array(range(number * 100_000, (number + 1) * 100_000))})
        for folder in ("plain", "day=7"):
            pq.write_table(table, put(tmp_path / folder / f"{number}.parquet"))
    loaders = [
        StreamLoader(ShardedIterableDataset(tmp_path / folder, batch_size=50_000, shuffle=Shuffle("24MB")))
        for folder in ("plain", "day=7")
    ]
    assert all(one["n"].equal(other["n"]) and (other["day"] == 7).all() for one, other in zip(*loaders, strict=True))
    assert loaders[0].state_dict() == loaders[1].state_dict()
