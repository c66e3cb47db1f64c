"""Loose objects as a dataset."""

import json
import pickle
import random
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from shardstream import DamagedError, DataError, Files, ShardedIterableDataset, Shuffle, StreamLoader, UsageError
from shardstream.datasets.opening import open_catalog
from shardstream.formats import files
from shardstream.storage import Entry, Store
from shardstream.storage.documents import digest

GOLDEN = Path(__file__).parents[1] / "golden" / "files"
COUNT = 203
OBJECTS = dict(sorted((f"c{n % 3}/é [{n}].bin", random.Random(n).randbytes(n % 7 * 300)) for n in range(COUNT)))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PAGE_OBJECTS", 50)
    for name, data in {**OBJECTS, ".DS_Store": b"junk"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    return tmp_path


def records(batches):
    return [pair for batch in batches for pair in zip(batch["path"], batch["data"], strict=True)]


def test_every_object_is_a_record_in_order_of_path(folder):
    dataset = ShardedIterableDataset(Files(folder))
    assert len(dataset) == COUNT
    assert [(record["path"], record["data"]) for record in dataset] == list(OBJECTS.items())
    assert len(open_catalog(Files(folder)).manifest.entries) == 5


def test_ranks_and_workers_share_the_objects(folder):
    def rank_records(rank, **settings):
        dataset = ShardedIterableDataset(Files(folder), batch_size=8, shuffle=True, rank=rank, world_size=3, **settings)
        loader = DataLoader(dataset, batch_size=8, num_workers=2, collate_fn=dataset.collate)
        batches = list(loader)
        assert len(batches) == len(loader)
        return records(batches)

    exact = [pair for rank in range(3) for pair in rank_records(rank, even=False)]
    assert sorted(exact) == list(OBJECTS.items()) != exact
    dropped = [pair for rank in range(3) for pair in rank_records(rank, drop_last=True)]
    assert len(set(dropped)) == len(dropped) == COUNT // 24 * 24


@pytest.mark.parametrize("protocol", ["s3", "gs"])
def test_a_read_only_bucket_is_fetched_once_and_many_at_a_time(folder, serve, protocol):
    server = serve(folder, protocol, read_only=True, latency=0.05)
    settings = {"batch_size": 16, "shuffle": Shuffle(block_bytes=2**20)}  # so that a block holds many objects
    dataset = ShardedIterableDataset(Files(server.url), storage_options=server.options, **settings)
    server.log.clear()
    assert records(StreamLoader(dataset)) == records(StreamLoader(ShardedIterableDataset(Files(folder), **settings)))
    assert sorted((request.method, request.path) for request in server.log) == [("GET", name) for name in OBJECTS]
    assert server.most_at_once > 5


def test_a_resumed_epoch_fetches_only_what_is_left(folder, serve):
    server = serve(folder, "gs")

    def loader():
        source = Files(server.url)
        return StreamLoader(ShardedIterableDataset(source, batch_size=10, shuffle=True, storage_options=server.options))

    first = loader()
    batches = iter(first)
    before = records(next(batches) for _ in range(12))
    state = json.loads(json.dumps(first.state_dict()))
    unbroken = records(batches)
    second = loader()
    second.load_state_dict(state)
    server.log.clear()
    assert records(second) == unbroken
    assert sorted(before + unbroken) == list(OBJECTS.items())
    assert len(server.log) == len(unbroken)


def test_a_name_that_is_not_utf8_is_given_as_python_spells_it(tmp_path):
    (tmp_path / "caf\udce9.bin").write_bytes(b"x")
    assert list(ShardedIterableDataset(Files(tmp_path))) == [{"path": "caf\udce9.bin", "data": b"x"}]


def test_columns_and_transform(folder, serve):
    server = serve(folder, "gs")
    names = ShardedIterableDataset(Files(server.url), columns=["path"], storage_options=server.options)
    assert [record["path"] for record in names] == list(OBJECTS)
    assert not server.bytes_sent
    sizes = ShardedIterableDataset(Files(folder / "c1/*.bin"), transform=lambda record: len(record["data"]))
    assert list(sizes) == [len(data) for name, data in OBJECTS.items() if name.startswith("c1")]
    with pytest.raises(UsageError, match="transform"):
        ShardedIterableDataset(Files(folder), columns={"data": "int32"})


@pytest.mark.parametrize("content", [None, b"", bytes(5000)], ids=["gone", "shorter", "longer"])
def test_an_object_that_changed_since_the_listing_is_an_error(folder, content):
    dataset = ShardedIterableDataset(Files(folder))
    victim = folder / "c1/é [1].bin"
    victim.unlink() if content is None else victim.write_bytes(content)
    with pytest.raises(DamagedError, match=r"é \[1\]\.bin: the object had 300 bytes"):
        list(dataset)


def test_verify_lists_every_changed_object(folder):
    catalog = pickle.loads(pickle.dumps(open_catalog(Files(folder))))

    def damage():
        return [text for shard in catalog.manifest.shards() for text in files.verify(catalog, shard)]

    assert damage() == []
    names = [list(OBJECTS)[number] for number in (3, 4, 170)]
    for name in names:
        (folder / name).write_bytes(b"x")
    assert [text.partition(":")[0] for text in damage()] == [str(folder / name) for name in names]


def test_files_is_a_value_that_shows_no_secret(tmp_path):
    assert {Files(tmp_path): 1}[Files(str(tmp_path))] and hash(Files(["a", Path("b")])) == hash(Files(("a", "b")))
    assert repr(Files("http://me:pw@127.0.0.1/x?sig=s")) == "Files('http://127.0.0.1/x')"
    with pytest.raises(DataError, match="holds no files"):
        open_catalog(Files(tmp_path))
    with pytest.raises(UsageError):
        Files(3)


def test_a_page_that_is_malformed_or_newer_is_refused(folder):
    catalog = open_catalog(Files(folder))
    head = b"SSFP\1\0\0\0"
    cases = [(head, b'["../x"]', "outside"), (head, b"[1]", "damaged"), (head, b'["a","b"]', "do not match")]
    for start, names, message in [*cases, (b"SSFP\2\0\0\0", b'["a"]', "Upgrade"), (b"", b'["a"]', "damaged")]:
        listed = bytes(8) + names
        shard = replace(catalog.manifest.shard(0), records=1, signature=digest(listed))
        [text] = files.verify(replace(catalog, held={shard.index_path: start + zlib.compress(listed)}), shard)
        assert message in text


def test_the_golden_listing_opens_and_its_fingerprint_is_stable():
    expected = [("a.txt", b"one"), ("empty", b""), ("sub/b c.txt", b"three")]
    assert [(record["path"], record["data"]) for record in ShardedIterableDataset(GOLDEN)] == expected
    [described] = files.describe_files(Store(GOLDEN), [Entry(name, len(data)) for name, data in expected])
    saved = open_catalog(GOLDEN).manifest.shard(0)
    assert replace(described.shard, index=saved.index) == saved  # zlib's own output may differ between builds
