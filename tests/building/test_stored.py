"""A build that an earlier release left unfinished can be inspected and finished."""

import shutil

import pytest

from shardstream import DataError, build
from shardstream.building.status import build_status
from shardstream.storage import Store
from tests.building.helpers import ROOT, read, strays

# The golden build is this source's, with tasks 0 and 2 done (a shard and a spill), task 1 failed, and task 3 missing.
RECORDS = [{"n": n, "text": "x" * (n < 10) * 100} if n != 25 else {"n": "bad"} for n in range(40)]


@pytest.fixture
def out(tmp_path):
    return shutil.copytree(ROOT / "tests" / "golden" / "building" / "unfinished-v1", tmp_path / "out")


def test_the_golden_build_is_read_and_finished(out):
    (status,) = build_status(Store(out))
    assert (status.done, status.missing, status.records) == ([0, 2], [3], 19)
    assert [(failure.task, failure.error) for failure in status.failed] == [("000001", "the machine was lost")]
    assert [item.input for item in status.skipped] == ["the source, item 25"]
    shutil.rmtree(next(out.glob("_shardstream/work/*/failures")))
    settings = {name: status.settings[name] for name in ("format", "schema", "shard_size", "task_size")}
    assert build(RECORDS, out, max_errors=1, task_index=1, task_count=2, **settings).state == "published"
    kept = RECORDS[:25] + RECORDS[26:]
    assert read(out) == {name: [record[name] for record in kept] for name in ("n", "text")}
    assert not strays(out)


def test_a_newer_plan_says_to_upgrade(out):
    path = out / "_shardstream" / "plans" / "0-1.json"
    path.write_text(path.read_text().replace('"format_version":1', '"format_version":2'))
    with pytest.raises(DataError, match="Upgrade shardstream"):
        build_status(Store(out))
