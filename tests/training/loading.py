"""Running loaders, and the transforms that spawned workers must be able to import."""

import os
import random
import signal
import time

import numpy as np
import torch
from torch.utils.data import DataLoader

from shardstream import ShardedIterableDataset, StreamLoader


def dataset(source, **arguments):
    return ShardedIterableDataset(source, **{"batch_size": 8, "with_ids": True} | arguments)


def stock(train, workers=0, **arguments):
    return DataLoader(train, batch_size=train.batch_size, num_workers=workers, **arguments)


def fast(train, workers=0, **arguments):
    return StreamLoader(train, num_workers=workers, **arguments)


def numbers(batches):
    """The `n` of each batch, as lists."""
    return [batch["n"].tolist() for batch in batches]


def real(batches):
    return [n for batch in batches for n in batch["n"][~batch["__pad__"]].tolist()]


def add_noise(record):
    return record | {"noise": np.array([random.random(), np.random.random(), torch.rand(()).item()])}


def add_pid(record):
    return record | {"pid": os.getpid()}


def fail_on_37(record):
    return record | {"ratio": 1 / (int(record["n"]) - 37)}


def die_on_37(record):
    if record["n"] == 37:
        os.kill(os.getpid(), signal.SIGKILL)
    return record


def stall_from_37(record):
    if record["n"] >= 37:
        time.sleep(600)
    return record
