"""Datasets whose features spell each record's id, and a hook that notes what a model is really given."""

import importlib.util
import json
import os
import signal
import sys
from collections import Counter
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist

from shardstream import ShardedIterableDataset, StreamLoader
from shardstream.columns.schema import Column
from tests.support.datasets import write_dataset

ROOT = Path(__file__).parents[2]
BATCH = 16  # as in the examples
TRAIN_SHARDS, VALID_SHARDS = [10, 10, 10, 271], [1, 64]
TRAIN, VALID = sum(TRAIN_SHARDS), sum(VALID_SHARDS)  # on two ranks: 10 steps and 3, each with one pad
_SCALE = 1024
# A rank can hang inside torch when DDP, being freed, holds the last reference to a gloo group. So it never does here.
_groups = set()


def write_labelled(folder, sizes, format) -> str:
    """`x[0]` is the id over 1024, and `y` is the sign of `x[1]`."""
    x = np.random.default_rng(0).normal(size=(sum(sizes), 8)).astype(np.float32)
    x[:, 0] = np.arange(len(x)) / _SCALE
    table = pa.record_batch({"x": pa.array(list(x)), "y": (x[:, 1] > 0).astype(np.int64)})
    shards = [[table.slice(start, size)] for start, size in zip(np.cumsum([0, *sizes]), sizes, strict=False)]
    return write_dataset(folder, format, shards, (Column("x", pa.float32(), (8,)), Column("y", pa.int64())))


def ids_of(x) -> list[int]:
    return (x[:, 0] * _SCALE).round().long().tolist()


def order(url, epoch, rank, world_size, workers=0) -> list[list[int]]:
    """The batches that the examples' training dataset gives a rank outside any framework."""
    dataset = ShardedIterableDataset(url, batch_size=BATCH, shuffle=True, rank=rank, world_size=world_size)
    dataset.set_epoch(epoch)
    return [ids_of(batch["x"]) for batch in StreamLoader(dataset, num_workers=workers)]


def assert_whole(batches, records, pads):
    """Every id is there, and only `pads` come again."""
    counts = Counter(id for batch in batches for id in batch)
    assert sorted(counts) == list(range(records))
    assert counts.total() == records + pads


def watch(folder, die_at=None):
    """Log each batch that reaches a Linear layer. SIGKILL this process in place of training step `die_at`, from 0."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    steps = 0

    def note(module, inputs):
        nonlocal steps
        if not isinstance(module, torch.nn.Linear):
            return
        if dist.is_initialized():
            _groups.add(dist.group.WORLD)
        if training := torch.is_grad_enabled():
            if steps == die_at:
                os.kill(os.getpid(), signal.SIGKILL)
            steps += 1
        with open(Path(folder, f"{dist.get_rank() if dist.is_initialized() else 0}.jsonl"), "a") as log:
            print(json.dumps(["train" if training else "valid", ids_of(inputs[0])]), file=log)

    return torch.nn.modules.module.register_module_forward_pre_hook(note)


class Seen:
    """One rank's log. `train` and `valid` hold a list of batches for each unbroken run of that kind."""

    def __init__(self, folder, rank):
        path = Path(folder, f"{rank}.jsonl")
        entries = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        runs = [(kind, [ids for _, ids in run]) for kind, run in groupby(entries, key=lambda entry: entry[0])]
        self.shape = [(kind, len(batches)) for kind, batches in runs]
        self.train = [batches for kind, batches in runs if kind == "train"]
        self.valid = [batches for kind, batches in runs if kind == "valid"]
        self.steps = [batch for batches in self.train for batch in batches]


def seen(folder, world_size) -> list[Seen]:
    return [Seen(folder, rank) for rank in range(world_size)]


def load_example(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_example(name, log, *arguments, die_at=None):
    watch(log, die_at)
    sys.argv = [f"{name}.py", *map(str, arguments)]
    load_example(name).main()


if __name__ == "__main__":
    run_example(*sys.argv[2:], die_at=json.loads(sys.argv[1]))
