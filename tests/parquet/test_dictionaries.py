"""Strings that are read as codes, and row groups that are read in bands, give the values that pyarrow does."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardstream import DamagedError, SchemaError, ShardedIterableDataset, Shuffle, StreamLoader

BUFFERS = ["256MB", 300_000]  # the second streams the row groups


def read(path, buffer, output="arrow", **settings):
    data = ShardedIterableDataset(path, batch_size=999, shuffle=Shuffle(buffer), with_ids=True, **settings)
    batches = [pa.table(batch) for batch in StreamLoader(data, output=output)]
    return pa.concat_tables(batches).sort_by("__id__").drop_columns(["__id__", "__pad__"]).to_pydict()


def patched(tmp_path, old, new):
    path = tmp_path / "a.parquet"
    table = pa.table({"word": ["aaa", "bbb", "ccc", "ddd", "ddd"] * 2000})
    pq.write_table(table, path, compression="none", write_statistics=False)
    assert path.read_bytes().count(old) == 1
    path.write_bytes(path.read_bytes().replace(old, new))
    return path


@pytest.mark.parametrize("buffer", BUFFERS)
@pytest.mark.parametrize("output", ["arrow", "numpy"])
def test_coded_and_plain_row_groups_in_one_window(tmp_path, buffer, output):
    chance, tables = random.Random(0), []
    for number, (rows, distinct) in enumerate([(9000, 5), (40, 40), (3000, 900), (5000, 10**6)]):
        words = [None if chance.random() < 0.1 else f"é{chance.randrange(distinct)}" for _ in range(rows)]
        columns = {"word": words, "category": pa.array(words).dictionary_encode(), "raw": pa.array(words, pa.binary())}
        tables.append(pa.table(columns | {"same": ["x"] * rows, "n": range(rows)}))
        # The last file's dictionary fills up, and plain pages follow it.
        pq.write_table(tables[-1], tmp_path / f"{number}.parquet", dictionary_pagesize_limit=20_000)
    assert read(tmp_path, buffer, output) == pa.concat_tables(tables).to_pydict()


@pytest.mark.parametrize("buffer", BUFFERS)
def test_a_dictionary_that_repeats_a_value(tmp_path, buffer):
    assert read(patched(tmp_path, b"bbb", b"aaa"), buffer)["word"] == ["aaa", "aaa", "ccc", "ddd", "ddd"] * 2000


@pytest.mark.parametrize("buffer", BUFFERS)
def test_a_dictionary_that_is_not_text_or_is_too_short(tmp_path, buffer):
    path = patched(tmp_path, b"bbb", b"b\xffb")
    with pytest.raises(SchemaError, match="not UTF-8"):
        read(path, buffer)
    assert read(path, buffer, columns={"word": "bytes"})["word"][:2] == [b"aaa", b"b\xffb"]
    with pytest.raises(DamagedError, match="row group 0"):
        read(patched(tmp_path, b"\x4c\x15\x08", b"\x4c\x15\x06"), buffer)  # its header counts 3 values, not 4


def test_plain_pages_cannot_hide_an_unknown_writers_repeated_value(tmp_path):
    path, chunks = tmp_path / "a.parquet", [["aaa", "bbb", "ccc"] * 1000, ["ddd"]]
    words = pa.chunked_array([pa.array(chunk).dictionary_encode() for chunk in chunks])
    pq.write_table(pa.table({"word": words}), path, compression="none", write_statistics=False, store_schema=False)
    path.write_bytes(path.read_bytes().replace(b"bbb", b"aaa").replace(b"parquet-cpp", b"some-writer"))
    assert read(path, "256MB")["word"] == ["aaa", "aaa", "ccc"] * 1000 + ["ddd"]


@pytest.mark.parametrize("buffer", BUFFERS)
def test_a_value_that_no_record_has_need_not_fit(tmp_path, buffer):
    words = pa.DictionaryArray.from_arrays([0, 1] * 5000, [b"a", b"b", b"\xff"])
    pq.write_table(pa.table({"word": words}), tmp_path / "a.parquet")
    assert read(tmp_path, buffer, columns={"word": "string"})["word"] == ["a", "b"] * 5000
