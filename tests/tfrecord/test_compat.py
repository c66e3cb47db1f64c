"""shardstream.compat beside the `tfrecord` package, on files that the package wrote and indexed."""

import gzip
import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from tfrecord import TFRecordWriter
from tfrecord.tools.tfrecord2idx import create_index
from tfrecord.torch import dataset as package
from torch.utils.data import DataLoader

from shardstream import StreamLoader
from shardstream.compat import MultiTFRecordDataset, TFRecordDataset
from shardstream.errors import NotFoundError, TransformError, UsageError
from tests.tfrecord.shards import exact
from tests.tfrecord.wire import example, floats, frames, ints, strings

SIZES = {"a": 300, "b": 100, "sequences": 20}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("compat"), np.random.default_rng(0)
    (folder / "indexes").mkdir()
    for number, (name, size) in enumerate(SIZES.items()):
        writer = TFRecordWriter(str(folder / f"{name}.tfrecord"))
        for row in range(size):
            record = {
                "id": (1000 * number + row, "int"),
                "image": (rng.bytes(3000), "byte"),
                "box": (rng.random(4).tolist(), "float"),
                "tokens": (rng.integers(-9, 2**40, row % (4 + number)).tolist(), "int"),
                "tags": ([b"tag" * (n + 1) for n in range(row % 3)], "byte"),
            }
            steps = {"words": ([[n] * (n + 1) for n in range(row % 4)], "int"), "text": ([b"a", b"bc"], "byte")}
            writer.write(record | ({"rare": (1.5, "float")} if row == 70 else {}), steps if number == 2 else None)
        writer.close()
        create_index(str(folder / f"{name}.tfrecord"), str(folder / "indexes" / f"{name}.txt"))
    (folder / "b.gz").write_bytes(gzip.compress((folder / "b.tfrecord").read_bytes()))
    return folder


def canonical(record):
    return [canonical(part) for part in record] if isinstance(record, tuple) else exact(dict(sorted(record.items())))


def ids(records):
    return [int(record["id"][0]) for record in records]


def doubled(record):
    return {"twice": record["box"] * 2}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("a.tfrecord", {}),
        ("a.tfrecord", {"description": ["tags", "id"]}),
        ("a.tfrecord", {"description": {"image": "byte", "box": "float", "tokens": "int"}}),
        ("a.tfrecord", {"transform": doubled}),
        ("b.gz", {"compression_type": "gzip"}),
        ("sequences.tfrecord", {"sequence_description": []}),
        ("sequences.tfrecord", {"description": {"id": "int"}, "sequence_description": {"words": "int"}}),
        ("sequences.tfrecord", {"description": ["id"]}),
    ],
)
def test_records_equal_the_packages(folder, name, arguments):
    theirs = list(package.TFRecordDataset(str(folder / name), None, **arguments))
    ours = TFRecordDataset(str(folder / name), None, **arguments)
    assert len(ours) == len(theirs)
    assert list(map(canonical, ours)) == list(map(canonical, theirs))


def test_corpus_records_equal_the_packages(corpus):
    for name in ("detection/train.tfrecord", "hadoop/part-m-00000", "scio_iris/part-00000-of-00003.tfrecords"):
        path = str(corpus / "tfrecord" / name)
        theirs = list(package.TFRecordDataset(path, None))
        assert list(map(canonical, TFRecordDataset(path, None))) == list(map(canonical, theirs))


def test_an_index_anywhere_saves_the_scan_and_batches_are_the_same(folder, serve):
    server, description = serve(folder), {"id": "int", "box": "float"}
    ours = TFRecordDataset(f"{server.url}/a.tfrecord", f"{server.url}/indexes/a.txt", description, batch_size=64)
    assert ours._stream.catalogs[0].data.counters()["bytes"] < (folder / "a.tfrecord").stat().st_size / 3
    theirs = DataLoader(package.TFRecordDataset(str(folder / "a.tfrecord"), None, description), batch_size=64)
    expected = [{key: exact(value.numpy()) for key, value in batch.items()} for batch in theirs]
    for loader in (DataLoader(ours, batch_size=64), StreamLoader(ours)):
        assert len(loader) == 5
        assert [{key: exact(value.numpy()) for key, value in batch.items()} for batch in loader] == expected


def test_ranks_and_workers_share_a_file_that_has_no_index(folder):
    seen = []
    for rank in range(2):
        part = TFRecordDataset(folder / "b.gz", None, ["id"], 8, batch_size=8, drop_last=True, rank=rank, world_size=2)
        batches = list(DataLoader(part, batch_size=8, num_workers=2))
        assert len(batches) == 6
        seen += [number for batch in batches for number in batch["id"].flatten().tolist()]
    assert len(set(seen)) == len(seen) == 96


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_each_pass_is_shuffled_afresh_unless_the_epoch_is_set(folder, workers):
    dataset = pickle.loads(pickle.dumps(TFRecordDataset(folder / "b.tfrecord", None, ["id"], 16, batch_size=10)))
    loader = DataLoader(dataset, batch_size=10, **workers)

    def one_pass():
        return tuple(number for batch in loader for number in batch["id"].flatten().tolist())

    orders = [one_pass() for _ in range(3)]
    assert len(set(orders)) == 3 and all(sorted(order) == list(range(1000, 1100)) for order in orders)
    for _ in range(2):
        dataset.set_epoch(1)
        assert one_pass() == orders[1]


def test_a_finite_mixture_has_the_packages_records(folder):
    arguments = (f"{folder}/{{}}.tfrecord", f"{folder}/indexes/{{}}.txt", {"a": 0.2, "b": 0.8})
    theirs = sorted(package.MultiTFRecordDataset(*arguments, infinite=False), key=lambda record: record["id"][0])
    ours = list(MultiTFRecordDataset(*arguments, infinite=False))
    assert {number // 1000 for number in ids(ours[:40])} == {0, 1}
    assert list(map(canonical, sorted(ours, key=lambda record: record["id"][0]))) == list(map(canonical, theirs))


def test_an_infinite_mixture_keeps_its_shares_and_goes_on(folder):
    dataset = MultiTFRecordDataset(
        f"{folder}/{{}}.tfrecord", None, {"a": 1, "b": 3, "absent": 0}, ["id"], batch_size=50
    )
    drawn = ids(islice(dataset, 3 * len(dataset)))
    assert Counter(number // 1000 for number in drawn) == {0: 300, 1: 900}
    assert drawn[:400] != drawn[400:800] != drawn[800:]
    few = MultiTFRecordDataset(f"{folder}/{{}}.tfrecord", None, {"b": 1}, ["id"], batch_size=128)
    assert [len(batch["id"]) for batch in islice(DataLoader(few, batch_size=128, num_workers=2), 4)] == [128] * 4


def test_where_the_package_is_wrong(tmp_path):
    path = tmp_path / "a.tfrecord"
    path.write_bytes(frames([example({"gone": b"", "ends": strings(b"a\0", b"b")})]))
    (record,) = TFRecordDataset(path, None)
    assert record["gone"] is None and record["ends"].tolist() == [b"a\0", b"b"]
    for payload, cause in ((b"\x09" + bytes(8), "not a tf.train.Example"), (example({}, s=[ints(1)]), "feature lists")):
        path.write_bytes(frames([payload]))
        with pytest.raises(TransformError, match=cause):
            list(TFRecordDataset(path, None))


def test_mistakes_are_named(tmp_path):
    path = tmp_path / "a.tfrecord"
    path.write_bytes(frames([example({"x": floats(1)})]))
    for description, cause in (({"x": "int"}, TypeError), (["y"], KeyError)):
        with pytest.raises(TransformError, match=r"record 0.*a\.tfrecord") as raised:
            list(TFRecordDataset(path, None, description))
        assert isinstance(raised.value.__cause__, cause)
    for arguments in ({"description": {"x": "double"}}, {"description": "x"}, {"compression_type": "xz"}, {"size": 1}):
        with pytest.raises(UsageError):
            TFRecordDataset(path, None, **arguments)
    with pytest.raises(NotFoundError):
        TFRecordDataset(path, tmp_path / "absent.idx")
