"""shardstream leaves the user's process alone, and reads without torch."""

import subprocess
import sys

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


def run(script, folder):
    done = subprocess.run([sys.executable, "-c", script, numbered(folder, [20])], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_hooks_and_frozen_forks_last_only_as_long_as_our_own_work(tmp_path):
    run(UNTOUCHED, tmp_path / "data")


def test_the_read_path_gives_batches_without_torch(tmp_path):
    run(NO_TORCH, tmp_path)
