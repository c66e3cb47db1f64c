"""From what a user names to a catalog."""

import gzip
import pickle
import shlex
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardstream import Files
from shardstream.datasets import opening
from shardstream.datasets.finding import find_shards
from shardstream.datasets.opening import open_catalog
from shardstream.errors import DamagedError, DataError, NotFoundError, UsageError
from shardstream.manifest import Manifest, encode_manifest, manifest_path
from shardstream.storage import Store
from tests.parquet.helpers import read
from tests.support.datasets import numbered

FORMATS = ["parquet", "tfrecord"]
BUILT = "part-0-1-000000-0000-0123456789ab.parquet"


def loose_shards(folder, shard_format="parquet", sizes=(2, 3, 4)):
    numbered(folder, sizes, shard_format)
    shutil.rmtree(folder / "_shardstream")
    return sorted(folder.iterdir())


def ids(source, **options):
    return read(source, ["n"], **options)["n"].tolist()


def publish(folder, first, shards, **settings):
    manifest = Manifest.of(first.format, first.schema, shards, **settings)
    Store(folder).create(manifest_path(manifest.version), encode_manifest(manifest))


def test_the_newest_or_a_pinned_version_is_found_without_listing(tmp_path, serve):
    first = open_catalog(numbered(tmp_path, [2, 3], "parquet")).manifest
    publish(tmp_path, first, [first.shard(1)], version=2)
    server = serve(tmp_path)
    assert ids(server.url, storage_options=server.options) == ids([tmp_path]) == [2, 3, 4]
    assert ids(server.url, storage_options=server.options, version=1) == [0, 1, 2, 3, 4]
    with pytest.raises(NotFoundError, match="newest version is 2"):
        open_catalog(tmp_path, version=3)
    for version in (-1, "1", True):
        with pytest.raises(UsageError, match="version"):
            open_catalog(tmp_path, version=version)


def test_a_manifest_may_lie_apart_from_its_shards(tmp_path):
    loose_shards(tmp_path / "data")
    found = open_catalog(tmp_path / "data").manifest
    publish(tmp_path / "home", found, found.shards(), root=str(tmp_path / "data"))
    assert ids(tmp_path / "home") == list(range(9))


@pytest.mark.parametrize("shard_format", FORMATS)
def test_every_way_to_name_shards(tmp_path, shard_format):
    folder = tmp_path / "my [é] data"
    paths = loose_shards(folder, shard_format)
    for source in (folder, f"{folder}/", folder / "part-*", f"{folder}/part-{{00000..00002}}.{shard_format}", paths):
        catalog = pickle.loads(pickle.dumps(open_catalog(source)))
        assert (catalog.manifest.format, catalog.manifest.version) == (shard_format, 0)
        assert ids(catalog) == list(range(9))
    assert ids(paths[1]) == [2, 3, 4]
    assert ids((paths[1], str(paths[0]))) == [2, 3, 4, 0, 1]


@pytest.mark.parametrize("shard_format", FORMATS)
def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path, bucket, shard_format):
    store = Store(bucket.url, bucket.options)
    for path in loose_shards(tmp_path / "here", shard_format):
        store.create(path.name, path.read_bytes())
    there = open_catalog(bucket.url, storage_options=bucket.options)
    assert ids(there) == list(range(9))
    assert there.manifest.fingerprint == open_catalog(tmp_path / "here").manifest.fingerprint
    numbered(tmp_path / "other", [2, 3, 4], shard_format, first=1)
    assert there.manifest.fingerprint != open_catalog(tmp_path / "other" / "part-*").manifest.fingerprint


def test_parquet_is_opened_from_its_footers_many_at_once(tmp_path, serve):
    numbered(tmp_path, [100] * 8, "parquet", filler_bytes=4000, expected_bytes=2**30)
    server = serve(tmp_path, latency=0.02)
    catalog = open_catalog(f"{server.url}/part-{{00000..00007}}.parquet", storage_options=server.options)
    assert server.bytes_sent < 0.06 * catalog.manifest.bytes
    assert server.most_at_once > 1


def test_a_right_to_read_one_file_is_enough(tmp_path, serve):
    paths = loose_shards(tmp_path)
    server = serve(tmp_path)
    server.inject(403, times=None, path="_shardstream")
    assert ids(f"{server.url}/{paths[0].name}?signature=secret", storage_options=server.options) == [0, 1]


def test_content_decides_the_format(tmp_path):
    tables, records = loose_shards(tmp_path / "p"), loose_shards(tmp_path / "t", "tfrecord")
    for path, name in zip(tables, ["000000_0", "_1.json", "x.tfrecord"], strict=True):
        path.rename(path.with_name(name))
    records[0].write_bytes(gzip.compress(records[0].read_bytes()))
    records[2].rename(records[2].with_suffix(".parquet"))
    (tmp_path / "t" / "part-00003.tfrecord").touch()
    assert ids(tmp_path / "p") == ids(tmp_path / "t") == list(range(9))
    with pytest.raises(DataError, match=r"both Parquet \(p/000000_0\) and TFRecord"):
        open_catalog(tmp_path)


@pytest.mark.parametrize("shard_format", FORMATS)
def test_sidecars_are_skipped(tmp_path, shard_format):
    paths = loose_shards(tmp_path, shard_format)
    names = ["_stats.pb", "README", "dataset_info.json", f"{paths[0].name}.crc", f"{paths[0].name}.idx", "_started_1"]
    for name in names:
        (tmp_path / name).write_text("0 16\n")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "notes.txt").write_text("PAR1 is how Parquet starts")
    pq.write_metadata(pa.schema({"n": pa.int64()}), tmp_path / "_common_metadata")
    for source in (tmp_path, sorted(tmp_path.iterdir())):
        assert [entry.path for entry in find_shards(source)[1]] == [path.name for path in paths]


@pytest.mark.parametrize(
    ("shard_format", "content", "cause"),
    [
        ("parquet", b"", "empty"),
        ("parquet", b"PAR1 and then nothing", "cut short"),
        ("parquet", b"\0" * 100, "does not start like one"),
        ("tfrecord", b"\1" * 100, "does not start like one"),
        ("tfrecord", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
    ],
)
@pytest.mark.parametrize("name", ["part-00009.{}", "_9.{}", "000009_0"])
def test_a_damaged_shard_is_never_skipped(tmp_path, shard_format, content, cause, name):
    loose_shards(tmp_path, shard_format)
    (tmp_path / name.format(shard_format)).write_bytes(content)
    with pytest.raises(DataError, match=f"{name.format(shard_format)}.*{cause}"):
        open_catalog(tmp_path)


def test_partial_output_stays_invisible(tmp_path):
    paths = loose_shards(tmp_path / "a" / "out")
    paths[0].rename(paths[0].with_name(BUILT))
    Store(tmp_path / "a" / "out").create("_shardstream/plans/0-1.json", b"{}")
    for source in ("a/out", "a/out/*.parquet", "a", ""):
        with pytest.raises(DataError, match=r"out holds a build that has not finished.*same `shardstream build`"):
            open_catalog(tmp_path / source)


def test_an_unfinished_index_hides_nothing(tmp_path):
    loose_shards(tmp_path)
    Store(tmp_path).create("_shardstream/plans/index-1.json", b"{}")
    assert ids(tmp_path) == list(range(9))


def test_a_glob_does_not_pick_up_a_datasets_strays(tmp_path):
    numbered(tmp_path, [2], "parquet")
    shutil.copy(tmp_path / "part-00000.parquet", tmp_path / BUILT)
    assert ids(tmp_path) == [0, 1]
    with pytest.raises(DataError, match="no published version"):
        open_catalog(tmp_path / "*.parquet")


def test_several_datasets_call_for_mix(tmp_path):
    folders = [numbered(tmp_path / name, [2], "parquet") for name in ("train", "val")]
    for source in (folders, tmp_path, [Files(tmp_path), folders[0]]):
        with pytest.raises(UsageError, match="Mix"):
            open_catalog(source)


def test_a_table_with_a_log_is_refused(tmp_path):
    paths = loose_shards(tmp_path)
    Store(tmp_path).create("_delta_log/00000000000000000000.json", b"{}")
    with pytest.raises(DataError, match="Delta"):
        open_catalog(tmp_path)
    assert ids(paths[:2]) == [0, 1, 2, 3, 4]


def test_a_long_scan_is_left_to_the_index_command(tmp_path, monkeypatch):
    folder = tmp_path / "it's here"
    paths = loose_shards(folder, "tfrecord", [1, 1])
    monkeypatch.setattr(opening, "MAX_SCAN_BYTES_LOCAL", 10)
    for source, more in [(folder, []), (folder / "*.tfrecord", ["--out", "shardstream-index"])]:
        with pytest.raises(DataError) as refusal:
            open_catalog(source)
        assert shlex.split(str(refusal.value).splitlines()[1]) == ["shardstream", "index", str(source), *more]
    for path in paths:
        path.with_suffix(".idx").write_text(f"0 {path.stat().st_size}\n")
    assert ids(folder) == [0, 1]


def test_loose_files(tmp_path):
    (tmp_path / "a.png").write_bytes(b"pixels")
    assert read(Files(tmp_path)) == {"path": ["a.png"], "data": [b"pixels"]}
    with pytest.raises(DataError, match=r"no Parquet or TFRecord shards.*a.png.*Files"):
        open_catalog(tmp_path)


def test_missing_and_empty_sources(tmp_path):
    cases = [(tmp_path / "absent", NotFoundError), (tmp_path / "*.pq", NotFoundError), (tmp_path, DataError)]
    for source, kind in [*cases, ([], UsageError), (7, UsageError), (b"path", UsageError)]:
        with pytest.raises(kind):
            open_catalog(source)
    (tmp_path / "a.parquet").touch()
    with pytest.raises(DamagedError, match=r"a.parquet.*empty"):
        open_catalog(tmp_path)
