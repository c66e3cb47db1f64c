"""A deleted manifest hides neither the later versions nor a new append."""

import shutil

import pytest

import shardstream
from shardstream import ShardedIterableDataset, ShardWriter, UsageError
from shardstream.storage import Store
from tests.inspection.commands import text
from tests.pitfalls.helpers import build, column, said


def append(url, values, options=None):
    with ShardWriter(url, append=True, storage_options=options) as writer:
        for n in values:
            writer.write({"n": n})


def versions(url, count, missing, options=None):
    for version in range(count):
        append(url, range(10 * version, 10 * version + 10), options)
    Store(url, options).delete([f"_shardstream/manifest-{version:06d}.json" for version in missing])
    return str(url)


@pytest.mark.parametrize("missing", [[2], [1], [1, 2]])
def test_the_newest_version_opens_and_takes_the_append(bucket, missing):
    url, options = versions(bucket.url, 3, missing, bucket.options), bucket.options
    assert column(url, "n", storage_options=options) == list(range(30))
    with pytest.warns(UserWarning, match=f"manifest-00000{missing[0]}.json is missing.*version=4"):
        append(url, [30], options)
    assert column(url, "n", storage_options=options) == list(range(31))


def test_a_web_server_is_probed_past_a_gap(tmp_path, serve):
    versions(tmp_path / "data", 6, [2, 4])
    assert ShardedIterableDataset(f"{serve(tmp_path).url}/data").version == 6


def test_an_append_that_may_not_list_still_reaches_the_newest_version(tmp_path, monkeypatch):
    url, walk = versions(tmp_path / "data", 4, [2, 3]), Store.walk

    def refusing(self, *arguments, **options):
        if options.get("stem") == "manifest-":
            raise shardstream.AccessError("listing is denied")
        return walk(self, *arguments, **options)

    monkeypatch.setattr(Store, "walk", refusing)
    append(url, [40])
    assert column(url, "n") == list(range(41))


def test_a_dataset_without_its_first_manifest_is_still_one(tmp_path):
    url = versions(tmp_path / "all" / "data", 2, [1])
    assert build(url, tmp_path / "copy").records == 20
    with pytest.raises(UsageError, match="takes in the dataset"):
        ShardedIterableDataset(tmp_path / "all")


def test_verify_names_an_append_that_went_into_a_gap(tmp_path):
    url = versions(tmp_path / "data", 1, [])
    other = shutil.copytree(url, tmp_path / "other")
    append(other, [99])
    append(url, [10])
    append(url, [11])
    shutil.copytree(other, url, dirs_exist_ok=True)
    with said():
        assert "manifest-000002.json: later versions lack the records" in text("verify", url, code=1)
