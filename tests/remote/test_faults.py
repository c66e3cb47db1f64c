"""Workers that stall, crash, vanish with their node, and join in mid-epoch."""

import os
import signal
import subprocess
import sys
import time
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

from shardstream import ShardedIterableDataset, StreamLoader, WorkerError
from tests.remote.samples import (
    PATIENCE_SECONDS,
    Calls,
    draws,
    epoch,
    family,
    first_time,
    listening,
    plain,
    wait_gone,
    wait_until,
)
from tests.support.datasets import numbered


def augment(record):
    return {**record, "noise": draws()}


def test_a_stalled_worker_is_replaced_and_the_retry_draws_the_same(remote, tmp_path, caplog):
    def item(index):
        noise = draws()
        if index == 9 and first_time(tmp_path / "stalled"):
            torch.save(noise, tmp_path / "noise")
            time.sleep(10**4)
        return index, noise

    torch.manual_seed(1)
    indexes, noises = zip(*remote(Calls(40, item), 2, shuffle=True, timeout=2), strict=True)
    torch.manual_seed(1)
    assert epoch(indexes) == epoch(DataLoader(range(40), 2, shuffle=True))
    assert torch.equal(torch.cat(noises)[torch.cat(indexes) == 9][0], torch.load(tmp_path / "noise"))
    assert "took longer than the timeout of 2 seconds" in caplog.text
    wait_gone([int((tmp_path / "stalled").read_text())])


def test_a_stream_outlives_a_frozen_worker(remote, tmp_path):
    def freezing(record):
        if record["n"] == 25 and first_time(tmp_path / "frozen"):
            os.kill(os.getpid(), signal.SIGSTOP)
        return augment(record)

    url = numbered(tmp_path / "data", [30, 30])
    ours, theirs = (ShardedIterableDataset(url, batch_size=3, transform=each) for each in (freezing, augment))
    assert epoch(remote(ours, num_workers=2, timeout=3)) == epoch(StreamLoader(theirs, num_workers=2))
    wait_gone([int((tmp_path / "frozen").read_text())])


def test_retries_are_bounded(remote, tmp_path, tmp_path_factory):
    delivered = tmp_path_factory.mktemp("marks") / "delivered"

    def fatal(index):
        if index == 2:
            # A death is blamed on the worker's oldest unanswered batch, so the earlier replies must be in first.
            wait_until(delivered.exists, "the earlier batches")
            (tmp_path / str(os.getpid())).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    batches = iter(remote(Calls(3, fatal), max_retries=1))
    assert [int(next(batches)) for _ in range(2)] == [0, 1]
    delivered.touch()
    with pytest.raises(WorkerError, match=r"batch 2 failed in 2 tries.* died"):
        next(batches)
    assert len(list(tmp_path.iterdir())) == 2


class Watched:
    """An epoch in progress, whose batches come with the node that made them."""

    def __init__(self, loader):
        self.batches, self.nodes, self._rest = [], [], iter(loader)

    def take(self, count=None):
        for batch, node in islice(self._rest, count):
            self.batches.append(plain(batch))
            self.nodes.append(node)


def take_until(epochs, condition):
    """Slowly, so that the epochs last until a new worker has imported torch."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not all(condition(set(each.nodes)) for each in epochs):
        assert time.monotonic() < deadline
        time.sleep(PATIENCE_SECONDS / 500)
        for each in epochs:
            each.take(1)


def signed(batch):
    import ray

    return batch, ray.get_runtime_context().get_node_id()


def test_a_node_is_killed_and_the_worker_command_adds_one_in_mid_epoch(remote, cluster, tmp_path):
    url = numbered(tmp_path, [500, 20, 680])
    ours, theirs = (ShardedIterableDataset(url, batch_size=2, shuffle=True, transform=augment) for _ in range(2))
    order = torch.randperm(1200).tolist()
    mapped = remote(range(1200), 2, sampler=order, collate_fn=lambda items: signed(torch.tensor(items)))
    epochs = [Watched(mapped), Watched(remote(ours, num_workers=3, batch_transform=signed))]
    take_until(epochs, lambda nodes: len(nodes) == 2)
    cluster.kill_node()
    command = [sys.executable, "-m", "shardstream_cli", "worker", "--address", cluster.address, "--num-cpus", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
        try:
            assert "joined the cluster" in worker.stdout.readline()
            take_until(epochs, lambda nodes: len(nodes) == 3)
            processes = family(worker.pid)
            assert listening(processes) == {"127.0.0.1"}
        finally:
            worker.terminate()
            for each in epochs:
                each.take()
    cluster.add_node()
    assert worker.returncode == 0
    wait_gone([process.pid for process in processes])
    assert epochs[0].batches == epoch(DataLoader(range(1200), 2, sampler=order))
    assert epochs[1].batches == epoch(StreamLoader(theirs, num_workers=3))
