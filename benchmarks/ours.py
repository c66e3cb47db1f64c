"""shardstream as a contender, with its defaults."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from itertools import count

from benchmarks.contender import Epoch, Job, needs
from benchmarks.workloads import WORKLOADS

_READING = (
    "shardstream.training.loader",
    "shardstream.formats.tfrecord.reading",
    "shardstream.formats.parquet",
    "fsspec",
)


@needs(*_READING, "pyarrow.compute", "pandas", "fsspec.implementations.http")
def stream_loader(job: Job) -> Epoch:
    from shardstream import ShardedIterableDataset, StreamLoader

    dataset = ShardedIterableDataset(job.path, batch_size=WORKLOADS[job.workload].batch_size, shuffle=True)
    return StreamLoader(dataset, **job.settings).__iter__


@needs(*_READING)
def stock_loader(job: Job) -> Epoch:
    from torch.utils.data import DataLoader

    from shardstream import ShardedIterableDataset

    dataset = ShardedIterableDataset(job.path, batch_size=WORKLOADS[job.workload].batch_size, shuffle=True)
    loader, epochs = DataLoader(dataset, batch_size=dataset.batch_size), count()
    return lambda: dataset.set_epoch(next(epochs)) or loader


@needs("shardstream.building.api")
def build(job: Job) -> Epoch:
    import shardstream

    def run() -> Iterator[int]:
        with tempfile.TemporaryDirectory(dir=f"{job.path}/..") as out:
            yield shardstream.build(job.path, out, workers=2, **job.settings).records

    return run
