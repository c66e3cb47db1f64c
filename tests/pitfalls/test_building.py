"""Merging datasets, sizes without a unit, and transforms that crash, hang or leak."""

import re
import subprocess
import sys
import time

import numpy as np
import pytest

from shardstream import BuildError, SchemaError, Shuffle, TransformError, UsageError
from tests.inspection.commands import text
from tests.pitfalls.helpers import build, built, column, numbers, put, save


def test_datasets_are_merged(tmp_path):
    a, b = numbers(tmp_path / "a", 300, format="tfrecord"), numbers(tmp_path / "b", 200, 300)
    assert "500 records" in text("build", a, b, tmp_path / "out")
    assert column(tmp_path / "out", "n") == list(range(500))
    assert "Nothing to do" in text("build", a, b, tmp_path / "out")
    assert sorted(row["n"] for row in built([a, b], tmp_path / "mixed", shuffle=True, task_size="0.5KB")) == list(
        range(500)
    )
    with pytest.raises(BuildError, match="already added"):
        build(b, tmp_path / "out", "tfrecord", append=True)
    with pytest.warns(UserWarning, match="named more than once"):
        assert build([a, a], tmp_path / "twice").records == 600


def test_merged_columns_are_joined_without_loss(tmp_path):
    a, b = numbers(tmp_path / "a", 1), build([{"n": 2, "note": "x"}], tmp_path / "b").url
    assert built([a, b], tmp_path / "out") == [{"n": 0, "note": None}, {"n": 2, "note": "x"}]
    other = build([{"n": "text"}], tmp_path / "other").url
    with pytest.raises(SchemaError, match=r"other does not fit.*'n'.*--transform"):
        build([a, other], tmp_path / "bad")
    assert built([a, other], tmp_path / "cast", transform=lambda row: {"n": str(row["n"])}) == [
        {"n": "0"},
        {"n": "text"},
    ]
    with pytest.raises(UsageError, match=r"loose.csv is none.*--append"):
        build([a, save(tmp_path / "loose.csv", [1])], tmp_path / "bad")


def test_a_size_that_was_hardly_meant_as_bytes(tmp_path):
    source = save(tmp_path / "in.jsonl", [1])
    for flag in ("--shard-size", "--task-size"):
        with pytest.warns(UserWarning, match=r"is 256 bytes.*write 256MB"):
            text("build", source, tmp_path / flag, flag, 256)
    with pytest.warns(UserWarning, match="buffer_bytes is 512 bytes"):
        Shuffle(512)
    assert build(source, tmp_path / "meant", shard_size="256B", task_size=2**20).records == 1


CRASHING = """
import ctypes
def record(row):
    return ctypes.string_at(0) if row["n"] == 1500 else row
def batch(rows):
    return ctypes.string_at(0) if 1500 in rows["n"].to_pylist() else rows
"""


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["transform", "batch_transform"])
def test_a_crash_names_the_input(tmp_path, flag):
    name = f"{put(tmp_path / 'crash.py', CRASHING)}:{'record' if flag == 'transform' else 'batch'}"
    with pytest.raises(
        BuildError, match=r"\(in.jsonl, bytes [\d,]+ to [\d,]+\).*crashed \(Segmentation fault\) at"
    ) as caught:
        build(save(tmp_path / "in.jsonl", range(3000)), tmp_path / "out", workers=2, task_size="8KB", **{flag: name})
    lines = [int(line) for line in re.findall(r"in.jsonl, line (\d+)", str(caught.value))]
    assert lines == [1501] if flag == "transform" else lines[0] <= 1501 <= lines[1]


@pytest.mark.slow
def test_a_task_that_hangs_is_named(tmp_path, monkeypatch):
    source, shown = save(tmp_path / "in.parquet", range(1000)), []
    monkeypatch.setattr("warnings.warn", lambda message, **_: shown.append(message))

    def hang_until_named(row):
        deadline = time.monotonic() + 60
        while row["n"] == 960 and not shown and time.monotonic() < deadline:
            time.sleep(0.05)
        return row

    assert build(source, tmp_path / "out", transform=hang_until_named, task_size="2KB").records == 1000
    assert len(shown) == 1 and re.match(
        r"task \d+ \(in.parquet, records \d+ to 1,000\) has shown no progress", shown[0]
    )


LEAKING = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
kept = []
def record(row):
    kept.append(open(__file__))
    return row
"""


def test_a_leak_of_files_is_named_and_no_input_is_skipped_for_it(tmp_path):
    command = ["build", save(tmp_path / "in.jsonl", range(200)), tmp_path / "out", "--workers=1", "--max-errors=500"]
    command += ["--transform", f"{put(tmp_path / 'leak.py', LEAKING)}:record", "--task-size=1MB"]
    done = subprocess.run([sys.executable, "-m", "shardstream_cli", *command], capture_output=True, text=True)
    assert done.returncode == 1 and "out of open files (its limit, `ulimit -n`, is 64)" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("flag", ["transform", "batch_transform"])
def test_running_out_of_memory_is_not_the_fault_of_an_input(tmp_path, flag):
    def leaking(_):
        raise MemoryError

    with pytest.raises(TransformError, match=r"ran out of memory.*need not be at fault"):
        build(save(tmp_path / "in.jsonl", range(9)), tmp_path / "out", max_errors=9, **{flag: leaking})


def test_an_absurd_size_in_one_record_is_its_fault(tmp_path):
    def transform(row):
        return {"n": len(np.zeros(10**15 if row["n"] == 3 else 1))}

    assert (
        build(save(tmp_path / "in.jsonl", range(9)), tmp_path / "out", max_errors=1, transform=transform).skipped == 1
    )


LIMITED = """
import os, resource, sys
import shardstream
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
data = shardstream.ShardedIterableDataset(sys.argv[1], batch_size=50, shuffle=True)
loader = shardstream.StreamLoader(data, output="numpy")
print(sum(len(batch["n"]) for batch in loader))
try:
    while True:
        os.dup(0)
except OSError:
    pass
try:
    shardstream.ShardedIterableDataset(sys.argv[1])
except shardstream.StoreError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["tfrecord", "parquet"])
def test_a_low_limit_on_open_files_works_or_is_named(tmp_path, suffix):
    for number in range(200):
        save(tmp_path / f"{number}.{suffix}", range(5))
    done = subprocess.run(
        [sys.executable, "-c", LIMITED, tmp_path], capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    assert done.stdout.startswith("1000\n") and "`ulimit -n`, is 64" in done.stdout, done.stderr
