"""Where StreamLoader's batches are made: in background threads, or in worker processes that each read one lane.

A pass is one exchange with each process. The loader sends a position, and later None to stop. The worker sends items,
and ends with "end" or "error".
"""

from __future__ import annotations

import multiprocessing
import os
import pickle
import queue
import signal
import socket
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from shardstream.errors import UsageError, WorkerError
from shardstream.order.interface import Order, OrderPosition, Plan
from shardstream.runtime.memory import keep_freed_pages
from shardstream.runtime.threads import Scope
from shardstream.training.batching import BatchMaker
from shardstream.training.pytorch import torch
from shardstream.workers.messages import Channel, Message, WorkerFailure
from shardstream.workers.processes import Worker, listen, stop_workers

Counters = Callable[[], Mapping[str, int]]  # gives the requests, bytes and retries so far

_GRACE_SECONDS = 1.0
_PRELOADED = ["torch", "pyarrow.parquet", __name__]


class LocalWorkers:
    """`depth` batches or chunks wait ready for each worker."""

    def __init__(self, context: Any, depth: int, persistent: bool) -> None:
        _get_context(context)
        self._context, self._depth, self._persistent = context, depth, persistent
        self._processes: LaneProcesses | None = None

    def start(
        self, maker: BatchMaker, plan: Plan, rank: int, count: int, scope: Scope
    ) -> tuple[Iterator[Any], list[Counters]]:
        if not count:
            lane = maker.read(plan, rank, 0, scope, self._depth)
            in_caller = maker.runs_user_code
            batches = maker.batches(lane, plan, rank, 0) if in_caller else maker.plain_batches(lane, plan, scope, 1)
            return batches, [lane.counters]
        processes = self._processes
        if processes is None or processes.maker.transform != maker.transform or not processes.claim():
            self.close()
            self._processes = processes = LaneProcesses(maker, count, _get_context(self._context))
        lanes, counters = processes.start_pass(plan, rank, scope, depth=self._depth, keep=self._persistent)
        steps = range(plan.position.steps, plan.position.steps + plan.steps_left(rank))
        return map(next, (lanes[step % len(lanes)] for step in steps)), counters

    def pass_ended(self, *, abandoned: bool) -> None:
        """Closing the pass's scope has stopped the processes already, unless they persist."""

    def close(self) -> None:
        if self._processes is not None:
            self._processes.close()
            self._processes = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_processes": None}


def _get_context(context: Any) -> Any:
    if context is None or isinstance(context, str):
        if context is not None and context not in multiprocessing.get_all_start_methods():
            methods = ", ".join(multiprocessing.get_all_start_methods())
            raise UsageError(f"multiprocessing_context is {context!r}. Choose from: {methods}.")
        return multiprocessing.get_context(context) if context else multiprocessing
    return context


class LaneProcesses:
    """A set of processes, which serves one pass at a time: its maker's, and then that of whoever can `claim` it."""

    def __init__(self, maker: BatchMaker, count: int, context: Any) -> None:
        self.maker = maker
        keep_freed_pages()
        self._workers: list[Worker] = []
        self._finished: list[threading.Event] = []
        self._serving = threading.Lock()  # held until a pass's last message has been read
        self._serving.acquire()
        self.close = weakref.finalize(self, _stop, os.getpid(), self._workers)
        if context.get_start_method() == "forkserver":
            from multiprocessing import forkserver

            preloaded = getattr(getattr(forkserver, "_forkserver", None), "_preload_modules", None)
            if preloaded is not None:  # there is no public way to read the list, and the program's own must stay
                context.set_forkserver_preload(list(dict.fromkeys([*preloaded, *_PRELOADED])))
        try:
            for number in range(count):
                self._workers.append(Worker.from_context(context, _serve, maker, number, name=f"shardstream-{number}"))
        except BaseException as error:
            self.close()
            if isinstance(error, (pickle.PicklingError, AttributeError, TypeError)):
                raise UsageError(
                    f"a worker process cannot be sent the transform or collate_fn ({error}). Define it at the top "
                    'level of a module, or use multiprocessing_context="fork" or num_workers=0.'
                ) from error
            raise

    def claim(self) -> bool:
        """False while the sockets may hold anything of an earlier pass, which would be taken for the next one's."""
        idle = self._serving.acquire(blocking=False)
        return idle and self.close.alive and all(worker.process.is_alive() for worker in self._workers)

    def start_pass(
        self, plan: Plan, rank: int, scope: Scope, *, depth: int, keep: bool
    ) -> tuple[list[Iterator[Any]], list[Counters]]:
        """The batches of each lane. With `keep` the processes outlive `scope`, if they wind down in good time."""
        self._finished = [threading.Event() for _ in self._workers]
        scope.on_close(self._wind_down if keep else self.close)
        lanes, counters = [], [Counter[str]() for _ in self._workers]
        for number, worker in enumerate(self._workers):
            worker.send((plan.position, rank, scope.timeout))
            items, finished = self._receive(number, counters[number]), self.maker.runs_user_code
            lanes.append(
                scope.background(items, depth) if finished else self.maker.plain_batches(items, plan, scope, depth)
            )
        if keep:
            scope.after_close(self._drain)
        return lanes, [counter.copy for counter in counters]

    def _receive(self, number: int, counter: Counter[str]) -> Iterator[Any]:
        while not self._finished[number].is_set():
            try:
                kind, item, counts = self._workers[number].channel.receive().open()
            except (EOFError, OSError):
                raise self._death(number) from None
            dict.update(counter, counts)
            if kind == "item":
                yield item
                continue
            self._finished[number].set()
            if kind == "error":
                item.reraise()

    def _death(self, number: int) -> WorkerError:
        process = self._workers[number].process
        process.join(_GRACE_SECONDS)
        code = process.exitcode
        how = f"was killed by {signal.Signals(-code).name}" if code and code < 0 else f"exited with code {code}"
        advice = (
            "If the machine ran out of memory, lower num_workers or Shuffle(buffer_bytes=...)."
            if code == -signal.SIGKILL
            else "Run with num_workers=0 to see whether the transform is at fault."
        )
        return WorkerError(f"loader worker {number} (process {process.pid}) {how}. {advice}")

    def _wind_down(self) -> None:
        """Ask the workers to end their pass. The timer frees whoever waits for one that is stuck in a transform."""
        for worker in self._workers:
            worker.send(None)
        self._timer = threading.Timer(_GRACE_SECONDS, self.close)
        self._timer.daemon = True
        self._timer.start()

    def _drain(self) -> None:
        for number in range(len(self._workers)):
            with suppress(Exception):  # the pass is over, and `claim` tells the next one whether to start afresh
                for _ in self._receive(number, Counter()):
                    pass
        self._timer.cancel()
        self._timer.join()
        if all(finished.is_set() for finished in self._finished):
            self._serving.release()
        else:
            self.close()


def _stop(owner: int, workers: list[Worker]) -> None:
    if owner == os.getpid():
        for worker in workers:
            worker.process.terminate()  # it may be in code that holds the GIL, where it would not notice a hang-up
        stop_workers(workers, _GRACE_SECONDS)


def _serve(end: socket.socket, maker: BatchMaker, number: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the trainer's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if torch is not None:
        torch.set_num_threads(1)
    inbox = listen(channel := Channel(end))
    with suppress(OSError):
        while True:
            if (request := inbox.get().open()) is not None:
                _serve_pass(maker, number, channel, inbox, *request)


def _serve_pass(
    maker: BatchMaker,
    number: int,
    channel: Channel,
    inbox: queue.Queue[Message],
    position: OrderPosition,
    rank: int,
    timeout: float,
) -> None:
    with Scope(timeout) as scope:
        try:
            order: Order = maker.stream.order
            lane = maker.read(plan := order.plan(position), rank, number, scope)
            for item in maker.batches(lane, plan, rank, number) if maker.runs_user_code else lane:
                channel.send(("item", item, lane.counters()))
                if not inbox.empty():
                    break
            last: tuple[str, Any, Any] = ("end", None, lane.counters())
        except Exception as error:
            last = ("error", WorkerFailure.of(error), {})
    channel.send(last)
