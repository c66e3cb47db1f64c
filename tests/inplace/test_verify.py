"""`verify` lists all damage and stray files."""

import json
import os

import pytest

import shardstream
from shardstream.datasets.opening import open_catalog
from shardstream.errors import NotFoundError
from shardstream.manifest import manifest_path
from shardstream.storage import Store
from shardstream.tools.verify import verify
from tests.inplace.test_opening import FORMATS, loose_shards, publish
from tests.parquet.test_damage import chunk_offset, flip
from tests.support.datasets import numbered


def places(report):
    return [os.path.basename(line.replace(",", ":").partition(":")[0]) for line in report.damage]


@pytest.mark.parametrize("shard_format", FORMATS)
def test_a_built_dataset_is_sound_and_has_no_strays(tmp_path, bucket, shard_format):
    (tmp_path / "a.csv").write_text("n\n1\n2\n")
    shardstream.build(tmp_path / "a.csv", bucket.url, format=shard_format, workers=1, storage_options=bucket.options)
    progress = []
    report = verify(bucket.url, storage_options=bucket.options, on_progress=lambda *step: progress.append(step))
    assert (report.ok, report.strays, report.format, report.version, report.records) == (True, [], shard_format, 1, 2)
    assert progress == [(0, report.bytes), (report.bytes, report.bytes)]
    assert json.loads(json.dumps(report.to_json()))["ok"] is True


@pytest.mark.parametrize("shard_format", FORMATS)
def test_all_damage_is_listed_in_order(tmp_path, shard_format):
    shards = list(open_catalog(numbered(tmp_path, [500] * 6, shard_format)).manifest.shards())
    flip(tmp_path / shards[0].path, 8 * 1000)
    os.truncate(tmp_path / shards[1].path, 100)
    (tmp_path / shards[2].path).unlink()
    (tmp_path / shards[3].index_path).unlink()
    flip(tmp_path / shards[4].index_path, 200)
    names = [shard.path for shard in shards[:3]] + [os.path.basename(shard.index_path) for shard in shards[3:5]]
    assert places(verify(tmp_path, workers=3)) == names
    assert places(verify(tmp_path, quick=True)) == names[1:4]


def test_each_damaged_part_of_a_parquet_shard_is_listed(tmp_path):
    numbered(tmp_path, [3000], "parquet")
    path = tmp_path / "part-00000.parquet"
    for offset in [chunk_offset(path, 1) + 99, chunk_offset(path, 4) + 2, path.stat().st_size - 50, 1]:
        flip(path, 8 * offset)
    damage = verify(tmp_path).damage
    parts = ["bytes 0 to 4", "row group 1:", "row group 4:", "footer"]
    assert [part in line for part, line in zip(parts, damage, strict=True)] == [True] * 4


def test_strays_are_files_in_no_version(tmp_path, serve):
    first = open_catalog(numbered(tmp_path, [2, 3], "tfrecord", text_index=True)).manifest
    publish(tmp_path, first, [first.shard(1)], version=2)
    strays = [".part-9.tfrecord.0123456789abcdef.tmp", "_shardstream/index/gone.idx", "part-9.tfrecord"]
    for path in [*strays, ".DS_Store", "_shardstream/work/0-1/receipts/0.json"]:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(b"x")
    report = verify(tmp_path)
    assert (report.ok, report.strays, report.records) == (True, strays, 3)
    server = serve(tmp_path)
    report = verify(server.url, storage_options=server.options, version=1)
    assert (report.ok, report.strays, report.records) == (True, None, 5)
    with pytest.raises(NotFoundError, match="no version 3"):
        verify(tmp_path, version=3)


def test_damaged_and_missing_manifests_are_listed(tmp_path):
    first = open_catalog(numbered(tmp_path, [2, 3], "parquet")).manifest
    for version in (2, 3, 4):
        publish(tmp_path, first, first.shards(), version=version)
    Store(tmp_path).delete([manifest_path(1), "part-00001.parquet"])
    for version in (2, 4):
        flip(tmp_path / manifest_path(version), 900)
    report = verify(tmp_path)
    assert places(report) == [*(f"manifest-00000{version}.json" for version in (1, 2, 4)), "part-00001.parquet"]
    assert (report.version, report.strays) == (3, None)


@pytest.mark.parametrize("shard_format", FORMATS)
def test_shards_in_place_are_each_checked(tmp_path, shard_format):
    paths = loose_shards(tmp_path, shard_format, [500] * 3)
    assert (verify(tmp_path).ok, verify(paths).records, verify(tmp_path, quick=True).ok) == (True, 1500, True)
    os.truncate(paths[0], paths[0].stat().st_size - 3)
    flip(paths[2], 8 * 1000)
    assert places(verify(tmp_path)) == [paths[0].name, paths[2].name]
