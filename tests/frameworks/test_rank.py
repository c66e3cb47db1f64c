"""Where the rank comes from, and that it reaches the processes that read."""

import json
import os
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch.distributed as dist
import torch.multiprocessing
from torch.utils.data import DataLoader

from shardstream import ShardedIterableDataset, StreamLoader, UsageError
from tests.frameworks.watching import BATCH, ids_of, order


def read_as_rank(rank, dataset, folder, worker_start):
    """The ranks read different epochs, which they could not if they shared their parent's state."""
    assert "RANK" not in os.environ and "WORLD_SIZE" not in os.environ
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    stock = DataLoader(dataset, BATCH, num_workers=1, persistent_workers=True, multiprocessing_context=worker_start)
    passes = []
    for number, loader in enumerate([stock, stock, StreamLoader(dataset, num_workers=1)]):
        dataset.set_epoch(10 * rank + number)
        dist.barrier()
        passes.append([ids_of(batch["x"]) for batch in loader])
    Path(folder, f"{rank}.json").write_text(json.dumps(passes))
    dist.destroy_process_group()


def start_ranks(url, folder, rank_start, worker_start):
    dataset = ShardedIterableDataset(url, batch_size=BATCH, shuffle=True)
    assert sum(1 for _ in dataset) == len(dataset)  # the parent is a world of one, and has used the dataset
    torch.multiprocessing.start_processes(read_as_rank, (dataset, folder, worker_start), 2, start_method=rank_start)


@pytest.mark.parametrize(("rank_start", "worker_start"), [("fork", "spawn"), ("spawn", "fork")])
def test_the_process_group_alone_splits_a_dataset_made_by_the_parent(
    on_ranks, train_url, tmp_path, rank_start, worker_start
):
    on_ranks(1, start_ranks, train_url, tmp_path, rank_start, worker_start)
    for rank in range(2):
        passes = json.loads((tmp_path / f"{rank}.json").read_text())
        assert passes == [order(train_url, 10 * rank + number, rank, 2) for number in range(3)]


@pytest.fixture
def load_xla(monkeypatch):
    """A stand-in for torch_xla, with the three functions of its runtime that shardstream calls."""

    def load(ordinal, world_size, devices=1):
        runtime = ModuleType("torch_xla.runtime")
        runtime.global_ordinal, runtime.world_size = lambda: ordinal, lambda: world_size
        runtime.addressable_device_count = lambda: devices
        monkeypatch.setitem(sys.modules, "torch_xla", ModuleType("torch_xla"))
        monkeypatch.setitem(sys.modules, "torch_xla.runtime", runtime)

    return load


def read(dataset):
    dataset.set_epoch(0)
    return [ids_of(batch["x"]) for batch in StreamLoader(dataset)]


def test_the_order_of_lookup(train_url, tmp_path, monkeypatch, load_xla):
    dataset = ShardedIterableDataset(train_url, batch_size=BATCH, shuffle=True)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert read(dataset) == order(train_url, 0, 1, 2)
    load_xla(3, 4)
    assert read(dataset) == order(train_url, 0, 3, 4)
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/meeting", rank=0, world_size=1)
    try:
        assert read(dataset) == order(train_url, 0, 0, 1)
        assert len(ShardedIterableDataset(train_url, rank=2, world_size=7)) == len(dataset) // 7
    finally:
        dist.destroy_process_group()


def test_xla_ranks_that_are_threads_must_be_named(train_url, load_xla):
    load_xla(3, 8, devices=2)
    with pytest.raises(UsageError, match=r"rank=xr\.global_ordinal\(\)"):
        read(ShardedIterableDataset(train_url, batch_size=BATCH))
    load_xla(0, 1, devices=4)  # one process that drives several chips is one rank
    assert read(ShardedIterableDataset(train_url, batch_size=BATCH, shuffle=True)) == order(train_url, 0, 0, 1)
