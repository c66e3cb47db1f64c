"""Files that would lose or repeat records unnoticed, and files that differ from each other."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardstream import ShardedDataset, ShardedIterableDataset, ShardWriter
from shardstream.datasets.opening import open_catalog
from shardstream.errors import DamagedError, SchemaError
from shardstream.storage import Store
from shardstream.tools.verify import verify
from tests.inspection.commands import run
from tests.parquet.helpers import read, types_of


@pytest.mark.parametrize(("format", "compression"), [("parquet", None), ("tfrecord", None), ("tfrecord", "gzip")])
def test_a_shard_that_has_grown_is_an_error(bucket, format, compression):
    with ShardWriter(bucket.url, format=format, compression=compression, storage_options=bucket.options) as writer:
        writer.write({"x": 1})
    dataset = ShardedIterableDataset(bucket.url, storage_options=bucket.options)
    assert len(list(dataset)) == 1
    store = Store(bucket.url, bucket.options)
    path = open_catalog(bucket.url, storage_options=bucket.options).manifest.shard(0).path
    data = store.read(path)
    with store.write(path) as file:
        file.write(data * 2)
    with pytest.raises(DamagedError, match=f"{path}: the file has grown from {len(data)} to {2 * len(data)} bytes"):
        list(dataset)


def test_a_list_whose_patterns_overlap_warns(tmp_path):
    for name in "ab":
        pq.write_table(pa.table({"x": [1]}), tmp_path / f"{name}.parquet")
    with pytest.warns(UserWarning, match="b.parquet 2 times"):
        assert open_catalog([tmp_path / "*.parquet", tmp_path / "b*"]).manifest.records == 3


def test_a_quick_verify_looks_for_each_loose_object(tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(name)
    run("index", tmp_path, "--files")
    assert verify(tmp_path, quick=True).ok
    (tmp_path / "a").unlink()
    (tmp_path / "c").write_text("longer")
    gone, resized = verify(tmp_path, quick=True).damage
    assert "/a: the object is missing" in gone and "/c: the object has 6 bytes" in resized


def test_decimals_and_times_take_the_finest_precision(tmp_path):
    times = np.array([1], "M8[ns]"), np.array(["2021"], "M8[us]"), np.array(["9999"], "M8[us]")
    prices = [Decimal("100.5"), Decimal("1.255"), Decimal("0")]
    for name, time, price in zip("abc", times, prices, strict=True):
        pq.write_table(pa.table({"time": time, "price": [price]}), tmp_path / f"{name}.parquet")
    assert types_of(tmp_path) == {"time": "timestamp[ns]", "price": "decimal128(6, 3)"}
    assert read(tmp_path / "[ab].parquet") == {"time": [times[0][0], times[1][0]], "price": prices[:2]}
    with pytest.raises(SchemaError, match=r"c.parquet, row group 0: column 'time'.*without loss"):
        read(tmp_path)


@pytest.mark.parametrize("format", ["tfrecord", "parquet"])
def test_random_access_reads_a_shard_that_was_restored_by_renaming(tmp_path, format):
    with ShardWriter(tmp_path / "out", format=format) as writer:
        for number in range(1000):
            writer.write({"x": number})
    (path,) = (tmp_path / "out").glob(f"*.{format}")
    (tmp_path / "good").write_bytes(data := bytearray(path.read_bytes()))
    data[200] ^= 1
    path.write_bytes(data)
    records = ShardedDataset(tmp_path / "out")
    with pytest.raises(DamagedError, match="Restore"):
        records[3]
    (tmp_path / "good").replace(path)
    assert records[3] == {"x": 3}
