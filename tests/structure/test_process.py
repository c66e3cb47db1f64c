"""shardstream leaves the user's process alone, and reads without torch."""

import subprocess
import sys
import time

import psutil

from tests.support.datasets import numbered

UNTOUCHED = """
import atexit, gc, os, sys
import pyarrow.parquet, pyarrow.compute, torch, multiprocessing.util

hooks, callbacks = [], list(gc.callbacks)

def noting(register):
    def noted(*arguments, **named):
        if sys._getframe(1).f_globals["__name__"].startswith("shardstream"):
            hooks.append(register)
        return register(*arguments, **named)
    return noted

os.register_at_fork, atexit.register = noting(os.register_at_fork), noting(atexit.register)

def frozen_in_a_fork():
    before = gc.get_freeze_count()
    if not (pid := os.fork()):
        os._exit(gc.get_freeze_count() > before)
    return bool(os.waitpid(pid, 0)[1])

from shardstream import ShardedDataset, ShardedIterableDataset, StreamLoader, build, compat
import shardstream.storage.remote
assert gc.callbacks == callbacks and not hooks, "importing"

data = ShardedIterableDataset(sys.argv[1], batch_size=2)
loader = StreamLoader(data, num_workers=2, multiprocessing_context="fork", collate_fn=lambda _: gc.get_freeze_count())
batches = iter(loader)
assert next(batches) > gc.get_freeze_count(), "our own children are frozen"
assert gc.callbacks != callbacks and hooks
assert not frozen_in_a_fork(), "during a pass"
del batches
assert gc.callbacks == callbacks and not frozen_in_a_fork(), "after a pass that was left"
several = [ShardedDataset(sys.argv[1]) for _ in range(5)]
assert [each[0]["n"] for each in several] == [0] * 5 and len(gc.callbacks) == len(callbacks) + 3, "shared by all"
del several
assert len(list(StreamLoader(data))) == 10 and ShardedDataset(sys.argv[1])[3]["n"] == 3
build(sys.argv[1], sys.argv[1] + "-copy", workers=2)
assert gc.callbacks == callbacks and not frozen_in_a_fork() and gc.isenabled(), "at the end"
"""

NO_TORCH = """
import sys
sys.modules["torch"] = None
from shardstream.order.settings import Position, Topology
from shardstream.reading.chunks import batches
from shardstream.reading.lane import LaneReader
from shardstream.reading.stream import Stream, make_settings
from shardstream.runtime.threads import Scope

stream = Stream.open(sys.argv[1], make_settings(shuffle=True, seed=0, drop_last=False, even=True))
with Scope() as scope:
    lane = LaneReader(stream, stream.order.plan(Position().on(Topology(1, 1, 8))), 0, 0, scope)
    found = [batch.columns["n"].tolist() for batch in batches(lane, 8)]
assert list(map(len, found)) == [8, 8, 4] and sorted(sum(found, [])) == list(range(20))
"""

ORPHANS = """
import ctypes, multiprocessing, os, sys
from shardstream import ShardedIterableDataset, StreamLoader

loader = StreamLoader(ShardedIterableDataset(sys.argv[1]), num_workers=2, persistent_workers=True)
list(loader)
print(*(child.pid for child in multiprocessing.active_children()), flush=True)
if not ctypes.PyDLL(None).fork():  # runs no fork hook, so this child keeps the workers' sockets open
    sys.stdin.read()
os._exit(0)
"""


def run(script, folder):
    done = subprocess.run([sys.executable, "-c", script, numbered(folder, [20])], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_hooks_and_frozen_forks_last_only_as_long_as_our_own_work(tmp_path):
    run(UNTOUCHED, tmp_path / "data")


def test_the_read_path_gives_batches_without_torch(tmp_path):
    run(NO_TORCH, tmp_path)


def test_workers_end_with_their_trainer_although_another_process_holds_its_sockets(tmp_path):
    command = [sys.executable, "-c", ORPHANS, numbered(tmp_path, [20])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as trainer:
        workers = set(map(int, trainer.stdout.readline().split()))
        assert len(workers) == 2
        deadline = time.monotonic() + 20
        while any(p.pid in workers and p.info["status"] != "zombie" for p in psutil.process_iter(["status"])):
            assert time.monotonic() < deadline
            time.sleep(0.1)
