"""What is decided before Ray is reached."""

import pickle
import socket
import subprocess
import sys
import threading

import pytest
import torch

from shardstream import RemoteDataLoader, ShardedIterableDataset, UsageError, WorkerError
from tests.remote.samples import Calls, Squares
from tests.support.datasets import numbered


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("numbered"), [30])


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.parametrize(
    "argument",
    [
        {"batch_size": 8},
        {"batch_size": 1},
        {"shuffle": True},
        {"drop_last": True},
        {"sampler": [0]},
        {"batch_sampler": [[0]]},
        {"generator": torch.Generator()},
    ],
)
def test_arguments_that_contradict_a_stream_are_named(url, argument):
    with pytest.raises(UsageError, match=next(iter(argument))):
        RemoteDataLoader(ShardedIterableDataset(url, batch_size=4), **argument)


def test_arguments_may_repeat_a_stream(url):
    same = {"batch_size": 4, "shuffle": True, "drop_last": True}
    loader = RemoteDataLoader(ShardedIterableDataset(url, **same), **same)
    assert (len(loader), loader.batch_size, loader.num_workers) == (7, 4, 8)


@pytest.mark.parametrize(
    "argument",
    [
        {"num_workers": 0},
        {"num_workers": 1.5},
        {"timeout": -1},
        {"wait_timeout": "soon"},
        {"max_retries": -1},
        {"prefetch_factor": 0},
        {"address": 6379},
        {"batch_size": 0},
        {"sampler": [0], "shuffle": True},
        {"device": "abacus"},
        {"batch_transform": print},
    ],
)
def test_bad_arguments_are_named(argument):
    with pytest.raises(UsageError, match=next(iter(argument))):
        RemoteDataLoader(Squares(4), **argument)


def test_other_iterables_are_refused():
    with pytest.raises(UsageError, match="map-style"):
        RemoteDataLoader(torch.utils.data.ChainDataset([]))


def test_only_a_stream_has_checkpoints(url):
    assert RemoteDataLoader(ShardedIterableDataset(url)).state_dict()
    assert not hasattr(RemoteDataLoader(Squares(4)), "state_dict")


def test_a_loader_can_be_pickled(url):
    for dataset in (Squares(30), ShardedIterableDataset(url)):
        assert len(pickle.loads(pickle.dumps(RemoteDataLoader(dataset)))) == 30


def test_a_dataset_that_cannot_travel_says_why():
    with pytest.raises(UsageError, match=r"cannot be sent.*lock"):
        iter(RemoteDataLoader(Calls(4, threading.Lock())))


def test_a_wrong_address_fails_at_once(closed_port):
    with pytest.raises(WorkerError, match=f"nothing answers at {closed_port}"):
        iter(RemoteDataLoader(Squares(4), address=closed_port))


def test_help_imports_neither_ray_nor_torch():
    command = [sys.executable, "-X", "importtime", "-m", "shardstream_cli", "worker", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--address" in done.stdout
    assert not {"ray", "torch"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_the_worker_command_reports_bad_addresses(closed_port):
    from shardstream_cli.main import app
    from typer.testing import CliRunner

    cases = [
        (["--address", "nonsense"], 2, "HOST:PORT"),
        (["--address", "auto"], 2, "HOST:PORT"),
        (["--address", closed_port, "--node-ip", "here"], 2, "not an IP address"),
        (["--address", closed_port], 1, "nothing answers"),
    ]
    for flags, code, message in cases:
        result = CliRunner().invoke(app, ["worker", *flags])
        assert (result.exit_code, message in result.stderr) == (code, True), result.stderr
