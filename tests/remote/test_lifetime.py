"""Waiting for workers, and leaving none behind."""

import gc
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from types import FunctionType

import pytest
from torch.utils.data import DataLoader

from shardstream import RemoteDataLoader, ShardedIterableDataset, WorkerError
from tests.remote.samples import Calls, running, wait_gone, wait_until
from tests.support.datasets import numbered
from tests.support.garbage import garbage

ROOT = Path(__file__).parents[2]


@pytest.fixture
def ray(cluster):
    """A connection of the user's own, which loaders must use and leave open."""
    import ray

    ray.init(cluster.address)
    yield ray
    assert ray.is_initialized()
    ray.shutdown()


def pool_threads():
    return [thread for thread in threading.enumerate() if thread.name == "shardstream"]


def assert_nothing_left(ray, pids):
    wait_gone(pids)
    wait_until(lambda: {actor["State"] for actor in ray._private.state.actors().values()} == {"DEAD"}, "no actor")
    assert not pool_threads()


def test_with_no_worker_it_says_so_and_gives_up(ray, caplog):
    taken = ray.util.placement_group([{"CPU": 1}] * 2)
    assert taken.wait(60)
    try:
        with pytest.raises(WorkerError, match=r"no worker came in 1\.5 seconds.*shardstream worker --address"):
            list(RemoteDataLoader([1], wait_timeout=1.5))
    finally:
        ray.util.remove_placement_group(taken)
    assert "is waiting for a worker" in caplog.text
    assert_nothing_left(ray, [])


def test_leaving_early_closing_and_collecting_leave_nothing(ray, tmp_path):
    """The loaders share their workers, which would outlive the test if any of the four ways kept its hold."""
    pids = Calls(50, lambda _: os.getpid())
    stream = ShardedIterableDataset(numbered(tmp_path, [50]), transform=lambda _: os.getpid())
    closed, collected = RemoteDataLoader(pids, num_workers=3), RemoteDataLoader(pids)
    seen = {int(pid) for loader in (closed, collected) for pid in loader}
    left = [RemoteDataLoader(pids), RemoteDataLoader(stream)]
    for loader in left:
        for pid in loader:
            seen.add(int(pid))
            break
    unfinished = iter(closed)
    closed.close()
    assert all(map(running, seen))
    del collected
    gc.collect()
    wait_until(lambda: not pool_threads(), "the pool to end")  # the collector does not wait for it
    assert_nothing_left(ray, seen)
    assert len(unfinished) == len(left[0]) == 50


def test_a_stock_loaders_forks_leave_the_trainers_dead_handles_alone(ray, tmp_path):
    """To finalise one of Ray's there is to write to the trainer's connection, after which Ray never answers it."""
    with RemoteDataLoader([1, 2], persistent_workers=True) as loader:
        iter(loader)
        with garbage(tmp_path / "finalised"):
            assert len(list(DataLoader(Calls(1, lambda _: gc.collect()), num_workers=1))) == 1
        assert (tmp_path / "finalised").read_text().split() == [str(os.getpid())]


def test_forks_and_the_collector_are_left_alone_once_ray_is_disconnected(cluster):
    def forks_are_frozen():
        return next(iter(DataLoader(Calls(1, lambda _: gc.get_freeze_count()), num_workers=1))) > gc.get_freeze_count()

    def callbacks():
        return [callback for callback in gc.callbacks if not isinstance(callback, FunctionType)]

    before = callbacks()
    with RemoteDataLoader([1], address=cluster.address, persistent_workers=True) as loader:
        iter(loader)
        assert forks_are_frozen() and len(callbacks()) > len(before)
    assert not forks_are_frozen() and len(callbacks()) <= len(before)


def test_the_collector_does_not_wait_for_ray(cluster, monkeypatch):
    """It may have interrupted code that holds a lock which disconnecting needs."""
    import ray

    held, shutdown, got_it = threading.Lock(), ray.shutdown, []
    monkeypatch.setattr(ray, "shutdown", lambda: (got_it.append(held.acquire(timeout=10)), shutdown()))
    cycle = [RemoteDataLoader([1], address=cluster.address, persistent_workers=True)]
    cycle.append(cycle)
    iter(cycle[0])
    assert ray.is_initialized()
    alive = weakref.ref(cycle[0])
    with held:
        del cycle
        gc.collect()
    assert alive() is None
    wait_until(lambda: not pool_threads(), "the pool to end")
    assert got_it == [True] and not ray.is_initialized()


def test_a_connection_that_the_user_makes_afresh_is_left_open(cluster):
    import ray

    from shardstream.workers.ray import pool

    with RemoteDataLoader([1], address=cluster.address, num_workers=1, persistent_workers=True) as loader:
        iter(loader)
        meeting = threading.Barrier(2, timeout=60)
        pool._latest.post(lambda: (meeting.wait(), meeting.wait()))  # so that it notices only afterwards
        meeting.wait()
        ray.shutdown()
        with ray.init(cluster.address):
            meeting.wait()
            wait_until(lambda: not pool_threads(), "the pool to notice")
            assert ray.is_initialized()
            assert len(list(loader)) == 1
            loader.close()
            assert ray.is_initialized()


def test_the_example_trains_on_fresh_crops(cluster):
    command = [sys.executable, ROOT / "examples" / "remote_augment.py", "--address", cluster.address, "--workers", "1"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    losses, pixels = zip(*re.findall(r"loss ([\d.]+), mean pixel ([\d.]+)", output), strict=True)
    assert len(set(pixels)) == 5
    assert float(losses[-1]) < float(losses[0])


def test_a_script_with_no_address_starts_ray_on_loopback_and_leaves_nothing_at_exit(tmp_path):
    """Without the setting that keeps the other tests' Ray on loopback, and so with no other network in reach."""
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    environment = dict(os.environ)
    if shutil.which("unshare") and subprocess.run([*isolated, "true"], capture_output=True).returncode == 0:
        del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
    else:
        isolated = []
    command = [*isolated, sys.executable, "-m", "tests.remote.script", tmp_path / "report"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    report = json.loads((tmp_path / "report").read_text())
    assert report["listening"] == ["127.0.0.1"]
    assert len(report["pids"]) > 3
    wait_gone(report["pids"])
