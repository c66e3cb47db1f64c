"""Folders, tar archives, Python datasets, and telling the kinds apart."""

import collections
import gzip
import io
import os
import subprocess
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pytest

from shardstream.building.sources import files
from shardstream.errors import DataError, NotFoundError, TransformError, UsageError
from shardstream.storage import Store
from tests.sources.helpers import batches, plain, plan, put, read, read_apart


def test_a_folder_with_labels(bucket):
    store = Store(bucket.url, bucket.options)
    for name in ("dog/b [1].JPG", "cat/é.jpg", "cat/sub/empty.txt", "cat/.DS_Store", "dog/Thumbs.db", "README.md"):
        store.create(name, b"" if "empty" in name else name.encode())
    planned = plan(bucket.url, storage=bucket.options, label_from_folder=True)
    assert planned.spec["classes"] == ["cat", "dog"] and "README.md" in planned.notes[0]
    assert read_apart(planned, bucket.options)[0] == [
        {"path": "cat/sub/empty.txt", "data": b"", "label": 0, "class": "cat"},
        {"path": "cat/é.jpg", "data": "cat/é.jpg".encode(), "label": 0, "class": "cat"},
        {"path": "dog/b [1].JPG", "data": b"dog/b [1].JPG", "label": 1, "class": "dog"},
    ]
    with store.write("cat/é.jpg") as sink:
        sink.write(b"same length"[:10])
    if store.is_local:
        os.utime(store.locate("cat/é.jpg"), (1, 1))
    store.delete(["dog/b [1].JPG"])
    records, _, errors = read_apart(planned, bucket.options)
    assert len(records) == 1 and "was written again" in errors[0] and "is gone" in errors[1]


def test_classes_can_be_named(tmp_path):
    put(tmp_path, "dog/a.png", "x")
    assert read(tmp_path, label_from_folder=True, classes="cat, dog")[0]["label"] == 1
    with pytest.raises(UsageError, match="'dog'"):
        plan(tmp_path, label_from_folder=True, classes=["cat"])
    with pytest.raises(DataError, match="no sub-folders"):
        plan(tmp_path / "dog", label_from_folder=True)


def test_many_remote_files_arrive_in_the_order_asked(tmp_path, serve, monkeypatch):
    monkeypatch.setattr(files, "_BATCH_FILES", 16)
    for number in range(40):
        put(tmp_path, f"{number:03}.bin", str(number))
    server = serve(tmp_path, "s3")
    planned = plan(server.url, storage=server.options)
    found = batches(planned, planned.pieces[::-1], storage=server.options)
    assert [int(record["data"]) for batch in found for record in batch.records()] == list(range(40))[::-1]


def test_tables_over_http(tmp_path, serve):
    put(tmp_path, "a.csv.gz", gzip.compress(b"n\n" + b"".join(b"%d\n" % n for n in range(100))))
    server = serve(tmp_path, "http")
    assert read(server.url + "/a.csv.gz", 50, server.options) == [{"n": n} for n in range(100)]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_table_that_changed_is_an_error_even_when_errors_are_skipped(tmp_path, name):
    content = "n\n1\n" if name == "a.csv" else '{"n":1}\n'
    planned = plan(put(tmp_path, name, content))
    os.utime(put(tmp_path, name, content.replace("1", "2")), (1, 1))
    assert plan(tmp_path / name).fingerprint != planned.fingerprint
    with pytest.raises(DataError, match="changed after the build was planned"):
        read_apart(planned)


def test_the_fingerprint_ignores_the_cut_but_not_the_options(tmp_path):
    path = put(tmp_path, "a.csv", "n\n1\n2\n")
    assert plan(path, 1).fingerprint == plan(path).fingerprint != plan(path, trim=True).fingerprint


def test_kinds(tmp_path):
    put(tmp_path, "a.csv", "n\n1\n")
    put(tmp_path, "README.md", "About")
    assert read(tmp_path) == [{"n": 1}]
    put(tmp_path, "b.png", "x")
    with pytest.raises(DataError, match=r"csv \(a.csv\), files \(b.png\).*--input-format"):
        plan(tmp_path)
    assert read(tmp_path, input_format="csv") == [{"n": 1}]
    assert [record["path"] for record in read(tmp_path, input_format="files")] == ["README.md", "a.csv", "b.png"]
    with pytest.raises(DataError, match="--input-format csv"):
        plan(put(tmp_path, "table.dat", "n\n2\n"))
    assert read(tmp_path / "table.dat", input_format="csv") == [{"n": 2}]
    with pytest.raises(DataError, match="spreadsheet"):
        plan(put(tmp_path, "a.xlsx", b"PK\x03\x04"))
    with pytest.raises(NotFoundError):
        plan(tmp_path / "nothing")
    (tmp_path / "empty").mkdir()
    with pytest.raises(DataError, match="holds no files"):
        plan(tmp_path / "empty")


def test_text_files_are_lines_when_flat_and_documents_in_sub_folders(tmp_path):
    put(tmp_path, "pos/a.txt", "one\ntwo\n")
    put(tmp_path, "pos/b.txt", "three")
    assert [record["path"] for record in read(tmp_path)] == ["pos/a.txt", "pos/b.txt"]
    assert [record["text"] for record in read(tmp_path / "pos")] == ["one", "two", "three"]


def tar(members, format=tarfile.PAX_FORMAT):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=format) as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size, member.type = len(data or b""), tarfile.SYMTYPE if data is None else tarfile.REGTYPE
            archive.addfile(member, io.BytesIO(data or b""))
    return out.getvalue()


SAMPLES = [{"key": f"v1.0/{'é' * 30 * n}{n}", "jpg": bytes([n]) * 400 * n, "seg.png": b"\0"} for n in range(6)]
MEMBERS = [
    (f"./{sample['key']}.{suffix}", sample[suffix.lower()]) for sample in SAMPLES for suffix in ("JPG", "seg.png")
]
ARCHIVES = {
    "a.tar": tar([("LICENSE", b"x"), *MEMBERS[:3], ("v1.0/._1.jpg", b"junk"), *MEMBERS[3:]]),
    "gnu.tgz": gzip.compress(tar(MEMBERS, tarfile.GNU_FORMAT)),
    "joined.tar.zst": pa.compress(tar(MEMBERS[:4]) + tar(MEMBERS[4:]), "zstd", asbytes=True),
    "no-suffix": tar(MEMBERS),
}


@pytest.mark.parametrize("name", ARCHIVES)
def test_webdataset(tmp_path, name):
    path = put(tmp_path, name, ARCHIVES[name])
    planned = plan(path, 1)
    assert len(planned.pieces) >= len(SAMPLES)
    assert read(path) == read_apart(planned)[0] == SAMPLES


def test_a_damaged_archive_never_just_ends_early(tmp_path):
    whole = tar(MEMBERS[:4])
    used = len(whole.rstrip(b"\0"))
    for content in (*(whole[:cut] for cut in range(512, used, 512)), whole[:2048] + b"x" * 2048 + whole[4096:]):
        with pytest.raises(DataError, match="damaged or cut short"):
            read(put(tmp_path, "a.tar", content))


def test_bad_samples_can_be_skipped(tmp_path):
    path = put(tmp_path, "a.tar", tar([("a.x", b"1"), ("a.x", b"2"), ("b.x", None), ("c.x", b"3")]))
    records, _, errors = read_apart(plan(path))
    assert records == [{"key": "c", "x": b"3"}] and "twice" in errors[0] and "link" in errors[1]


CODE = """
import numpy as np
class Squares:
    def __len__(self): return 20
    def __getitem__(self, n): return np.full(2, n * n), 1 // (n - 7)
def make(): return Squares()
def fail(): raise KeyError("root")
def stream(): yield {}
"""


def test_code_that_makes_a_dataset(tmp_path):
    path = put(tmp_path, "make.py", CODE)
    planned = plan(f"{path}:make", 50)
    records, places, errors = read_apart(planned)
    assert len(planned.pieces) > 3 and len(records) == 19 and places[7] == f"{path}:make, item 8"
    assert plain(records[7]) == {"data": [64, 64], "label": 1}
    assert len(errors) == 1 and "item 7: the dataset failed: ZeroDivisionError" in errors[0]
    with pytest.raises(TransformError, match="KeyError"):
        plan(f"{path}:fail")
    with pytest.raises(UsageError, match="ShardWriter"):
        plan(f"{path}:stream")
    path.write_text(CODE.replace("20", "21"))
    with pytest.raises(DataError, match="had 20 records"):
        read_apart(planned)


def test_objects_in_memory():
    records = [{"a": n, "b": str(n)} for n in range(10)]
    pair = collections.namedtuple("pair", "a b")
    for source in (records, pa.Table.from_pylist(records), [pair(**record) for record in records]):
        assert read_apart(plan(source, 20), held=source)[0] == records
    assert plain(read(np.eye(2))) == [{"data": [1, 0]}, {"data": [0, 1]}]
    assert plan(records).fingerprint == plan(list(records)).fingerprint != plan(records[::-1]).fingerprint


def test_the_options_load_nothing_heavy():
    check = "import sys, shardstream.building.sources; sys.exit('pyarrow' in sys.modules or 'numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
