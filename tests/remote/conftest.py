import os
from functools import partial

import pytest

from tests.support.ray_cluster import running_cluster


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    """Two nodes with a CPU each. A test that kills a node adds another."""
    with running_cluster(tmp_path_factory.mktemp("ray-home")) as nodes:
        yield nodes


@pytest.fixture(scope="module")
def remote(cluster):
    """RemoteDataLoader on the cluster. One loader stays open, so that the others find workers with torch imported."""
    from shardstream import RemoteDataLoader
    from tests.remote.samples import Calls, wait_until

    make = partial(RemoteDataLoader, address=cluster.address)
    with make(Calls(4, lambda _: os.getpid()), num_workers=2) as keeper:
        wait_until(lambda: len({int(pid) for pid in keeper}) == 2, "both workers")
        yield make
