import numpy as np
import pyarrow as pa
import pytest

from shardstream import AccessError, BuildError, DataError, SchemaError, ShardWriter, UsageError, build
from shardstream.building import shards
from shardstream.storage import Store
from tests.building.helpers import manifest_of, published, read, snapshot, strays


@pytest.mark.parametrize("format", ["tfrecord", "parquet"])
def test_records_and_batches_are_copied_and_kept_in_order(bucket, format):
    row, raw, items, column = np.zeros(3, np.float32), bytearray(1), [0], np.zeros(1, np.int64)
    with ShardWriter(bucket.url, format, storage_options=bucket.options) as writer:
        for n in range(10):
            row[:], raw[0], items[0], column[0] = n, n, n, n
            if n % 2:
                writer.write({"n": n, "row": row, "raw": raw, "items": items})
            else:
                rows = pa.FixedSizeListArray.from_arrays(pa.array(row), 3)
                writer.write(pa.table({"n": column, "row": rows, "raw": [bytes(raw)], "items": [items]}))
        assert not published(*bucket)
    assert (writer.result.records, writer.result.shards) == (10, 1)
    assert read(*bucket) == {
        "n": list(range(10)),
        "row": [[n] * 3 for n in range(10)],
        "raw": [bytes([n]) for n in range(10)],
        "items": [[n] for n in range(10)],
    }
    assert not strays(*bucket)


def test_an_exception_publishes_nothing_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "HELD_BYTES", 1)
    with pytest.raises(ZeroDivisionError), ShardWriter(tmp_path, shard_size="10KB") as writer:
        writer.write(pa.table({"n": np.arange(1000)}))
        assert list(tmp_path.glob("part-*"))
        raise ZeroDivisionError
    assert not snapshot(tmp_path)


def test_the_shards_of_a_killed_writer_go_with_the_next_one(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "HELD_BYTES", 1)
    abandoned = ShardWriter(tmp_path, shard_size="10KB").__enter__()
    abandoned.write(pa.table({"n": np.arange(1000)}))
    with ShardWriter(tmp_path) as writer:
        writer.write({"n": 1})
    assert read(tmp_path) == {"n": [1]}
    assert not strays(tmp_path)
    abandoned.__exit__(OSError, OSError(), None)


def test_a_bad_record_is_numbered_and_a_caught_error_still_publishes_nothing(tmp_path):
    writer, caught = (
        ShardWriter(tmp_path, schema={"n": "uint8"}),
        pytest.raises(SchemaError, match="record 256: column"),
    )
    with pytest.raises(BuildError, match="earlier write failed"), writer, caught:
        for n in range(10_000):
            writer.write({"n": n})
    assert not snapshot(tmp_path)


def test_append_and_refusals(tmp_path):
    with pytest.raises(DataError, match="no records"), ShardWriter(tmp_path):
        pass
    with pytest.raises(UsageError, match="with ShardWriter"):
        ShardWriter(tmp_path).write({"n": 0})
    for n in range(2):
        with ShardWriter(tmp_path, append=True) as writer:
            writer.write({"n": n})
    before = snapshot(tmp_path)
    with pytest.raises(BuildError, match="already holds a dataset"), ShardWriter(tmp_path):
        pass
    with pytest.raises(SchemaError), ShardWriter(tmp_path, append=True) as writer:
        writer.write({"n": "text"})
    assert snapshot(tmp_path) == before
    assert (read(tmp_path, version=1), read(tmp_path)) == ({"n": [0]}, {"n": [0, 1]})


def test_a_small_dataset_gets_small_units_and_a_large_one_full_shards(tmp_path):
    with ShardWriter(tmp_path / "out", "parquet", shard_size="500KB") as writer:
        writer.write(pa.table({"n": np.arange(250_000)}))
    manifest = manifest_of(tmp_path / "out")
    assert all(300_000 < shard.bytes < 650_000 for shard in manifest.shards())
    assert manifest.segments[:, 1].max() < 250_000 / 100


@pytest.mark.parametrize(
    "options",
    [
        {"format": "tfrecord", "compression": "gzip"},
        {"format": "tfrecord", "raw_arrays": True, "text_index": True},
        {"format": "parquet", "compression": "zstd", "raw_arrays": True},
    ],
)
def test_layout_options_reach_the_shards_and_a_dataset_can_be_a_source(tmp_path, options):
    rows = np.arange(1200, dtype=np.int16).reshape(200, 2, 3)
    with ShardWriter(tmp_path / "first", "parquet") as writer:
        for row in rows:
            writer.write({"row": row})
    build(tmp_path / "first", tmp_path / "out", **options)
    (column,) = manifest_of(tmp_path / "out").schema
    assert (column.type_text, column.encoding) == ("int16[2,3]", "raw" if options.get("raw_arrays") else "")
    assert read(tmp_path / "out")["row"] == rows.tolist()
    assert bool(list(tmp_path.glob("out/_shardstream/text-index/*"))) == ("text_index" in options)


def test_a_failed_clean_up_does_not_make_a_published_append_look_failed(tmp_path, monkeypatch):
    def refused(self, paths):
        raise AccessError("deleting is not allowed")

    monkeypatch.setattr(Store, "delete", refused)
    with pytest.warns(UserWarning, match="is published"), ShardWriter(tmp_path, append=True) as writer:
        writer.write({"n": 1})
    assert writer.result.version == 1
