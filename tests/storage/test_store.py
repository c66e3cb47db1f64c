"""The Store's contract, on a local folder, MinIO and the GCS emulator."""

import gc
import io
import pickle
import random

import numpy as np
import pytest

from shardstream.errors import DamagedError, DataError, NotFoundError, UsageError
from shardstream.storage import CancelledError, Entry, Store
from shardstream.storage.remote import PART_BYTES

DATA = random.Random(0).randbytes(300_000)
NAMES = ["a b.txt", "a+b=c&d.txt", "a-b", "a/b/c", "a0", "café [1].txt", "per%20cent", "q?#.txt", "数据/一"]


@pytest.fixture
def store(bucket):
    return Store(bucket.url, bucket.options)


def test_reads_are_exact(store):
    assert store.create("d/x", DATA) and store.create("empty", b"")
    assert store.read("d/x") == DATA
    assert store.read("d/x", 2, 5) == DATA[2:5]
    assert store.read("d/x", 299_990) == DATA[-10:]
    assert store.read("d/x", 7, 7) == store.read("empty") == store.read("d/x", len(DATA)) == b""
    buffer = np.zeros((100, 10), np.int32)
    store.read_into("d/x", 11, buffer)
    assert buffer.tobytes() == DATA[11:4011]
    with store.open("d/x", len(DATA), start=5) as file:
        assert file.read(3) == DATA[5:8]
        file.seek(-4, io.SEEK_END)
        assert file.read() == DATA[-4:]


def test_reads_that_cannot_be_exact_raise(store):
    store.create("x", DATA)
    for start, end in [(0, len(DATA) + 1), (len(DATA), len(DATA) + 1), (10**6, 10**6 + 5), (0, 2**60), (5, 2)]:
        with pytest.raises(DamagedError, match="/x"):
            store.read("x", start, end)
    with pytest.raises(DamagedError, match="truncated"):
        store.read_into("x", len(DATA) - 1, bytearray(2))
    with pytest.raises(DataError, match="limit of 1000"):
        store.read("x", limit=1000)
    with pytest.raises(NotFoundError, match="/absent"):
        store.read("absent")


def test_listing_is_sorted_fresh_and_agrees_with_stat(store):
    assert store.list() == [] and store.stat("a-b") is None
    other = pickle.loads(pickle.dumps(store))
    for name in reversed(NAMES):
        other.create(name, name.encode())
    other.create("zero", b"")
    listed = store.list()
    assert [entry.path for entry in listed] == sorted([*NAMES, "zero"])
    assert listed == [store.stat(entry.path) for entry in listed]
    assert [store.read(name).decode() for name in NAMES] == NAMES
    assert [entry.path for entry in store.list("a")] == ["a/b/c"]
    assert [entry.path for entry in store.walk(stem="a", depth=1)] == ["a b.txt", "a+b=c&d.txt", "a-b", "a0"]
    assert store.stat("a") is None


def test_create_never_replaces(store):
    assert store.create("x", b"first")
    assert not store.create("x", b"second")
    assert store.read("x") == b"first"
    assert [entry.path for entry in store.list()] == ["x"]


@pytest.mark.parametrize("size", [0, 1000, PART_BYTES + 1000])
def test_a_streamed_object_appears_whole_on_exit(store, size):
    data = random.Random(size).randbytes(size)
    with store.write("x") as sink:
        for at in range(0, size, 100_003):
            sink.write(data[at : at + 100_003])
        assert sink.tell() == size
        assert store.stat("x") is None
    assert store.read("x") == data


def test_an_interrupted_write_publishes_nothing(store):
    store.create("kept", b"old")
    with pytest.raises(KeyboardInterrupt), store.write("kept") as sink:
        sink.write(bytes(PART_BYTES + 10))
        raise KeyboardInterrupt
    forgotten = store.write("dropped")
    forgotten.__enter__().write(b"partial")
    del forgotten
    gc.collect()
    assert [entry[:2] for entry in store.list()] == [("kept", 3)]


def test_delete_stays_inside(store):
    store.create("in/x", b"1")
    store.create("y", b"1")
    inner = Store(store.locate("in"), store.options)
    for path in ["../y", "/y", "a/../../y", "", "..\\y"]:
        with pytest.raises(UsageError, match="not a path inside"):
            inner.delete(["x", path])
    assert len(store.list()) == 2
    inner.delete(["x", "absent"])
    assert [entry.path for entry in store.list()] == ["y"]


def test_whole_objects_must_be_as_listed(store):
    store.create("x", b"12345")
    store.create("empty", b"")
    assert store.read_objects(store.list()) == [b"", b"12345"]
    for entry, now in [(Entry("x", 4), "now has"), (Entry("x", 6), "now has 5"), (Entry("gone", 0), "is gone")]:
        with pytest.raises(DamagedError, match=f"{entry.path}: .*{now}"):
            store.read_objects([entry])


def test_a_scoped_copy_counts_and_cancels_alone(store):
    store.create("x", DATA)
    scoped = store.scoped()
    scoped.read("x", 0, 100)
    assert scoped.counters() == {"requests": 1, "bytes": 100, "retries": 0}
    scoped.cancel()
    with pytest.raises(CancelledError):
        scoped.read("x")
    assert store.read("x") == DATA
