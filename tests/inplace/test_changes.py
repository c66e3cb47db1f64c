"""Files that would lose or repeat records unnoticed."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardstream import ShardedIterableDataset, ShardWriter
from shardstream.errors import DamagedError
from shardstream.reading.opening import open_catalog
from shardstream.storage import Store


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
