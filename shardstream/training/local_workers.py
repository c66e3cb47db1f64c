"""StreamLoader's worker processes. Each reads one lane and sends it down a socket of its own.

A pass is one exchange: the loader sends a position and later None; the worker sends items and ends with "end" or
"error". The socket's buffer bounds what a worker can have in flight. Nothing is shared, so a worker can be killed at
any moment and leaves nothing behind.
"""

from __future__ import annotations

import multiprocessing
import os
import pickle
import select
import signal
import socket
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from shardstream.errors import UsageError, WorkerError
from shardstream.order.plan import EpochPlan
from shardstream.order.settings import Position
from shardstream.reading.lane import LaneReader
from shardstream.runtime import collector
from shardstream.runtime.memory import keep_freed_pages
from shardstream.runtime.threads import Scope
from shardstream.training.batching import BatchMaker
from shardstream.workers import messages as wire

_GRACE_SECONDS = 1.0
_PRELOADED = ["torch", "pyarrow.parquet", "shardstream.training.local_workers"]


def get_context(context: Any) -> Any:
    if context is None or isinstance(context, str):
        if context is not None and context not in multiprocessing.get_all_start_methods():
            methods = ", ".join(multiprocessing.get_all_start_methods())
            raise UsageError(f"multiprocessing_context is {context!r}. Choose from: {methods}.")
        return multiprocessing.get_context(context) if context else multiprocessing
    return context


class Workers:
    """A set of processes, which serves one pass at a time: its maker's, and then that of whoever can `claim` it."""

    def __init__(self, feed: BatchMaker, count: int, context: Any) -> None:
        self.feed = feed
        keep_freed_pages()
        self._processes: list[Any] = []
        self._ends: list[socket.socket] = []
        self._finished: list[threading.Event] = []
        self._serving = threading.Lock()  # held until a pass's last message has been read
        self._serving.acquire()
        self.close = weakref.finalize(self, _stop, os.getpid(), self._processes, self._ends)
        if context.get_start_method() == "fork":
            collector.shield_forks()
        elif context.get_start_method() == "forkserver":
            from multiprocessing import forkserver

            preloaded = getattr(forkserver._forkserver, "_preload_modules", [])  # type: ignore[attr-defined]
            context.set_forkserver_preload(list(dict.fromkeys([*preloaded, *_PRELOADED])))
        try:
            for number in range(count):
                self._launch(context, number)
        except BaseException:
            self.close()
            raise

    def _launch(self, context: Any, number: int) -> None:
        ours, theirs = wire.channel()
        self._ends.append(ours)
        process = context.Process(target=_serve, args=(self.feed, number, theirs), name=f"shardstream-{number}")
        process.daemon = True
        with theirs:
            try:
                process.start()
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise UsageError(
                    f"a worker process cannot be sent the transform or collate_fn ({error}). Define it at the top "
                    'level of a module, or use multiprocessing_context="fork" or num_workers=0.'
                ) from error
        self._processes.append(process)

    def claim(self) -> bool:
        """False while the sockets may hold anything of an earlier pass, which would be taken for the next one's."""
        idle = self._serving.acquire(blocking=False)
        return idle and self.close.alive and all(process.is_alive() for process in self._processes)

    def start_pass(
        self, plan: EpochPlan, rank: int, scope: Scope, *, depth: int, keep: bool, counters: list[Counter[str]]
    ) -> list[Iterator[Any]]:
        """The batches of each lane. With `keep` the processes outlive `scope`, if they wind down in good time."""
        self._finished = [threading.Event() for _ in self._ends]
        scope.on_close(self._wind_down if keep else self.close)
        lanes = []
        for worker, end in enumerate(self._ends):
            with suppress(OSError):  # a dead worker is reported when its first batch is due
                wire.send(end, wire.pack((plan.position, rank, scope.timeout)))
            counters.append(Counter())
            items = self._receive(worker, counters[-1])
            finished = self.feed.runs_user_code
            lanes.append(
                scope.background(items, depth) if finished else self.feed.plain_batches(items, plan, scope, depth)
            )
        if keep:
            scope.after_close(self._drain)
        return lanes

    def _receive(self, worker: int, counter: Counter[str]) -> Iterator[Any]:
        while not self._finished[worker].is_set():
            try:
                kind, item, counts = wire.receive(self._ends[worker])
            except (EOFError, OSError):
                raise self._death(worker) from None
            dict.update(counter, counts)
            if kind == "item":
                yield item
                continue
            self._finished[worker].set()
            if kind == "error":
                raise item[0] from wire.RemoteTraceback(item[1])

    def _death(self, worker: int) -> WorkerError:
        process = self._processes[worker]
        process.join(_GRACE_SECONDS)
        code = process.exitcode
        how = f"was killed by {signal.Signals(-code).name}" if code and code < 0 else f"exited with code {code}"
        advice = (
            "If the machine ran out of memory, lower num_workers or Shuffle(buffer_bytes=...)."
            if code == -signal.SIGKILL
            else "Run with num_workers=0 to see whether the transform is at fault."
        )
        return WorkerError(f"loader worker {worker} (process {process.pid}) {how}. {advice}")

    def _wind_down(self) -> None:
        """Ask the workers to end their pass. The timer frees whoever waits for one that is stuck in a transform."""
        for end in self._ends:
            with suppress(OSError):
                wire.send(end, wire.pack(None))
        self._timer = threading.Timer(_GRACE_SECONDS, self.close)
        self._timer.daemon = True
        self._timer.start()

    def _drain(self) -> None:
        for worker in range(len(self._ends)):
            with suppress(Exception):  # the pass is over, and `claim` tells the next one whether to start afresh
                for _ in self._receive(worker, Counter()):
                    pass
        self._timer.cancel()
        self._timer.join()
        if all(finished.is_set() for finished in self._finished):
            self._serving.release()
        else:
            self.close()


def _stop(owner: int, processes: list[Any], ends: list[socket.socket]) -> None:
    if owner != os.getpid():
        return
    for process in processes:
        process.terminate()
    for end in ends:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)  # wakes a thread that is reading it
    for process in processes:
        process.join(_GRACE_SECONDS)
        process.kill()
        process.join(10 * _GRACE_SECONDS)
    for end in ends:
        end.close()


def _serve(feed: BatchMaker, worker: int, end: socket.socket) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the trainer's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            if (request := wire.receive(end)) is not None:
                _serve_pass(feed, worker, end, *request)


def _serve_pass(
    feed: BatchMaker, worker: int, end: socket.socket, position: Position, rank: int, timeout: float
) -> None:
    poll = select.poll()
    poll.register(end, select.POLLIN)
    with Scope(timeout) as scope:
        try:
            plan = feed.stream.plan(position)
            lane = LaneReader(feed.stream, plan, rank, worker, scope)
            for item in feed.batches(lane, plan, rank, worker) if feed.runs_user_code else lane:
                wire.send(end, wire.pack(("item", item, lane.counters())))
                if poll.poll(0):
                    break
            last: tuple[str, Any, Any] = ("end", None, lane.counters())
        except Exception as error:
            last = ("error", wire.describe_error(error), {})
    wire.send(end, wire.pack(last))


def _exit_with_parent() -> None:
    """Other children of the trainer hold copies of its sockets, so their closing cannot be counted on."""
    parent, first = multiprocessing.parent_process(), os.getppid()
    while parent is not None and parent.is_alive() and os.getppid() == first:
        parent.join(_GRACE_SECONDS)
    os._exit(1)
