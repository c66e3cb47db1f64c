"""A user's script: everything is defined in `__main__`, and it exits in mid-epoch without closing the loader."""

import json
import random
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import ray

from shardstream import RemoteDataLoader
from tests.remote.samples import family, listening

SCALE = 1


@dataclass
class Batch:
    values: list

    def scaled(self):
        return [SCALE * value for value in self.values]


class Numbers:
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return self.transform(index)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, handler := lambda *_: None)
    state = random.getstate()
    batches = iter(RemoteDataLoader(Numbers(lambda index: index + 10), 2, collate_fn=Batch, num_workers=1))
    batch = next(batches)
    SCALE = 2
    assert type(batch) is Batch and batch.scaled() == [20, 22]
    assert signal.getsignal(signal.SIGTERM) is handler and random.getstate() == state
    address = ray.get_runtime_context().gcs_address
    command = [sys.executable, "-m", "shardstream_cli", "worker", "--address", address, "--num-cpus", "0"]
    worker = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    try:
        assert "as 127.0.0.1" in worker.stdout.readline()
        report = {"listening": sorted(listening(family())), "pids": [process.pid for process in family()]}
        Path(sys.argv[1]).write_text(json.dumps(report))
    finally:
        worker.kill()  # even so, its node must end
