"""Starting ranks, with a deadline, and leaving none behind."""

import faulthandler
import importlib
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import torch

from tests.frameworks.watching import ROOT

DEADLINE_SECONDS = 240
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true"}
# What each rank would otherwise load on its first optimizer, Lightning checkpoint or shard.
LATE_IMPORTS = [
    "torch._dynamo",
    "gcsfs",
    "s3fs",
    "pandas",
    "shardstream.formats.parquet",
    "shardstream.formats.tfrecord",
]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def kill_tree(pid) -> None:
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def run_python(*arguments, **environment) -> subprocess.CompletedProcess:
    """Returns once every process that inherited the output has ended, so an orphan fails the test."""
    command = [sys.executable, *map(str, arguments)]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, **ENVIRONMENT, "PYTHONPATH": path, **environment}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            output, _ = job.communicate(timeout=DEADLINE_SECONDS)
        except BaseException:
            kill_tree(job.pid)
            raise
    return subprocess.CompletedProcess(command, job.returncode, output)


def torchrun(world_size, *arguments, **environment) -> subprocess.CompletedProcess:
    place = ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "--master-port", free_port()]
    return run_python("-m", "torch.distributed.run", "--nproc-per-node", world_size, *place, *arguments, **environment)


def fork_ranks(world_size, function, arguments) -> list:
    """Call `function` in forks of this process that have the variables torchrun sets, and return their results.

    Importing a framework takes many seconds and a fork takes none, so one quiet process does the imports for all tests.
    """
    os.environ.update(ENVIRONMENT)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    for name in LATE_IMPORTS:
        with suppress(ModuleNotFoundError):
            importlib.import_module(name)
    port, deadline = free_port(), time.monotonic() + DEADLINE_SECONDS
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            multiprocessing.Process(target=_be_rank, args=(rank, world_size, port, folder, function, arguments))
            for rank in range(world_size)
        ]
        for rank in ranks:
            rank.start()
        while (running := [r for r in ranks if r.exitcode is None]) and time.monotonic() < deadline:
            if any(rank.exitcode for rank in ranks):
                break
            wait([rank.sentinel for rank in running], 1)
        for rank in running:
            os.kill(rank.pid, signal.SIGUSR1)  # it writes down where it is
            wait([rank.sentinel], 0.5)
            kill_tree(rank.pid)
            rank.join()
        if any(codes := [rank.exitcode for rank in ranks]):
            errors = "\n".join(path.read_text() for path in Path(folder).glob("*.error"))
            raise AssertionError(f"the ranks ended with {codes}\n{errors}")
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(world_size)]


def _be_rank(rank, world_size, port, folder, function, arguments):
    os.chdir(folder)
    if world_size > 1:
        numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
        os.environ.update({name: str(number) for name, number in numbers.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    errors = os.open(f"{rank}.error", os.O_WRONLY | os.O_CREAT)  # left open: a rank can hang while it exits too
    faulthandler.register(signal.SIGUSR1, errors)
    try:
        Path(folder, str(rank)).write_bytes(pickle.dumps(function(*arguments)))
    except BaseException:
        os.write(errors, f"rank {rank}: {traceback.format_exc()}".encode())
        sys.exit(1)
