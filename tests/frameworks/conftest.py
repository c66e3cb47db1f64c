import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.frameworks.launching import fork_ranks
from tests.frameworks.watching import TRAIN_SHARDS, VALID_SHARDS, write_labelled


@pytest.fixture(scope="package")
def train_url(tmp_path_factory):
    return write_labelled(tmp_path_factory.mktemp("train"), TRAIN_SHARDS, "tfrecord")


@pytest.fixture(scope="package")
def valid_url(tmp_path_factory):
    return write_labelled(tmp_path_factory.mktemp("valid"), VALID_SHARDS, "parquet")


@pytest.fixture(scope="package")
def on_ranks():
    """`on_ranks(world_size, function, *arguments)` calls a module's function on each rank, and lists the results."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda size, function, *arguments: pool.submit(fork_ranks, size, function, arguments).result()
