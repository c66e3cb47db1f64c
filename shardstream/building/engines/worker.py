"""A local worker process. It reads a job and then tasks from its parent, and ends when that connection does."""

from __future__ import annotations

import os
import pickle
import queue
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from shardstream.building.jobs import attempt, unpickle_job
from shardstream.errors import ShardstreamError

_GRACE_SECONDS = 4


def main() -> None:
    descriptor = int(sys.argv[1])
    del sys.argv[1:]
    serve(descriptor)


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    messages: queue.Queue[bytes] = queue.Queue(2)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt, ConnectionError):
        threading.Thread(target=_listen, args=(connection, messages), daemon=True).start()
        try:
            _run_tasks(connection, messages)
        finally:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)


def _run_tasks(connection: Connection, messages: queue.Queue[bytes]) -> None:
    job = unpickle_job(messages.get())
    while True:
        task = pickle.loads(messages.get())
        connection.send(job if isinstance(job, ShardstreamError) else attempt(job, task, connection.send))


def _listen(connection: Connection, messages: queue.Queue[bytes]) -> None:
    """Interrupt the task when the parent is gone, so that it removes its files; then leave in any case."""
    with suppress(EOFError, OSError):
        while True:
            messages.put(connection.recv_bytes())
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    time.sleep(_GRACE_SECONDS)
    os._exit(1)
