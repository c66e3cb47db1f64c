"""Datasets that tell where they ran, or fail on cue, and ways to compare batches."""

import os
import random
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch

PATIENCE_SECONDS = 90


class Sample(NamedTuple):
    index: int
    pixels: torch.Tensor


class Squares(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"sample": Sample(index, torch.full((20, 20), float(index))), "name": f"#{index}", "n": np.int16(index)}


class Calls(torch.utils.data.Dataset):
    """Each item is what `function` makes of its index."""

    def __init__(self, size, function):
        self.size, self.function = size, function

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.function(index)


def draws():
    return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])


def first_time(marker: Path) -> bool:
    """True for one process only, whose id is left in the file."""
    try:
        with open(marker, "x") as file:
            file.write(str(os.getpid()))
    except FileExistsError:
        return False
    return True


def plain(batch):
    """A batch as values that compare with ==, types included."""
    if isinstance(batch, torch.Tensor):
        return batch.dtype, batch.tolist()
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    return (type(batch), [plain(item) for item in batch]) if isinstance(batch, (list, tuple)) else batch


def epoch(loader):
    return [plain(batch) for batch in loader]


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.05)


def running(pid) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_gone(pids):
    wait_until(lambda: not any(map(running, pids)), f"processes {pids} to end")


def family(pid=None) -> list[psutil.Process]:
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def listening(processes) -> set[str]:
    found = set()
    for process in processes:
        try:
            found |= {link.laddr.ip for link in process.net_connections() if link.status == psutil.CONN_LISTEN}
        except psutil.NoSuchProcess:
            continue
    return {ip.removeprefix("::ffff:") for ip in found}
