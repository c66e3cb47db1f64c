"""Tasks spread the work, shards come out near their size, and --shuffle mixes."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardstream import build
from shardstream.building import plan, shards, shuffling
from shardstream.building.sizing import MAX_TASKS, Sizing
from tests.building.helpers import manifest_of, numbers, read, same

KB = 1024


def shard_sizes(out):
    return np.array([shard.bytes for shard in manifest_of(out).shards()])


def table(path, rows, first=0, row_group=100):
    data = np.random.default_rng(first).bytes(rows * 200)
    blobs = [data[at : at + 200] for at in range(0, len(data), 200)]
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"n": np.arange(first, first + rows), "blob": blobs}), path, row_group_size=row_group)
    return path


@pytest.mark.parametrize("format", ["tfrecord", "parquet"])
@pytest.mark.parametrize(("keep", "repeat"), [(1, 1), (10, 1), (4, 24)], ids=["same", "shrinks", "grows"])
def test_shards_come_out_near_their_size_whatever_the_transform_does(tmp_path, format, keep, repeat):
    def resize(record):
        return {"n": record["n"], "blob": record["blob"] * repeat} if record["n"] % keep == 0 else None

    result = build(
        table(tmp_path / "in.parquet", 6000), tmp_path / "out", format, transform=resize, shard_size="64KB", workers=1
    )
    sizes = shard_sizes(tmp_path / "out")
    assert result.tasks >= 16
    assert sizes.min() >= 30 * KB and sizes.max() <= 96 * KB
    assert read(tmp_path / "out")["n"] == list(range(0, 6000, keep))


def test_a_small_input_has_many_tasks_and_one_shard(tmp_path):
    result = build(numbers(tmp_path / "in.jsonl", 200), tmp_path / "out", transform=same, workers=1)
    assert result.tasks >= 16 and result.shards == 1


def test_one_huge_file_among_small_ones_is_spread_over_the_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "PAGE_PIECES", 16)
    table(tmp_path / "raw" / "0.parquet", 5000)
    for number in range(20):
        table(tmp_path / "raw" / f"1-{number:02}.parquet", 5, first=5000 + 5 * number)
    weights = build(tmp_path / "raw", tmp_path / "out", dry_run=True).plan["task_bytes"]
    assert max(weights) < sum(weights) / 10
    build(tmp_path / "raw", tmp_path / "out")
    assert len(list((tmp_path / "out").glob("_shardstream/work/*/pieces/*"))) > 2
    assert read(tmp_path / "out")["n"] == list(range(5100))


@pytest.mark.parametrize("format", ["tfrecord", "parquet"])
def test_a_type_that_changes_within_a_task_starts_a_new_shard(tmp_path, monkeypatch, format):
    monkeypatch.setattr(shards, "HELD_BYTES", 1)
    records = [{"x": n if n < 9000 else n + 0.5} for n in range(9100)]
    build(records, tmp_path / "out", format, task_size="1GB")
    assert len(shard_sizes(tmp_path / "out")) == 2
    assert read(tmp_path / "out")["x"] == [record["x"] for record in records]


@pytest.mark.parametrize("total", [10**3, 10**6, 10**9, 10**12, 10**15])
def test_the_number_of_tasks_is_bounded_at_any_size(total):
    tasks = total / Sizing(256 * 2**20, None, plain=False, shuffled=False).task_weight(total)
    assert 31 < tasks <= MAX_TASKS + 1


def distinct_classes(labels):
    return np.mean([len(set(labels[at : at + 64])) for at in range(0, len(labels) - 63, 64)])


@pytest.mark.parametrize("shard_size", ["16KB", "256MB"], ids=["direct", "packed"])
def test_shuffle_mixes_class_sorted_input_through_a_small_buffer(tmp_path, monkeypatch, shard_size):
    monkeypatch.setattr(shuffling, "RUN_BYTES", 32 * KB)
    source = tmp_path / "in.parquet"
    pq.write_table(pa.table({"n": np.arange(40_000), "label": np.arange(40_000) // 400}), source, row_group_size=50)
    build(source, tmp_path / "out", shuffle=True, shard_size=shard_size, task_size="200KB")
    columns = read(tmp_path / "out")
    assert sorted(columns["n"]) == list(range(40_000))
    assert columns["label"] == [n // 400 for n in columns["n"]]
    full = distinct_classes(np.random.default_rng(0).permutation(columns["label"]))
    assert distinct_classes(columns["label"]) > 0.9 * full  # even when read in order
    blocks = np.random.default_rng(0).permutation(np.reshape(columns["label"], (-1, 8)))
    windows = [np.random.default_rng(0).permutation(blocks[at : at + 256].ravel()) for at in range(0, len(blocks), 256)]
    assert distinct_classes(np.concatenate(windows)) >= 0.97 * full


def test_the_shuffle_follows_the_seed_and_not_the_machines(tmp_path):
    source, settings = numbers(tmp_path / "in.jsonl", 300), {"shuffle": True, "task_size": 600}
    build(source, tmp_path / "a", seed=1, **settings)
    for index in (2, 0, 1):
        build(source, tmp_path / "b", seed=1, task_index=index, task_count=3, **settings)
    build(source, tmp_path / "c", seed=2, **settings)
    assert read(tmp_path / "a") == read(tmp_path / "b") != read(tmp_path / "c")


def test_the_shuffle_loses_nothing_past_its_limit_of_runs(monkeypatch):
    monkeypatch.setattr(shuffling, "RUN_BYTES", 100)
    monkeypatch.setattr(shuffling, "SLICES", 4)
    mixed = []
    shuffle = shuffling.ExternalShuffle(
        lambda batch, _: mixed.extend(batch["n"].to_pylist()), lambda batch: batch, shuffling.seeded(0)
    )
    for start in range(0, 203, 7):
        shuffle.write(pa.record_batch({"n": np.arange(start, start + 7)}), start / 203)
    shuffle.finish()
    assert mixed != sorted(mixed) == list(range(203))
