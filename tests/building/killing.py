"""Runs builds that SIGKILL themselves at their n-th change to the store. A fork for each keeps imports out of the loop.

Reads a line of JSON for each build, and answers with the exit status.
"""

import importlib
import json
import os
import signal
import sys
from contextlib import contextmanager, suppress

from shardstream import build
from shardstream.storage import Store


def die_at(point):
    left = [point]

    def step():
        left[0] -= 1
        if left[0] < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    create, write, delete = Store.create, Store.write, Store.delete

    def creating(self, path, data):
        step()
        return create(self, path, data)

    @contextmanager
    def writing(self, path):
        step()
        with write(self, path) as sink:
            yield sink
            step()  # every byte is written, and none is published

    def deleting(self, paths):
        paths = list(paths)
        for path in paths[:1]:
            step()
            delete(self, [path])
        delete(self, paths)

    Store.create, Store.write, Store.delete = creating, writing, deleting


if __name__ == "__main__":
    for name in ("s3fs", "pandas", "pyarrow.compute", "shardstream.formats.tfrecord", "shardstream.storage.remote"):
        with suppress(ImportError):
            importlib.import_module(name)
    for line in sys.stdin:
        point, arguments = json.loads(line)
        if (child := os.fork()) == 0:
            die_at(point)
            build(**arguments)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
