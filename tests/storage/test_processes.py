"""A Store under fork, spawn and forkserver, on a full disk, and over other fsspec protocols."""

import errno
import json
import os
import subprocess
import sys
import uuid

import pytest

from shardstream.errors import DamagedError, StoreError, UsageError
from shardstream.storage import Store, expand, unfinished_name
from shardstream.storage.remote import PART_BYTES

FAMILY = """
import gc, json, multiprocessing, os, sys, warnings
from shardstream.storage import Store

def read(stores):
    gc.collect()
    assert [store.read("x", 1, 4) for store in stores] == [b"ell"] * len(stores)
    gc.collect()

def child(stores):
    assert not any(store.counters()["requests"] for store in stores)
    read(stores)

if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    stores = [Store(url, {**options, "max_attempts": 1, "hedge_after": 0}) for url, options in json.loads(sys.argv[1])]
    read(stores)
    for method in ("fork", "spawn", "forkserver"):
        process = multiprocessing.get_context(method).Process(target=child, args=(stores,))
        process.start()
        process.join()
        assert process.exitcode == 0
        read(stores)
    if not os.fork():  # unlike multiprocessing's children, this one runs the interpreter's whole shutdown
        del stores
        gc.collect()
        sys.exit()
    assert os.wait()[1] == 0
    read(stores)
    print("done")
"""

FULL_DISK = """
import resource, signal, sys
from shardstream.errors import StoreError
from shardstream.storage import Store

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    with Store(sys.argv[1]).write("x") as sink:
        try:
            sink.write(bytes(10**6))
        except StoreError as error:
            print(error)
except StoreError as error:
    print(error)
"""


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=200)


def test_children_and_their_garbage_leave_the_parent_reading(serve, tmp_path):
    (tmp_path / "x").write_bytes(b"hello")
    (tmp_path / "family.py").write_text(FAMILY)
    servers = [serve(tmp_path, protocol) for protocol in ("http", "s3", "gs")]
    done = python(tmp_path / "family.py", json.dumps([[server.url, server.options] for server in servers]))
    assert (done.stdout, done.stderr) == ("done\n", "")


def test_local_use_loads_no_network_library(tmp_path):
    use = "import sys; from shardstream.storage import *; s = Store(sys.argv[1]); s.create('x', b'1'); expand(s.url)"
    done = python("-c", use + "; print({'fsspec', 'aiohttp', 'asyncio'} & set(sys.modules))", tmp_path)
    assert done.stdout == "set()\n"


def test_a_full_disk_is_named_and_a_swallowed_error_publishes_nothing(tmp_path):
    first, second = python("-c", FULL_DISK, tmp_path).stdout.splitlines()
    assert first.startswith(f"{tmp_path}/x: cannot write it") and "Free some space" in first
    assert "not published" in second
    assert not os.listdir(tmp_path)


def test_a_local_write_in_progress_can_be_recognised(tmp_path):
    store = Store(tmp_path)
    with store.write("d/x.bin"):
        assert [unfinished_name(entry.path) for entry in store.list()] == ["d/x.bin"]
    assert unfinished_name("d/x.bin") is None
    with pytest.raises(StoreError, match="a file stands where a folder must be"):
        store.create("d/x.bin/y", b"")


def test_a_disk_without_hard_links_names_the_option(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    with pytest.raises(StoreError, match=r"no hard links.*conditional_writes"):
        Store(tmp_path).create("x", b"0")
    store = Store(tmp_path, {"conditional_writes": False})
    assert [store.create("x", b"1"), store.create("x", b"2"), store.read("x")] == [True, False, b"1"]
    assert os.listdir(tmp_path) == ["x"]


def test_delete_does_not_follow_a_link_out_of_the_folder(tmp_path):
    Store(tmp_path).create("outside/x", b"1")
    (tmp_path / "data").mkdir()
    os.symlink(tmp_path / "outside", tmp_path / "data/link")
    with pytest.raises(UsageError, match="outside"):
        Store(tmp_path / "data").delete(["link/x"])
    assert (tmp_path / "outside/x").exists()


def test_another_fsspec_protocol_works():
    store = Store(f"memory://{uuid.uuid4().hex}/data")
    assert store.create("a/x", b"hello") and not store.create("a/x", b"other")
    with store.write("big") as sink:
        sink.write(b"7" * (PART_BYTES + 1))
    assert [entry[:2] for entry in expand(store.url)[1]] == [("a/x", 5), ("big", PART_BYTES + 1)]
    assert store.read("a/x", 1, 3) == b"el" and store.read("big") == b"7" * (PART_BYTES + 1)
    with pytest.raises(DamagedError):
        store.read("a/x", 1, 6)
    store.delete(["a/x", "big", "absent"])
    assert store.list() == []


@pytest.mark.parametrize("options", [{"max_attempts": 0}, {"request_timeout": "soon"}, {"max_requests": 1.5}, "a=b"])
def test_bad_settings_are_refused(options):
    with pytest.raises(UsageError, match="storage option"):
        Store("gs://bkt/x", options)
