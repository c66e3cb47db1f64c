"""Run tasks on this machine: in this process, or in a pool of worker processes.

Workers that run the user's code are fresh interpreters, because that code may not survive a fork. Others are
forked where that is safe, which saves their start-up.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import socket
import sys
import threading
import warnings
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait

from shardstream.building.jobs import MAX_ATTEMPTS, Event, Job, Started, Task, TaskProgress, attempt, open_job
from shardstream.errors import BuildError
from shardstream.workers.messages import Channel
from shardstream.workers.processes import Worker, listen, stop_workers, usable_cpus

STOP_SECONDS = 5


class InProcess:
    """The engine that runs tasks one by one in the calling thread."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def run(self, tasks: Sequence[Task], on_event: Callable[[Task, Event], None]) -> None:
        for task in tasks:
            on_event(task, Started())
            on_event(task, attempt(self._job, task, partial(on_event, task)))

    def close(self) -> None:
        self._job.close()


class Processes:
    """The engine that runs tasks in up to `count` worker processes, and tries a task again if its worker dies."""

    def __init__(self, job: Job, count: int, *, plain: bool) -> None:
        self._job, self._count, self._plain = job, count, plain
        self._shipment = job.ship(other_machines=False)
        self._workers: dict[Worker, Task | None] = {}  # each with the task that it is running

    def run(self, tasks: Sequence[Task], on_event: Callable[[Task, Event], None]) -> None:
        # Outsized tasks go first, so that none is left to run alone at the end.
        usual = sum(task.weight for task in tasks) / len(tasks)
        waiting = deque(sorted(tasks, key=lambda task: -task.weight if task.weight > 2 * usual else 0))
        deaths: Counter[str] = Counter()
        places: dict[str, str] = {}
        while busy := self._hand_out(waiting, on_event):
            wait([worker.channel.socket for worker in busy], timeout=1)
            for worker, task in busy.items():
                # A child of the transform's can hold the socket open after the worker is gone.
                gone, event = worker.process.exitcode is not None, None
                if wait([worker.channel.socket], timeout=0):
                    with suppress(EOFError, OSError):
                        event = worker.channel.receive().open()
                elif not gone:
                    continue
                if not isinstance(event, TaskProgress):
                    self._workers[worker] = None
                elif event.place:
                    places[task.name] = event.place
                if event is None:
                    del self._workers[worker]
                    stop_workers([worker], STOP_SECONDS)
                    deaths[task.name] += 1
                    if deaths[task.name] < MAX_ATTEMPTS:
                        waiting.appendleft(task._replace(traced=True))
                        continue
                    event = self._died(task, worker.process.exitcode, places.get(task.name))
                on_event(task, event)

    def _hand_out(self, waiting: deque[Task], on_event: Callable[[Task, Event], None]) -> dict[Worker, Task]:
        idle = [worker for worker, task in self._workers.items() if task is None]
        new: list[Worker] = []
        while len(idle) + len(new) < len(waiting) and len(self._workers) < self._count:
            new.append(self._start())
            self._workers[new[-1]] = None
        for worker in (idle + new)[: len(waiting)]:
            if worker in new:
                worker.send(self._shipment)
            self._workers[worker] = task = waiting.popleft()
            worker.send(task)
            on_event(task, Started())
        return {worker: task for worker, task in self._workers.items() if task is not None}

    def _start(self) -> Worker:
        alone = threading.active_count() == 1 and not multiprocessing.current_process().daemon
        if not (self._plain and alone and sys.platform == "linux"):
            return Worker.fresh(_serve, max(1, usable_cpus() // self._count))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about Arrow's threads, which are made to be forked
            return Worker.from_context(multiprocessing.get_context("fork"), _serve_forked, name="shardstream-build")

    def _died(self, task: Task, code: int | None, place: str | None) -> BuildError:
        at = f" at {place}" if place else ""
        if code is None or code == -signal.SIGKILL:
            cause = (
                f"was killed{at}, which usually means that memory ran out. Check that the transform does not keep its "
                "inputs or results, or use fewer --workers or a larger machine"
            )
        else:
            how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            cause = f"crashed ({how}){at}. Check " + (
                "the transform on that input" if place else "how the transform is set up, and that input"
            )
        return BuildError(
            f"task {task.name} ({self._job.describe(task)}) was tried {MAX_ATTEMPTS} times, and its worker {cause}, "
            "then run the same command again."
        )

    def close(self) -> None:
        workers, self._workers = list(self._workers), {}
        stop_workers(workers, STOP_SECONDS)


def _serve(end: socket.socket) -> None:
    """A worker is sent the job and then its tasks. A signal or a hang-up interrupts the task, to remove its files."""
    channel = Channel(end)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt, ConnectionError):
        try:
            inbox = listen(channel, STOP_SECONDS - 1)
            job = open_job(inbox.get().open())
            while True:
                task = inbox.get().open()
                channel.send(attempt(job, task, channel.send))
        finally:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)


def _serve_forked(end: socket.socket) -> None:
    try:
        os.setsid()  # as a fresh worker has, to be out of reach of the terminal's Ctrl-C
        sys.meta_path.insert(0, _NoPandas())
        _serve(end)
    finally:
        os._exit(1)


class _NoPandas:
    """An import hook that hides pandas. pyarrow imports it only to check types, which takes longer than many tasks."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("shardstream's own code does not use pandas", name=name)
