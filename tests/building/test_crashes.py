"""Guarantee 8 when a run dies: nothing partial is visible, and the same command finishes the job."""

import itertools
import json
import resource
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from shardstream import AccessError, BuildError, DataError, build
from shardstream.building.status import build_status
from shardstream.storage import Store
from tests.building.helpers import COMMAND, cli, code, numbers, published, read, strays, wait_for, with_root

# The first task's output is large enough to stay a shard; the other two are spilled and packed.
UNEVEN = "def f(r):\n    return {'n': r['n'], 'pad': bytes(600 if r['n'] < 120 else 1)}"


@pytest.fixture(scope="module")
def killed_build():
    command = [sys.executable, "-m", "tests.building.killing"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=with_root()) as server:

        def run(point, arguments) -> int:
            print(json.dumps([point, arguments]), file=server.stdin, flush=True)
            return int(server.stdout.readline())

        yield run


def receipts(store):
    return {
        entry for entry in store.list("_shardstream/work") if "/receipts/" in entry.path and entry.path[-4:] != ".tmp"
    }


@pytest.mark.parametrize(("place", "append"), [("local", False), ("local", True), ("minio", False)], indirect=["place"])
def test_a_kill_at_each_write_and_commit_point_is_mended_by_a_rerun(tmp_path, place, append, killed_build):
    source, earlier = numbers(tmp_path / "in.jsonl", 60, first=100), [{"n": 99, "pad": b""}] * append
    settings = {"source": source, "transform": code(tmp_path / "t.py", UNEVEN), "shard_size": "16KB", "task_size": 220}
    settings |= {"workers": 1, "append": append, "storage_options": place.options}
    for point in itertools.count():
        out = f"{place.url}/{point}"
        store = Store(out, place.options)
        if append:
            build(earlier, out)
        status = killed_build(point, {"out": out, **settings})
        assert status in (0, -signal.SIGKILL)
        whole = list(range(100 - append, 160))
        if published(out, place.options):
            assert read(out, place.options)["n"] in (whole, [99])
        elif store.list():
            with pytest.raises(DataError):
                read(out, place.options)
        finished = receipts(store)
        results = [build(out=out, task_index=index, task_count=2, **settings) for index in (1, 0)]
        assert results[-1].records == len(whole)
        assert read(out, place.options)["n"] == whole
        assert receipts(store) >= finished
        assert not strays(out, place.options)
        if status == 0:
            break
    assert point >= 14  # the plan, shards, indexes, spills, receipts, the manifest and the clean-up


def test_a_full_disk_ends_clearly_and_a_rerun_finishes(tmp_path):
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    arguments = ["build", numbers(tmp_path / "in.jsonl", 3000), tmp_path / "out"]
    failed = cli(*arguments, preexec_fn=small_files)
    assert failed.returncode == 1
    assert "Free some space" in failed.stderr
    assert not published(tmp_path / "out")
    assert not list(tmp_path.rglob("*.tmp"))
    assert build(*arguments[1:]).records == 3000
    assert not strays(tmp_path / "out")


@pytest.mark.parametrize("refused", ["plans/", "spills/", "receipts/", ".tfrecord", "manifest-"])
def test_a_refused_write_ends_clearly_and_a_rerun_finishes(tmp_path, monkeypatch, refused):
    source, out = numbers(tmp_path / "in.jsonl", 40), tmp_path / "out"

    def read_only(path, *arguments, **options):
        if refused.rstrip("/") in str(path):
            raise PermissionError(13, "Permission denied")
        return open(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr("shardstream.storage.local.open", read_only, raising=False)
        with pytest.raises(AccessError, match="Check its permissions"):
            build(source, out, task_size=100)
    assert not published(out)
    build(source, out, task_size=100)
    assert read(out)["n"] == list(range(40))
    assert not strays(out)


def test_a_bucket_that_refuses_writes_says_so(tmp_path, serve):
    (tmp_path / "bucket").mkdir()
    server = serve(tmp_path / "bucket", "s3", read_only=True)
    with pytest.raises(AccessError):
        build(numbers(tmp_path / "in.jsonl", 5), f"{server.url}/out", storage_options=server.options)
    assert not list((tmp_path / "bucket").iterdir())


STALLS = """
import os, pathlib, time
def f(r):
    here = pathlib.Path(__file__).parent
    if r["n"] >= 30 and not (here / "go").exists():
        (here / f"stalled-{os.getpid()}").touch()
        time.sleep(120)
    return r
"""


@pytest.mark.parametrize(
    ("stop", "workers"), [(signal.SIGINT, 2), (signal.SIGTERM, 1), (signal.SIGKILL, 2)], ids=["int", "term", "kill"]
)
def test_a_stopped_build_leaves_no_worker_and_keeps_its_finished_tasks(tmp_path, stop, workers):
    source, out, transform = numbers(tmp_path / "in.jsonl", 60), tmp_path / "out", code(tmp_path / "t.py", STALLS)
    command = [
        *COMMAND,
        "build",
        source,
        out,
        "--transform",
        transform,
        "--workers",
        str(workers),
        "--task-size",
        "100",
    ]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        try:
            wait_for(lambda: len(list(tmp_path.glob("stalled-*"))) == workers)
            children = psutil.Process(process.pid).children()
            process.send_signal(stop)
            errors = process.communicate(timeout=60)[1]  # ends once the workers have closed their stderr too
        finally:
            process.kill()
    assert len(children) == (0 if workers == 1 else workers)
    if stop != signal.SIGKILL:
        assert process.returncode == 1
        assert "run the same command again" in errors
    assert "Traceback" not in errors
    assert not published(out)
    (status,) = build_status(Store(out))
    assert status.done and status.missing and not status.failed
    (tmp_path / "go").touch()
    build(source, out, transform=transform, workers=1, task_size=100)
    assert read(out)["n"] == list(range(60))


def test_a_worker_that_the_system_kills_is_replaced(tmp_path):
    text = """
import os, pathlib
def f(r):
    mark = pathlib.Path(__file__).with_name("died")
    if r["n"] == 17 and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), 9)
    return r
"""
    build(numbers(tmp_path / "in.jsonl", 40), tmp_path / "out", transform=code(tmp_path / "t.py", text), workers=2)
    assert (tmp_path / "died").exists()
    assert read(tmp_path / "out")["n"] == list(range(40))


def test_a_task_that_always_kills_its_worker_is_named(tmp_path):
    transform = code(tmp_path / "t.py", "import os\ndef f(r):\n    os.kill(os.getpid(), 9)")
    with pytest.raises(BuildError, match=r"in\.jsonl.*memory ran out"):
        build(numbers(tmp_path / "in.jsonl", 1), tmp_path / "out", transform=transform, workers=2, task_size="1MB")
    assert len(build_status(Store(tmp_path / "out"))[0].failed) == 1


def test_files_deleted_from_an_unfinished_build_are_made_again(tmp_path):
    source, out = numbers(tmp_path / "in.jsonl", 400), tmp_path / "out"
    settings = {"shard_size": "2KB", "task_size": 1000}
    build(source, out, task_index=0, task_count=2, **settings)
    next(Path(out).glob("part-*")).unlink()
    with pytest.raises(BuildError, match="is missing"):
        build(source, out, **settings)
    assert not published(out)
    build(source, out, **settings)
    assert read(out)["n"] == list(range(400))
    assert not strays(out)
