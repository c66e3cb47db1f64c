"""Odd data and slips on the command line."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.inspection.commands import as_json, run, text
from tests.tfrecord.wire import example, floats, frames, ints


def test_a_page_never_replaces_a_shard(tmp_path):
    for name in "ab":
        pq.write_table(pa.table({"x": [1]}), tmp_path / f"{name}.parquet")
    before = (tmp_path / "a.parquet").read_bytes()
    assert "would overwrite" in text("inspect", "--html", tmp_path / "a.parquet", tmp_path / "b.parquet", code=2)
    assert (tmp_path / "a.parquet").read_bytes() == before
    for _ in range(2):
        run("inspect", tmp_path / "b.parquet", "--html", tmp_path / "page")


def test_long_durations_are_whole_in_json_and_one_item_is_singular(tmp_path):
    pq.write_table(pa.table({"took": np.array([2**62], "m8[ns]"), "grade": ["a"]}), tmp_path / "a.parquet")
    assert as_json("inspect", tmp_path, "--head", 1)["head"][0]["values"]["took"] == f"{2**62} nanoseconds"
    assert "1 character " in text("inspect", tmp_path).replace(";", " ")


def test_a_missing_checkpoint_is_named(tmp_path):
    assert "absent.json: the checkpoint cannot be read" in text(
        "inspect", tmp_path, "--checkpoint", "absent.json", code=1
    )


def test_a_feature_of_two_kinds_hides_nothing_else(tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    payloads = [example({"x": ints(1), "y": ints(2)}), example({"x": floats(1), "y": ints(3)})]
    (data / "a.tfrecord").write_bytes(frames(payloads))
    for _ in ("in place", "indexed"):
        found = as_json("inspect", data, "--head", 1, "--html", tmp_path / "page.html")
        assert (found["columns"], found["head"][0]["values"]) == ({"x": "mixed", "y": "int64"}, {"y": 2})
        assert found["advice"][0]["topic"] == "mixed-kinds"
        assert as_json("verify", data)["ok"]
        assert "one type" in text("build", data, tmp_path / _, "--format", "parquet", "--workers", 1, code=1)
        run("index", data)


def test_a_shard_added_to_an_indexed_folder_is_told_how_to_join(tmp_path):
    pq.write_table(pa.table({"x": [1]}), tmp_path / "a.parquet")
    run("index", tmp_path)
    shutil.copy(tmp_path / "a.parquet", tmp_path / "b.parquet")
    assert "`shardstream index` has run again" in text("verify", tmp_path)
