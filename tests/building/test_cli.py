import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
from shardstream_cli.common import safe, storage_options
from shardstream_cli.main import app
from typer.testing import CliRunner

from shardstream import UsageError
from shardstream.building.engines.array import INDEX_VARIABLES, find_share
from shardstream.runtime.arguments import parse_size
from tests.building.helpers import COMMAND, cli, code, numbers, published, read, snapshot


def invoke(*arguments, env=None):
    return CliRunner().invoke(app, list(map(str, arguments)), env=env, catch_exceptions=False)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    numbers("in.jsonl", 50)
    return tmp_path


def test_help_imports_nothing_heavy():
    script = """
import sys
from shardstream_cli.main import app
for arguments in (["--help"], ["build", "--help"]):
    app(arguments, standalone_mode=False)
sys.exit(str({"torch", "ray", "pyarrow", "numpy"} & set(sys.modules) or "") or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert "--label-from-folder" in done.stdout


def test_version_names_the_codec():
    assert invoke("--version").stdout.strip().endswith(("codec: c)", "codec: portable)"))


def test_json_stays_clean_of_progress_and_of_what_a_transform_prints(here):
    transform = code(
        "t.py", "import sys\ndef f(r):\n    print('chatter')\n    return {**r, 'torch': 'torch' in sys.modules}"
    )
    done = cli("build", "in.jsonl", "out", "--transform", transform, "--workers", 2, "--json", "--task-size", 100)
    assert json.loads(done.stdout).items() >= {"state": "published", "records": 50, "version": 1}.items()
    assert "building: 100%" in done.stderr and "records/s" in done.stderr and " left" in done.stderr
    assert "\x1b" not in done.stderr
    assert read("out") == {"n": list(range(50)), "torch": [False] * 50}


def test_a_terminal_gets_a_bar_and_a_closed_pipe_no_traceback(here):
    ours, theirs = pty.openpty()
    reading, writing = os.pipe()
    os.close(reading)
    command, shown = [*COMMAND, "build", "in.jsonl", "out", "--workers", "2"], b""
    with subprocess.Popen(
        command, stdout=writing, stderr=theirs, env={**os.environ, "TERM": "xterm", "COLUMNS": "150"}
    ):
        os.close(theirs)
        os.close(writing)
        with suppress(OSError):
            while chunk := os.read(ours, 2**16):
                shown += chunk
    os.close(ours)
    assert b"\x1b[" in shown and b"100%" in shown and b" left" in shown
    assert b"Traceback" not in shown and b"Exception" not in shown
    assert read("out")["n"] == list(range(50))


def test_a_build_to_a_bucket_with_storage_options(here, bucket):
    flags = [
        f"--storage-option={key}={json.dumps(v) if isinstance(v, dict) else v}" for key, v in bucket.options.items()
    ]
    done = invoke("build", "in.jsonl", bucket.url, "--format", "parquet", "--task-size", 200, *flags)
    assert "50 records in 1 parquet shard" in done.stdout, done.stderr
    assert read(*bucket)["n"] == list(range(50))


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["absent", "out"], 1, "absent does not exist"),
        (["empty", "out"], 1, "holds no files"),
        (["in.jsonl", "taken"], 1, "already holds a dataset"),
        (["in.jsonl", "out", "--format", "csv"], 2, "Choose tfrecord or parquet"),
        (["in.jsonl", "out", "--shard-size", "big"], 2, "is not a size"),
        (["in.jsonl", "out", "--compression", "zstd"], 2, "no compression 'zstd'"),
        (["in.jsonl", "out", "--workers", "0"], 2, "--workers must be"),
        (["in.jsonl", "out", "--transform", "absent.py:f"], 2, "there is no file"),
        (["in.jsonl", "out", "--transform", "t.py"], 2, "file.py:name"),
        (["in.jsonl", "out", "--task-index", "1"], 2, "needs --task-count"),
        (["in.jsonl", "out", "--task-index", "2", "--task-count", "2"], 2, "from 0 to 1"),
        (["in.jsonl", "out", "--address", "127.0.0.1:1"], 2, "--engine ray"),
        (["in.jsonl", "out", "--storage-option", "hunter2"], 2, "not KEY=VALUE"),
        (["in.jsonl", "http://127.0.0.1:9/out"], 2, "read-only"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(here, arguments, status, words):
    (here / "empty").mkdir()
    invoke("build", numbers("other.jsonl", 1), "taken")
    before = snapshot(here)
    done = invoke("build", *arguments)
    assert (done.exit_code, done.stdout) == (status, "")
    assert done.stderr.splitlines()[-1].startswith("error: ") and words in done.stderr
    assert "hunter2" not in done.stderr
    assert snapshot(here) == before and not (here / "out").exists()


def test_a_raising_transform_and_a_misfit_record_name_the_input_as_plain_text(here):
    text = "def f(r):\n    if r['n'] == 7:\n        raise ValueError('\\x1b[2J[bold]')\n    return r"
    done = invoke("build", "in.jsonl", "out", "--transform", code("t.py", text), "--workers", 1)
    assert done.exit_code == 1
    assert r"in.jsonl, line 8: the transform raised ValueError: \x1b[2J[bold] (at t.py, line 3)" in done.stderr
    done = invoke("build", numbers("big.jsonl", 3, first=126), "other", "--schema", "n:int8")
    assert done.exit_code == 1 and "big.jsonl, line 3" in done.stderr
    assert not published("out") and not published("other")


@pytest.mark.filterwarnings("ignore:Column")
def test_dry_run_and_source_flags(here):
    (here / "in.csv").write_text("a;b\n1;x\n")
    done = invoke("build", "in.csv", "out", "--delimiter", ";", "--header-rows", 0, "--dry-run")
    assert "Nothing was written" in done.stdout and "header rows" in done.stdout and not (here / "out").exists()
    invoke("build", "in.csv", "out", "--delimiter", ";", "--header-rows", 0)
    assert list(read("out").values()) == [["a", "1"], ["b", "x"]]


@pytest.mark.parametrize("variable", INDEX_VARIABLES)
def test_an_array_job_takes_its_index_from_the_scheduler(here, variable):
    arguments = ["build", "in.jsonl", "out", "--task-count", 2, "--task-size", 100]
    assert "The last machine" in invoke(*arguments, env={variable: "1"}).stdout
    assert not published("out")
    assert "Published" in invoke(*arguments, env={variable: "0"}).stdout


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({}, "one of these variables"),
        ({"SLURM_ARRAY_TASK_ID": "1", "JOB_COMPLETION_INDEX": "2"}, "cannot be told"),
        ({"BATCH_TASK_INDEX": "x"}, "cannot be told"),
        ({"SLURM_ARRAY_TASK_ID": "1", "SLURM_ARRAY_TASK_MAX": "10"}, "--array=0-9"),
    ],
)
def test_an_index_in_doubt_is_refused(monkeypatch, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=words):
        find_share(None, 10)


def test_slurms_own_count_is_ignored(monkeypatch):
    for name, value in {"ID": "9", "COUNT": "3", "MAX": "9"}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", value)
    assert (find_share(None, 10), find_share(None, None)) == ((9, 10), (0, 1))


def test_values_on_the_command_line():
    flags = ["anon=True", "timeout=5", "secret=0123", "key=123", "token=true", "url=http://h/?a=b", 'kw={"a": 1}']
    assert storage_options(flags) == {
        "anon": True,
        "timeout": 5,
        "secret": "0123",
        "key": "123",
        "token": "true",
        "url": "http://h/?a=b",
        "kw": {"a": 1},
    }
    assert [parse_size(size, "") for size in (7, "1.5k", "256MB", " 2 GiB")] == [7, 1536, 2**28, 2**31]
    assert safe("é\x9b\r\u202e\udc80\n") == "é\\x9b\\r\\u202e\\udc80\n"
