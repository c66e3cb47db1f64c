import multiprocessing
import threading

import pytest

from tests.support.datasets import numbered


@pytest.fixture(scope="session")
def thousand(tmp_path_factory):
    """1,000 records in 16 files."""
    return numbered(tmp_path_factory.mktemp("thousand"), [63] * 8 + [62] * 8, filler_bytes=100)


@pytest.fixture(scope="session")
def hundred(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("hundred"), [30, 1, 70], filler_bytes=300)


@pytest.fixture(params=["tfrecord", "parquet"])
def format(request):
    return request.param


@pytest.fixture
def leftovers():
    """Call it for the loader threads and child processes that have appeared since the test began."""

    def running():
        return {t for t in threading.enumerate() if t.name == "shardstream"} | set(multiprocessing.active_children())

    before = running()
    return lambda: running() - before
