"""The Ray Train example on two workers, whose loaders were pickled on the driver."""

import importlib.util
import json
import re
from types import SimpleNamespace

import pytest

from tests.frameworks.launching import run_python
from tests.frameworks.watching import TRAIN, VALID, assert_whole, order, seen

pytestmark = pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="Ray is not installed")


@pytest.fixture(scope="module")
def run(tmp_path_factory, train_url, valid_url):
    folder = tmp_path_factory.mktemp("ray")
    driver = ["-m", "tests.frameworks.ray_driver", folder, train_url, valid_url]
    job = run_python(*driver, RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.2")
    assert job.returncode == 0, job.stdout
    found = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    before, after = seen(folder / "before", 2), seen(folder / "after", 2)
    return SimpleNamespace(before=before, after=after, found=found, output=job.stdout)


def test_workers_get_disjoint_shares_of_both_datasets(run):
    assert_whole([batch for rank in run.before for batch in rank.train[0]], TRAIN, pads=1)
    assert_whole([batch for rank in run.before for batch in rank.valid[0]], VALID, pads=1)
    right, records = map(int, re.search(r"(\d+) of (\d+) right", run.output).groups())
    assert records == VALID and right > 0.8 * VALID


def test_killed_workers_come_back_at_the_last_checkpoint(run, train_url):
    for number, (before, after) in enumerate(zip(run.before, run.after, strict=True)):
        assert before.train[0] == order(train_url, 0, number, 2)
        assert 0 < len(before.train[1]) < len(before.train[0])
        assert after.train == [order(train_url, 1, number, 2)]


def test_batches_reach_the_device_named_on_the_driver(run):
    assert [rank["devices"] for rank in run.found] == [["meta"], ["meta"]]


@pytest.mark.parametrize(("loader", "workers"), [("stock", 0), ("stock with workers", 2), ("StreamLoader", 0)])
def test_a_checkpoint_by_steps_sees_through_the_wrapper_that_reads_ahead(run, train_url, loader, workers):
    for number, rank in enumerate(run.found):
        assert [len(before) for before, _ in rank[loader]] == [3, 9, 10]
        for epoch, (before, after) in enumerate(rank[loader]):
            assert before + after == order(train_url, epoch, number, 2, workers)
