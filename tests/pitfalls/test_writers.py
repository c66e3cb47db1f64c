"""What other libraries write comes back as those libraries read it."""

import json
import pickle
import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import shardstream
from shardstream import DataError, SchemaError, ShardedIterableDataset, ShardWriter, Shuffle, StreamLoader, decode
from tests.inspection.commands import as_json, text
from tests.pitfalls.helpers import build, built, column, index, plain, put, rows
from tests.support.ray_cluster import ray_cluster  # noqa: F401

TENSORS = np.arange(60).reshape(5, 2, 2, 3)
BIG = 2**53 + 1


def every_way(table, tmp_path):
    """The records of a table, as Parquet in place, indexed and built, as an Arrow file, and from memory."""
    pq.write_table(table, put(tmp_path / "files" / "a.parquet"), row_group_size=2)
    feather.write_feather(table, tmp_path / "a.feather", chunksize=2)
    yield rows(tmp_path / "files")
    yield built(tmp_path / "files", tmp_path / "from-parquet")
    yield rows(index(tmp_path / "files", tmp_path / "index"))
    yield built(tmp_path / "a.feather", tmp_path / "from-arrow", format="tfrecord")
    yield built(table, tmp_path / "from-memory")
    yield built(table, tmp_path / "transformed", transform=lambda row: row)
    with ShardWriter(tmp_path / "written") as writer:
        writer.write(table)
    yield rows(tmp_path / "written")


def marked(array, name, parameters):
    field = pa.field("t", array.type, metadata={"ARROW:extension:name": name, "ARROW:extension:metadata": parameters})
    return pa.Table.from_arrays([array], schema=pa.schema([field]))


def flat(tensors):
    return pa.array(
        [None if tensor is None else tensor.ravel().tolist() for tensor in tensors], pa.large_list(pa.int64())
    )


def run_without_ray(code):
    """Once Ray is imported, pyarrow gives its types to Ray's classes."""
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_rays_tensors_have_their_shape(tmp_path):
    tensors = [*TENSORS[:4], None]
    for found in every_way(marked(flat(tensors), "ray.data.arrow_tensor_v2", "[2, 2, 3]"), tmp_path):
        assert [row["t"] for row in found] == plain(tensors)


@pytest.mark.slow
def test_a_pickled_shape_is_read_without_unpickling(tmp_path):
    pq.write_table(marked(flat(TENSORS), "ray.data.arrow_tensor_v2", pickle.dumps((2, 2, 3))), tmp_path / "a.parquet")
    pq.write_table(marked(flat(TENSORS), "ray.data.arrow_tensor_v2", pickle.dumps(print)), tmp_path / "b.parquet")
    code = f"""
import shardstream
print(shardstream.ShardedDataset({str(tmp_path / "a.parquet")!r})[0]["t"].shape)
try: shardstream.ShardedDataset({str(tmp_path / "b.parquet")!r})
except shardstream.SchemaError as error: print(error)
"""
    shape, error = run_without_ray(code).splitlines()
    assert shape == "(2, 2, 3)" and "column 't' cannot be read" in error and "give no shape" in error


@pytest.mark.slow
def test_what_ray_data_writes_is_what_it_reads(tmp_path, ray_cluster):  # noqa: F811
    import ray

    ray.init(ray_cluster.address)
    try:
        items = [{"n": n, "fixed": TENSORS[n], "varying": np.full((n + 1, 2), n / 2)} for n in range(5)]
        ray.data.from_items(items, override_num_blocks=1).write_parquet(str(tmp_path / "ray"))
        expected = plain(ray.data.read_parquet(str(tmp_path / "ray")).take_all())
    finally:
        ray.shutdown()
    assert rows(tmp_path / "ray") == built(tmp_path / "ray", tmp_path / "out") == expected == plain(items)
    code = f"""
import json, shardstream
print(json.dumps([[r["fixed"].shape, r["varying"].shape] for r in shardstream.ShardedDataset("{tmp_path}/ray")]))
"""
    assert json.loads(run_without_ray(code)) == [[[2, 2, 3], [n + 1, 2]] for n in range(5)]


def test_arrows_own_extensions_are_what_pyarrow_reads(tmp_path):
    storage = pa.FixedSizeListArray.from_arrays(TENSORS.ravel(), 12)
    permuted = pa.ExtensionArray.from_storage(
        pa.fixed_shape_tensor(pa.int64(), [2, 2, 3], permutation=[2, 0, 1]), storage
    )
    straight = pa.FixedShapeTensorArray.from_numpy_ndarray(TENSORS)
    flags = pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 1, 2, 0, -1], pa.int8()))
    table = pa.table({"permuted": permuted, "flag": flags, "inside": pa.StructArray.from_arrays([straight], ["t"])})
    for found in every_way(table, tmp_path):
        assert [row["permuted"] for row in found] == TENSORS.transpose(0, 3, 1, 2).tolist()
        assert [repr(row["flag"]) for row in found] == list(map(repr, flags.to_pylist()))
        assert [row["inside"]["t"] for row in found] == TENSORS.tolist()


def test_tensors_that_state_their_own_shapes(tmp_path):
    tensors = [np.arange(2 * n).reshape(n, 2) for n in (1, 3, 2)]
    shapes = pa.array([tensor.shape for tensor in tensors], pa.list_(pa.int32(), 2))
    storage = pa.StructArray.from_arrays([flat(tensors).cast(pa.list_(pa.int64())), shapes], ["data", "shape"])
    for found in every_way(marked(storage, "arrow.variable_shape_tensor", '{"permutation": [1, 0]}'), tmp_path):
        assert [row["t"] for row in found] == [tensor.T.tolist() for tensor in tensors]


def test_values_that_do_not_fill_their_shape_raise(tmp_path):
    pq.write_table(marked(flat(TENSORS), "ray.data.arrow_tensor_v2", "[5, 5]"), tmp_path / "a.parquet")
    with pytest.raises(DataError, match=r"a.parquet.*'t' holds 12 values for a tensor of shape \[5, 5\]"):
        rows(tmp_path / "a.parquet")


def test_an_index_that_pandas_keeps_as_a_range(tmp_path):
    frame = pd.DataFrame({"v": range(5)}, pd.RangeIndex(100, 110, 2, name="uid"))
    ways = every_way(pa.Table.from_pandas(frame), tmp_path)
    for found in [*islice(ways, 4), built(frame, tmp_path / "frame")]:
        assert found == frame.reset_index().to_dict("records")
    for _ in range(3):  # in memory, the table may have been sorted since
        with pytest.warns(UserWarning, match=r"index 'uid' is no column.*preserve_index=True"):
            assert next(ways) == frame.to_dict("records")


def test_files_with_and_without_a_stored_index(tmp_path):
    for name, ids in {"a": [100, 101, 102], "b": [7, 3, 9], "c": range(5000, 0, -1)}.items():
        pd.DataFrame({"uid": ids, "v": ids}).set_index("uid").to_parquet(tmp_path / f"{name}.parquet")
    expected = pd.concat([pd.read_parquet(tmp_path / f"{name}.parquet") for name in "abc"]).reset_index()
    assert rows(tmp_path) == expected.to_dict("records")
    streamed = ShardedIterableDataset(tmp_path, batch_size=100, shuffle=Shuffle("8KB"))
    assert all(batch["uid"].equal(batch["v"]) for batch in StreamLoader(streamed))


def test_a_type_whose_meaning_is_lost_warns_when_it_is_chosen(tmp_path):
    frame = pd.DataFrame({"n": [1], "month": pd.period_range("2020-01", periods=1, freq="M")})
    frame.to_parquet(tmp_path / "a.parquet")
    duckdb.sql(f"copy (select 1 n, interval 3 day as month) to '{tmp_path}/b.parquet'")
    for number, source in enumerate([tmp_path / "a.parquet", tmp_path / "b.parquet", frame]):
        with pytest.warns(UserWarning, match=r"'month' was written as (pandas.period|Parquet's INTERVAL)"):
            build(source, tmp_path / f"out{number}")
        if source is not frame:
            with pytest.warns(UserWarning, match="'month' was written as"):
                rows(source)
            assert rows(source, columns=["n"]) == [{"n": 1}]


@pytest.fixture
def frame():
    columns = {"id": [BIG, None, 3], "x": [0.5, 1.0, 2.0], "text": ["a" * 40, None, ""], "tags": [["a"], [], None]}
    return pl.DataFrame(columns | {"kind": pl.Series(["a", "b", "a"], dtype=pl.Categorical), "point": [{"s": "a"}] * 3})


def test_frames_keep_their_columns(frame, tmp_path):
    expected = frame.to_dicts()
    assert built(frame, tmp_path / "source") == expected
    assert build(frame.clone(), tmp_path / "source").state == "unchanged"
    assert built(duckdb.sql("select * from frame"), tmp_path / "duckdb") == expected
    assert built(frame.to_arrow().to_reader(2), tmp_path / "stream") == expected
    assert built([{"n": 1}], tmp_path / "record", transform=lambda _: frame) == expected
    assert built([{"n": 1}], tmp_path / "batch", batch_transform=lambda _: frame) == expected
    assert built([{"n": 1}], tmp_path / "series", batch_transform=lambda _: frame.to_dict()) == expected
    with ShardWriter(tmp_path / "writer") as writer:
        writer.write(frame)
    assert rows(tmp_path / "writer") == expected


def test_frames_that_cannot_be_read_say_why(frame, tmp_path):
    with pytest.raises(SchemaError, match="'big' holds 128-bit"):
        build(frame.with_columns(big=pl.lit(1, pl.Int128)), tmp_path / "out")
    with pytest.raises(SchemaError, match="'o' holds Python objects"):
        build(pl.DataFrame({"o": pl.Series([object()], dtype=pl.Object)}), tmp_path / "out")
    with pytest.raises(SchemaError, match="DataFrame with columns of several types"):
        build([frame.select("id", "x")] * 2, tmp_path / "out")
    with pytest.raises(shardstream.UsageError, match=r"collect\(\)"):
        build(frame.lazy(), tmp_path / "out")


@pytest.mark.parametrize("write", ["write_ipc", "write_ipc_stream"])
def test_arrow_files_from_polars(frame, tmp_path, write):
    getattr(frame, write)(tmp_path / "a.arrow", compression="zstd")
    assert built(tmp_path / "a.arrow", tmp_path / "out") == frame.to_dicts()
    getattr(frame.with_columns(big=pl.lit(1, pl.Int128)), write)(tmp_path / "wide.arrow")
    with pytest.raises(SchemaError, match=r"wide.arrow: column 'big' holds 128-bit"):
        build(tmp_path / "wide.arrow", tmp_path / "wide")


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("coded", [False, True])
def test_arrow_files_are_cut_between_batches(tmp_path, new, coded):
    names = pa.array([str(n % 7) for n in range(3000)])
    table = pa.table({"n": range(3000), "name": names.dictionary_encode() if coded else names})
    with new(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table, 100)
    assert build(tmp_path / "a.arrow", tmp_path / "out", task_size="4KB").tasks > 4
    assert rows(tmp_path / "out") == table.to_pylist()
    assert (
        sorted(built(tmp_path / "a.arrow", tmp_path / "mixed", shuffle=True, task_size="4KB"), key=lambda row: row["n"])
        == table.to_pylist()
    )
    put(tmp_path / "cut.arrow", (tmp_path / "a.arrow").read_bytes()[:20_001])
    with pytest.raises(DataError, match=r"cut.arrow.*cut short"):
        build(tmp_path / "cut.arrow", tmp_path / "cut")


@pytest.mark.slow
def test_a_folder_from_save_to_disk(tmp_path):
    import datasets

    data = datasets.Dataset.from_dict(
        {"id": [BIG + n for n in range(50)], "tokens": [[n] * (n % 3) for n in range(50)]}
    )
    data.save_to_disk(tmp_path / "saved", num_shards=2)
    assert built(tmp_path / "saved", tmp_path / "out") == datasets.load_from_disk(tmp_path / "saved").to_list()
    with pytest.raises(DataError, match="shardstream build"):
        rows(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"id": 0}).shuffle(0)
    for number, source in enumerate([tmp_path / "saved", f"{tmp_path}/saved/*.arrow"]):
        with pytest.warns(UserWarning, match="caches of Hugging Face"):
            assert built(source, tmp_path / f"out{number}") == data.to_list()
    shutil.copytree(tmp_path / "saved", tmp_path / "cached", ignore=shutil.ignore_patterns("state.json"))
    with pytest.warns(UserWarning, match="caches of Hugging Face"):
        assert built(tmp_path / "cached", tmp_path / "from-cache") == data.to_list()
    (tmp_path / "saved" / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(DataError, match=r"data-00001-of-00002.arrow is missing"):
        build(tmp_path / "saved", tmp_path / "part")


def test_a_dict_is_one_record_and_write_batch_takes_columns(tmp_path):
    with ShardWriter(tmp_path / "out") as writer:
        writer.write({"a": [1, 2], "b": [0.5]})
        writer.write_batch({"a": np.array([[3, 4], [5, BIG]]), "b": [[1.5], []]})
        for wrong, message in [
            ({"a": [1], "b": []}, "different lengths"),
            ({"a": 1}, "one value"),
            ([{"a": 1}], "not a list"),
        ]:
            with pytest.raises(SchemaError, match=message):
                writer.write_batch(wrong)
    assert rows(tmp_path / "out") == [{"a": [1, 2], "b": [0.5]}, {"a": [3, 4], "b": [1.5]}, {"a": [5, BIG], "b": []}]


def test_the_columns_of_pandas_keep_their_values(tmp_path):
    ids, when = pd.array([BIG, None], dtype="Int64"), pd.date_range("2024-01-01", periods=2, tz="Asia/Tokyo")
    with ShardWriter(tmp_path / "out", "parquet") as writer:
        writer.write_batch({"a": ids, "b": pd.Categorical(ids), "when": when, "x": pd.Series(list(TENSORS[:2]))})
        for wrong in (pd.Series([1, "a"]), {1, 2}, pd.DataFrame({"a": [1]})):
            with pytest.raises(SchemaError, match="column 'a'"):
                writer.write_batch({"a": wrong})
    table = pq.read_table(tmp_path / "out").to_pydict()
    assert table["a"] == table["b"] == [BIG, None] and table["when"] == list(when)
    assert column(tmp_path / "out", "x") == TENSORS[:2].tolist()


def test_a_column_of_128_bit_integers_matters_only_when_chosen(tmp_path):
    frame = pl.DataFrame(
        {
            "big": pl.Series([2**70] * 4, dtype=pl.Int128),
            "x": TENSORS[:4],
            "in": pl.Series([[1]] * 4, dtype=pl.List(pl.Int128)),
        }
    )
    frame.write_parquet(put(tmp_path / "files" / "a.parquet"), row_group_size=2)
    for source in (tmp_path / "files", index(tmp_path / "files", tmp_path / "index")):
        assert column(source, "x", columns=["x"]) == frame["x"].to_list()
        for columns, name in [(None, "big"), (["x", "in"], "in")]:
            with pytest.raises(SchemaError, match=f"column '{name}' cannot be read.*a.parquet.*128-bit.*columns="):
                rows(source, columns=columns)
        assert as_json("verify", source)["ok"]
        assert as_json("inspect", source)["columns"] == {"big": "unsupported", "x": "int64[2,2,3]", "in": "unsupported"}
        with pytest.raises(SchemaError, match=r"column 'big' cannot be read.*--schema"):
            build(source, tmp_path / "all")
        assert (
            built(source, tmp_path / f"from-{Path(source).name}", schema="x:int64[2,2,3]")
            == frame.select("x").to_dicts()
        )


def test_a_column_that_the_files_disagree_on_matters_only_when_chosen(tmp_path):
    pq.write_table(pa.table({"n": [1], "id": [7]}), put(tmp_path / "files" / "a.parquet"))
    pq.write_table(pa.table({"n": [2], "id": ["A-8"]}), tmp_path / "files" / "b.parquet")
    assert rows(tmp_path / "files", columns=["n"]) == [{"n": 1}, {"n": 2}]
    with pytest.raises(SchemaError, match=r"column 'id' cannot be read: b.parquet does not fit.*--transform"):
        rows(tmp_path / "files")
    assert built(tmp_path / "files", tmp_path / "out", transform=lambda row: {"id": str(row["id"])}) == [
        {"id": "7"},
        {"id": "A-8"},
    ]


def test_nulls_that_the_footer_does_not_prove_are_not_claimed(tmp_path):
    path = tmp_path / "a.parquet"
    duckdb.sql(f"copy (select range(i % 3) ids, nullif(i, 0) n from range(6) t(i)) to '{path}'")
    shown = text("inspect", path, "--sample", 0)
    assert "int64>? maybe" in shown and "int64? some" in shown
    (batch,) = StreamLoader(ShardedIterableDataset(path, batch_size=6, columns={"ids": decode.Jagged()}))
    assert batch["ids"]["offsets"].diff().tolist() == [
        len(ids) for (ids,) in duckdb.sql(f"select ids from '{path}'").fetchall()
    ]


def test_shards_of_one_size_are_in_one_bin(tmp_path):
    for number in range(4):
        pq.write_table(pa.table({"b": [bytes(200_000 + number)]}), tmp_path / f"{number}.parquet", compression=None)
    sizes = text("inspect", tmp_path).partition("Shard sizes")[2].partition("Advice")[0].split()
    assert sizes[1:3] == ["KB", "4"] and len(sizes) == 4
