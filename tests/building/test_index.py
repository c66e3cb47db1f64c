import json
import shutil

import numpy as np
import pytest

from shardstream import BuildError, DamagedError, ShardWriter, UsageError, build
from shardstream.storage import Store
from shardstream.tools.index import index
from tests.building.helpers import cli, manifest_of, numbers, read, snapshot
from tests.support.datasets import numbered


def loose(folder, format, sizes=(30, 1, 200)):
    numbered(folder, sizes, format)
    shutil.rmtree(folder / "_shardstream")
    return folder


@pytest.mark.parametrize("format", ["tfrecord", "parquet"])
def test_indexing_touches_no_shard_and_publishes_again_only_when_they_change(tmp_path, format):
    folder = loose(tmp_path / "data", format)
    before = snapshot(folder)
    assert index(folder, workers=2).records == 231
    assert snapshot(folder).items() >= before.items()
    assert all(shard.checksum and shard.index for shard in manifest_of(folder).shards())
    assert index(folder).state == "unchanged"
    (folder / f"part-00002.{format}").unlink()
    assert index(folder).version == 2
    assert read(folder)["n"] == list(range(31))
    with pytest.raises(BuildError, match="nothing can be appended"):
        build([{"n": 1}], folder, format, append=True)


def test_an_array_job_indexes_a_read_only_source_into_another_folder(tmp_path, minio):
    folder = loose(tmp_path / "data", "tfrecord")
    source = Store(f"{minio.url}/data", minio.options)
    for path in folder.iterdir():
        source.create(path.name, path.read_bytes())
    listed, out = source.list(), tmp_path / "index"
    settings = {"text_index": True, "task_count": 2, "storage_options": minio.options}
    results = [index(f"{source.url}/*.tfrecord", out, task_index=number, **settings) for number in (1, 0)]
    assert [result.state for result in results] == ["unfinished", "published"]
    assert (manifest_of(out).root, source.list()) == (source.url, listed)
    assert read(out, minio.options)["n"] == list(range(231))
    assert len((out / "_shardstream/text-index/part-00002.tfrecord.idx").read_text().splitlines()) == 200


def test_a_failed_index_leaves_the_shards_readable(tmp_path):
    folder = loose(tmp_path / "data", "tfrecord")
    path = folder / "part-00002.tfrecord"
    whole = path.read_bytes()
    path.write_bytes(whole[:-3])
    with pytest.raises(DamagedError, match=path.name):
        index(folder)
    path.write_bytes(whole)
    assert len(read(folder)["n"]) == index(folder).records == 231


@pytest.mark.parametrize("format", ["tfrecord", "parquet"])
@pytest.mark.parametrize("raw_arrays", [False, True])
def test_a_built_datasets_lost_index_is_made_again(tmp_path, format, raw_arrays):
    with ShardWriter(tmp_path, format, raw_arrays=raw_arrays) as writer:
        for n in range(20):
            writer.write({"n": np.uint8(n), "x": n / 3, "grid": np.full((2, n % 3), n, np.int16), "more": {"a": n}})
    before = read(tmp_path)
    assert index(tmp_path).state == "unchanged"
    (tmp_path / manifest_of(tmp_path).shard(0).index_path).unlink()
    index(tmp_path)
    assert read(tmp_path) == before


def test_what_cannot_be_indexed_in_place_is_refused(tmp_path):
    folder = loose(tmp_path / "data", "parquet")
    build(
        numbers(tmp_path / "in.jsonl", 400),
        tmp_path / "half",
        shard_size=2000,
        task_size=999,
        task_index=0,
        task_count=2,
    )
    before = snapshot(tmp_path)
    with pytest.raises(UsageError, match=r"only part of.*--out"):
        index(f"{folder}/part-00000.*")
    with pytest.raises(UsageError, match="TFRecord only"):
        index(folder, text_index=True)
    with pytest.raises(BuildError, match="unfinished build"):
        index(tmp_path / "half")
    with pytest.raises(BuildError, match="not empty"):
        index(folder, tmp_path)
    assert snapshot(tmp_path) == before


def test_a_listing_of_loose_files_is_saved(tmp_path):
    for name in ("b.txt", "a/1.txt"):
        numbers(tmp_path / "files" / name, 1)
    assert (
        json.loads(cli("index", tmp_path / "files", "--files", "--out", tmp_path / "saved", "--json").stdout)["records"]
        == 2
    )
    numbers(tmp_path / "files" / "c.txt", 1)
    assert read(tmp_path / "saved")["path"] == ["a/1.txt", "b.txt"]
    assert [index(tmp_path / "files", tmp_path / "saved", files=True).version for _ in range(2)] == [2, 2]
    assert read(tmp_path / "saved")["data"] == [b'{"n": 0}\n'] * 3


def test_one_file_among_others_of_another_format_is_sent_to_out(tmp_path):
    folder = loose(tmp_path / "data", "parquet")
    loose(folder / "other", "tfrecord")
    with pytest.raises(UsageError, match=r"only part of.*--out"):
        index(min(folder.glob("*.parquet")))
