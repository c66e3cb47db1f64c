import gc
import os
import weakref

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
    import ray

    from shardstream import RemoteDataLoader
    from tests.remote.samples import Calls, wait_until

    made = weakref.WeakSet()

    def make(*arguments, **options):
        made.add(loader := RemoteDataLoader(*arguments, **{"address": cluster.address} | options))
        return loader

    with make(Calls(4, lambda _: os.getpid()), num_workers=2) as keeper:
        wait_until(lambda: len({int(pid) for pid in keeper}) == 2, "both workers")
        yield make
    for loader in list(made):
        loader.close()
    gc.collect()
    wait_until(lambda: not ray.is_initialized(), "the last loader to disconnect")
