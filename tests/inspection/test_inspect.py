import base64
import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardstream.tools.inspection import sampling
from shardstream.tools.inspection.statistics import spread
from tests.inspection.commands import ESCAPES, MARKUP, as_json, option_flags, run, text, write
from tests.support.datasets import numbered
from tests.tfrecord.wire import frames

FORMATS = pytest.mark.parametrize("format", ["tfrecord", "parquet"])


def varied(count=100):
    for n in range(count):
        yield {
            "n": 2**60 + n,
            "x": [float("nan"), float("inf"), 1.0, 3.0][n % 4],
            "word": None if n % 10 == 0 else "ab"[n % 2] * (1 + n % 2),
            "blob": bytes([n % 256, 0xFF, 0]),
            "tokens": np.arange(n % 5, dtype=np.int32),
            "flag": n % 4 == 0,
        }


@FORMATS
def test_facts_statistics_and_records(tmp_path, format):
    found = as_json("inspect", write(tmp_path, varied(), format), "--head", 2, "--record", 99, "--sample", 100)
    sizes = [path.stat().st_size for path in tmp_path.glob(f"*.{format}")]
    assert (found["format"], found["records"], found["bytes"], found["shards"]) == (format, 100, sum(sizes), len(sizes))
    types = {"n": "int64", "x": "float64", "word": "string?", "blob": "bytes", "tokens": "int32[?]", "flag": "bool"}
    assert found["columns"] == types
    assert found["sample"]["whole"]
    n, x, word, _, tokens, flag = found["statistics"].values()
    assert (n["values"]["min"], n["values"]["max"], n["distinct"]) == (2**60, 2**60 + 99, 100)
    assert (x["nans"], x["infinities"], x["values"]["mean"], x["values"]["std"]) == (25, 25, 2.0, 1.0)
    assert (word["nulls"], word["common"]) == (10, [["bb", 50], ["a", 40]])
    assert [bin["count"] for bin in tokens["lengths"]["histogram"]] == [20] * 5
    assert flag["values"]["mean"] == 0.25
    first, second = (record["values"] for record in found["head"])
    assert (first["x"], first["word"], second["x"], second["tokens"]) == ("NaN", None, "Infinity", [0])
    assert base64.b64decode(found["chosen"][0]["values"]["blob"]["base64"]) == b"\x63\xff\x00"


def test_the_terminal_report_fits_80_columns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("data", varied(3000), "tfrecord", shard_size="64KB")
    output = run("inspect", "data", "--head", 1).stdout
    assert max(map(len, output.splitlines())) <= 80
    for expected in ("records  3,000", "Shard sizes", "█", "Versions", "sampled at", "% true", "Record 0"):
        assert expected in output


def test_any_store(bucket):
    write(bucket.url, varied(), storage_options=bucket.options)
    found = as_json("inspect", bucket.url, "--head", 1, *option_flags(bucket.options))
    assert (found["records"], found["head"][0]["values"]["n"]) == (100, 2**60)
    assert "testsecret" not in json.dumps(found)
    assert as_json("verify", bucket.url, *option_flags(bucket.options))["ok"]


def test_a_file_a_glob_a_list_and_loose_files(tmp_path):
    for name, count in (("a", 3), ("b", 4), ("c", 5)):
        pq.write_table(pa.table({"n": range(count)}), tmp_path / f"{name}.parquet")
    sources = [[tmp_path / "a.parquet"], [tmp_path / "[ab].parquet"], [tmp_path / "c.parquet", tmp_path / "a.parquet"]]
    assert [as_json("inspect", *source)["records"] for source in [*sources, [tmp_path]]] == [3, 7, 8, 12]
    assert as_json("inspect", tmp_path, "--files", "--head", 1)["head"][0]["values"]["path"] == "a.parquet"


def test_every_corpus_file_is_shown_or_refused_by_name(corpus, tmp_path):
    rows = [line.split("\t") for line in (corpus / "SOURCES.tsv").read_text().splitlines()[1:]]
    unreadable = ("corrupt-checksum", "incorrect_map", "_only/")
    for name, *_, count, _ in rows:
        words = "inspect", corpus / name, "--head", 2, "--html", tmp_path / "page.html"
        if any(part in name for part in unreadable):
            assert name.rpartition("/")[2] in run(*words, code=1).stderr
        else:
            assert as_json(*words)["records"] == int(count), name
            assert "Columns" in run(*words).stdout


def test_records_that_are_not_examples_are_shown_as_bytes(tmp_path):
    (tmp_path / "raw.tfrecord").write_bytes(frames([b"first", b"second"]))
    shown = text("inspect", tmp_path, "--head", 2)
    assert "__record__ b'second'" in shown
    assert "columns={'__record__': 'byte'}" in shown


@FORMATS
def test_sampling_is_spread_out_and_bounded(tmp_path, serve, monkeypatch, format):
    monkeypatch.setattr(sampling, "MAX_FETCHED_BYTES", 2**19)
    numbered(tmp_path, [2000] * 4, format, filler_bytes=1000)
    server = serve(tmp_path)
    found = as_json("inspect", server.url, "--sample", 200)
    assert not found["sample"]["whole"] and found["sample"]["shards"] == 4
    assert found["statistics"]["n"]["values"]["mean"] == pytest.approx(4000, rel=0.1)
    assert server.bytes_sent < found["bytes"] / 4


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.int8, np.float16, np.float32, np.float64])
def test_statistics_of_extreme_numbers(dtype):
    limits = np.finfo(dtype) if np.dtype(dtype).kind == "f" else np.iinfo(dtype)
    found = spread(np.array([limits.min, limits.max, limits.max, 1], dtype))
    assert (found.min, found.max) == (limits.min, limits.max)
    assert np.isfinite([found.mean, found.std]).all()
    assert sum(bin.count for bin in found.histogram) == 4 and found.histogram[-1].count == 2


def test_versions_skipped_inputs_and_an_unfinished_append(tmp_path):
    for name, lines in (("a", '{"n": 1}\n{"n": 2}\nbroken\n'), ("b", '{"n": 3}\n'), ("c", "broken\n")):
        (tmp_path / f"{name}.jsonl").write_text(lines)
    out = tmp_path / "out"
    run("build", tmp_path / "a.jsonl", out, "--max-errors", 1, "--workers", 1)
    run("build", tmp_path / "b.jsonl", out, "--append", "--workers", 1)
    found = as_json("inspect", out)
    assert [(entry["kind"], entry["records"]) for entry in found["history"]] == [("build", 2), ("append", 1)]
    assert "line 3" in found["skipped"][0]["input"]
    shown = text("inspect", out, "--version", 1)
    assert "records 2 " in shown and "version 1 of 2" in shown and "Skipped inputs: 1" in shown
    assert "newest version is 2" in text("inspect", out, "--version", 3, code=1)
    run("build", tmp_path / "c.jsonl", out, "--append", "--workers", 1, code=1)
    assert "Unfinished append" in text("inspect", out)


def test_an_unfinished_build_shows_its_tasks(tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(6):
        (tmp_path / "in" / f"{number}.jsonl").write_text('{"n": 1}\n' * 200 + "broken\n" * (number == 2))
    run("build", tmp_path / "in", tmp_path / "out", "--workers", 1, "--task-size", "2KB", code=1)
    found = as_json("inspect", tmp_path / "out")
    (status,) = found["unfinished"]
    assert found["records"] == 0 and found["version"] is None
    assert status["done"] and status["missing"] and "2.jsonl" in status["failed"][0]["error"]
    counts = f"{len(status['done'])} done, {len(status['missing'])} missing, 1 failed"
    assert counts in text("inspect", tmp_path / "out", "--html", tmp_path / "page.html")
    assert counts in (tmp_path / "page.html").read_text()
    assert "has not finished" in text("inspect", tmp_path / "out", "--record", 0, code=1)


def test_damage_leaves_the_manifests_facts_and_exits_1(tmp_path):
    numbered(tmp_path, [50, 50])
    (tmp_path / "part-00001.tfrecord").unlink()
    result = run("inspect", tmp_path, code=1)
    assert "records  100" in result.stdout
    assert "part-00001.tfrecord: the shard is missing" in result.stderr


def test_escapes_stay_text_in_the_terminal(tmp_path):
    hostile = f"{MARKUP}{ESCAPES}\nFORGED"
    folder = tmp_path / f"[red]{ESCAPES}\nFORGED"
    folder.mkdir()
    table = pa.table({hostile: [hostile] * 4, "nested": [{hostile: hostile.encode()}] * 4})
    pq.write_table(table, folder / f"{ESCAPES}\nFORGED.parquet")
    for words in (["--head", 1], ["--record", 0], ["--batch-size", 2, "--step", 0], ["--json", "--head", 1]):
        output = run("inspect", folder, *words).stdout
        assert not set(output) & set("\x1b\x07\x9b\u202e\r") and "\nFORGED" not in output
    assert "[bold red]\\x1b[2J" in text("inspect", folder, "--record", 0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--record", 10], "Ids run from 0 to 9"),
        (["--record", -1], "Ids run from 0 to 9"),
        (["--world-size", 2], "needs --batch-size"),
        (["--batch-size", 0], "--batch-size must be"),
        (["--batch-size", 2, "--world-size", 10**9], "the limits are"),
        (["--batch-size", 2, "--step", 5], "steps run from 0 to 4"),
        (["--batch-size", 2, "--step", 0, "--rank", 1], "no rank 1"),
        (["--batch-size", 2, "--rank", 0], "Add --step"),
        (["--batch-size", 2, "--buffer-bytes", "1MB"], "Add --shuffle"),
        (["--batch-size", 2, "--drop-last", "--no-even"], "Choose one"),
        (["--batch-size", 11, "--drop-last"], "leaves no batch"),
    ],
)
def test_bad_usage_exits_2(tmp_path, words, message):
    assert message in text("inspect", numbered(tmp_path, [10]), *words, code=2)


def test_a_missing_source_and_an_unwritable_page(tmp_path):
    assert "nowhere" in text("inspect", tmp_path / "nowhere", code=1)
    assert "cannot be written" in text("inspect", numbered(tmp_path, [1]), "--html", tmp_path / "no" / "x.html", code=1)


def test_no_command_needs_torch(tmp_path):
    script = """
import sys
sys.modules["torch"] = sys.modules["PIL"] = None
from tests.inspection.commands import run, text
for name in ("inspect", "verify", "bench"):
    run(name, "--help")
assert not {"pyarrow", "numpy", "ray"} & set(sys.modules)
run("inspect", sys.argv[1], "--batch-size", 2, "--html", sys.argv[1] + ".html")
run("verify", sys.argv[1])
assert "The GPU would wait" in text("bench", sys.argv[1], "--step-time", "0")
"""
    root = __file__.rpartition("/tests/")[0]
    subprocess.run([sys.executable, "-c", script, numbered(tmp_path / "data", [10])], check=True, cwd=root)
