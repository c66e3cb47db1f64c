"""However a pass ends, it ends promptly and leaves no thread or process."""

import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time
from itertools import islice

import numpy as np
import psutil
import pytest
import torch

from shardstream import DamagedError, Shuffle, TransformError, UsageError, WorkerError
from shardstream.runtime.threads import Scope
from shardstream.training.local_workers import LaneProcesses
from tests.support.datasets import numbered
from tests.support.garbage import garbage
from tests.training.loading import (
    add_noise,
    add_pid,
    dataset,
    die_on_37,
    fail_on_37,
    fast,
    numbers,
    real,
    stall_from_37,
    stock,
)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("steps", [0, 1, 125])
def test_leaving_at_any_point_leaves_nothing(thousand, leftovers, workers, steps):
    loader = fast(dataset(thousand, shuffle=True), workers, prefetch_factor=1)
    batches = iter(loader)
    assert len(list(islice(batches, steps))) == steps
    assert bool(leftovers()) == (steps == 1)
    del batches
    assert not leftovers()
    assert len(real(loader)) == 1000 and not leftovers()


def test_leaving_a_stock_loader_stops_its_threads(thousand, leftovers):
    for _ in stock(dataset(thousand)):
        assert leftovers()
        break
    assert not leftovers()


def test_forked_workers_collect_their_own_garbage_and_never_the_trainers(hundred, tmp_path):
    def collects(_):
        gc.collect()
        return gc.isenabled()

    assert set(fast(dataset(hundred), 2, collate_fn=collects, multiprocessing_context="fork")) == {True}
    assert gc.isenabled()
    with garbage(tmp_path / "finalised"):
        assert set(fast(dataset(hundred), 2, collate_fn=collects, multiprocessing_context="fork")) == {False}
    assert (tmp_path / "finalised").read_text().split() == [str(os.getpid())]


@pytest.mark.parametrize("dropped_by", ["a thread", "the collector"])
def test_persistent_workers_never_give_a_pass_the_batches_of_one_still_closing(thousand, monkeypatch, dropped_by):
    draining, drain = threading.Event(), LaneProcesses._drain
    monkeypatch.setattr(LaneProcesses, "_drain", lambda self: (draining.set(), time.sleep(0.3), drain(self)))
    small = Shuffle(buffer_bytes=20_000)
    loader, fresh = (fast(dataset(thousand, shuffle=small), 2, persistent_workers=kept) for kept in (True, False))
    fresh.set_epoch(1)
    expected = real(fresh)
    with loader:
        holder = [iter(loader)]
        next(holder[0])
        if dropped_by == "a thread":
            threading.Thread(target=holder.clear).start()
        else:
            holder.append(holder)
            del holder
            gc.collect()
        assert draining.wait(10)
        loader.set_epoch(1)
        assert real(loader) == expected


def test_the_collector_does_not_wait_for_a_scopes_threads():
    """It may have interrupted the very code that they are waiting for."""
    held, got_it, released = threading.Lock(), [], threading.Event()

    def reading():
        with Scope() as scope:
            scope.spawn(lambda: got_it.append(held.acquire(timeout=5)))
            scope.after_close(released.set)
            yield

    with held:
        cycle = [reading()]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        gc.collect()
    assert released.wait(10) and got_it == [True]


def test_a_second_iterator_ends_the_first(hundred):
    loader = fast(dataset(hundred))
    first = iter(loader)
    next(first)
    assert len(numbers(loader)) == 13
    with pytest.raises(UsageError, match="newer iter"):
        next(first)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failing_transform_is_raised_in_its_turn_with_the_record_named(hundred, leftovers, workers):
    seen = []
    with pytest.raises(TransformError, match=r"ZeroDivisionError on record 37 \(number 6 in .*part-00002") as raised:
        seen.extend(fast(dataset(hundred, transform=fail_on_37), workers))
    assert len(seen) == 4 * max(1, workers) and not leftovers()
    assert "fail_on_37" in str(raised.value.__cause__) or isinstance(raised.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("loader", [stock, fast])
def test_a_transform_may_not_drop_records(hundred, loader):
    with pytest.raises(TransformError, match="None for record 0"):
        list(loader(dataset(hundred, transform=lambda record: None)))


@pytest.mark.parametrize("workers", [0, 2])
def test_damage_found_in_the_background_is_raised_in_the_caller(tmp_path, leftovers, format, workers):
    train = dataset(numbered(tmp_path, [200], format, filler_bytes=500))
    shard = tmp_path / f"part-00000.{format}"
    data = bytearray(shard.read_bytes())
    data[len(data) // 3] ^= 1
    shard.write_bytes(data)
    with pytest.raises(DamagedError, match="part-00000"):
        list(fast(train, workers))
    assert not leftovers()


def test_a_killed_worker_is_reported(hundred, leftovers):
    with pytest.raises(WorkerError, match=r"worker 0 .* SIGKILL"):
        list(fast(dataset(hundred, transform=die_on_37), 2))
    assert not leftovers()


@pytest.mark.parametrize("persistent", [False, True])
def test_a_stuck_worker_meets_the_timeout(hundred, leftovers, persistent):
    with pytest.raises(WorkerError, match="timeout"):
        list(fast(dataset(hundred, transform=stall_from_37), 2, timeout=0.5, persistent_workers=persistent))
    assert not leftovers()


def test_a_stalled_store_does_not_hold_up_leaving(tmp_path, serve, leftovers):
    server = serve(numbered(tmp_path, [100]))
    loader = fast(dataset(server.url, storage_options=server.options), timeout=0.3)
    server.latency = 30
    with pytest.raises(WorkerError, match="timeout"):
        next(iter(loader))
    assert not leftovers()


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_persistent_workers_outlive_whole_and_abandoned_passes(thousand, leftovers, method):
    train = dataset(thousand, shuffle=True, transform=add_pid)
    with fast(train, 2, persistent_workers=True, multiprocessing_context=method) as loader:
        first = list(loader)
        next(iter(loader))
        second = list(loader)
        assert len({int(batch["pid"][0]) for batch in first + second}) == 2
    assert not leftovers()
    reference = fast(dataset(thousand, shuffle=True), 2)
    assert [numbers(first), numbers(second)] == [numbers(reference), numbers(reference)]


def test_dropping_the_loader_ends_its_persistent_workers(hundred, leftovers):
    loader = fast(dataset(hundred), 2, persistent_workers=True)
    assert len(real(loader)) == 101 and leftovers()
    del loader
    assert not leftovers()


def test_a_lambda_cannot_be_spawned_and_the_error_says_so(hundred, leftovers):
    with pytest.raises(UsageError, match="top level"):
        list(fast(dataset(hundred, transform=lambda record: record), 2, multiprocessing_context="spawn"))
    assert not leftovers()


def test_transforms_leave_the_trainers_random_numbers_alone(hundred):
    def draws(transform):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        loader = fast(dataset(hundred, transform=transform))
        return [(random.random(), np.random.random(), torch.rand(()).item()) for _ in loader]

    assert draws(add_noise) == draws(None)


TRAINER = """
import signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
from shardstream import ShardedIterableDataset, StreamLoader
train = ShardedIterableDataset(sys.argv[1], batch_size=8)
passes = [iter(StreamLoader(train, num_workers=workers)) for workers in (2, 0)]
print(len([next(batches) for batches in passes]), flush=True)
time.sleep(120)
"""


@pytest.mark.parametrize("how", ["ctrl-c", "sigkill"])
def test_a_trainer_that_is_stopped_leaves_no_worker_and_no_file(thousand, tmp_path, how):
    command, pipe = [sys.executable, "-c", TRAINER, thousand], subprocess.PIPE
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env=environment, start_new_session=True) as run:
        assert run.stdout.readline() == "2\n"
        workers = psutil.Process(run.pid).children()
        assert len(workers) == 2
        assert not [m.path for m in psutil.Process(run.pid).memory_maps() if m.path.startswith("/dev/shm")]
        os.killpg(run.pid, signal.SIGINT) if how == "ctrl-c" else run.kill()
        errors = run.communicate(timeout=30)[1]  # ends only once the workers have closed the pipes too
    assert errors.count("KeyboardInterrupt") == (how == "ctrl-c")
    assert not list(tmp_path.iterdir())
