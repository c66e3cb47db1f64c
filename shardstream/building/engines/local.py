"""Run tasks on this machine: in this process, or in a pool of worker processes.

Workers that run the user's code are fresh interpreters, because that code may not survive a fork. They never import
the caller's `__main__`, so a script needs no guard. Others are forked where that is safe, which saves their start-up.
"""

from __future__ import annotations

import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path

from shardstream.building.engines.worker import serve
from shardstream.building.jobs import MAX_ATTEMPTS, Event, Job, Task, TaskProgress, attempt
from shardstream.errors import BuildError

STOP_SECONDS = 5
KILL_SECONDS = 60
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from shardstream.building.engines.worker import main; main()"


def usable_cpus() -> int:
    """The cores that this process may use, within its container's quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cpus = min(cpus, math.ceil(int(quota) / int(period)))
    return cpus


class InProcess:
    def __init__(self, job: Job) -> None:
        self._job = job

    def run(self, tasks: Sequence[Task], on_event: Callable[[Task, Event], None]) -> None:
        for task in tasks:
            on_event(task, attempt(self._job, task, partial(on_event, task)))

    def close(self) -> None:
        self._job.close()


def _spawn(descriptor: int, threads: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-c", _BOOT, str(descriptor), *(os.path.abspath(path) for path in sys.path)],
        pass_fds=[descriptor],
        stdin=subprocess.DEVNULL,
        stdout=2,  # what a transform prints is not the command's result
        env={"OMP_NUM_THREADS": str(threads), **os.environ},
        start_new_session=True,  # Ctrl-C reaches the parent alone, which then stops its workers in order
    )


class _NoPandas:
    """Where pandas is installed, pyarrow imports it only to check types, which takes longer than many a task."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("shardstream's own code does not use pandas", name=name)


class _Fork:
    """A forked worker, with the part of Popen's interface that the pool uses."""

    def __init__(self, descriptor: int, parents: Sequence[int]) -> None:
        self._code: int | None = None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about Arrow's threads, which are made to be forked
            self._pid = os.fork()
        if self._pid == 0:
            try:
                os.setsid()
                for end in parents:
                    os.close(end)
                sys.meta_path.insert(0, _NoPandas())
                serve(descriptor)
            finally:
                os._exit(1)

    def poll(self) -> int | None:
        if self._code is None:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            self._code = os.waitstatus_to_exitcode(status) if pid else None
        return self._code

    def wait(self, timeout: float) -> int:
        deadline = time.monotonic() + timeout
        while (code := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("a worker", timeout)
            time.sleep(0.002)
        return code

    def kill(self) -> None:
        os.kill(self._pid, signal.SIGKILL)


class _Worker:
    def __init__(self, threads: int, fork: bool, others: Sequence[_Worker]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            ours.setblocking(True)  # whatever default timeout the caller has set for sockets
            theirs.setblocking(True)
            parents = [ours.fileno(), *(other.connection.fileno() for other in others)]
            self.process = _Fork(theirs.fileno(), parents) if fork else _spawn(theirs.fileno(), threads)
        self.connection: Connection = Connection(ours.detach())
        self.task: Task | None = None
        self.has_job = False

    def give(self, job: bytes, task: Task) -> None:
        self.task = task
        with suppress(OSError):  # a dead worker is noticed when its reply is due
            if not self.has_job:
                self.connection.send_bytes(job)
            self.connection.send_bytes(pickle.dumps(task))
        self.has_job = True

    def receive(self) -> Event | None:
        """The worker's next message, or None if it has died."""
        try:
            return self.connection.recv() if self.connection.poll() else None
        except (EOFError, OSError):
            return None

    def reap(self, deadline: float) -> int:
        try:
            return self.process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait(KILL_SECONDS)


class Processes:
    def __init__(self, job: Job, count: int, *, plain: bool) -> None:
        self._job, self._count, self._plain = job, count, plain
        self._pickled = job.pickled(other_machines=False)
        self._workers: list[_Worker] = []

    def run(self, tasks: Sequence[Task], on_event: Callable[[Task, Event], None]) -> None:
        # Outsized tasks go first, so that none is left to run alone at the end.
        usual = sum(task.weight for task in tasks) / len(tasks)
        waiting = deque(sorted(tasks, key=lambda task: -task.weight if task.weight > 2 * usual else 0))
        deaths: Counter[str] = Counter()
        while busy := self._hand_out(waiting):
            ready = wait([worker.connection for worker in busy], timeout=1)
            for worker in busy:
                # A child of the transform's can hold the connection open after the worker is gone.
                if worker.task is None or (worker.connection not in ready and worker.process.poll() is None):
                    continue
                task, event = worker.task, worker.receive()
                if not isinstance(event, TaskProgress):
                    worker.task = None
                if event is None:
                    code = self._bury(worker)
                    deaths[task.name] += 1
                    if deaths[task.name] < MAX_ATTEMPTS:
                        waiting.appendleft(task)
                        continue
                    event = self._died(task, code)
                on_event(task, event)

    def _hand_out(self, waiting: deque[Task]) -> list[_Worker]:
        idle = [worker for worker in self._workers if worker.task is None]
        while len(idle) < len(waiting) and len(self._workers) < self._count:
            fork = self._plain and sys.platform == "linux" and threading.active_count() == 1
            self._workers.append(_Worker(max(1, usable_cpus() // self._count), fork, self._workers))
            idle.append(self._workers[-1])
        for worker in idle[: len(waiting)]:
            worker.give(self._pickled, waiting.popleft())
        return [worker for worker in self._workers if worker.task is not None]

    def _bury(self, worker: _Worker) -> int:
        self._workers.remove(worker)
        worker.connection.close()
        return worker.reap(time.monotonic() + STOP_SECONDS)

    def _died(self, task: Task, code: int) -> BuildError:
        if code == -signal.SIGKILL:
            cause = "was killed, which usually means that memory ran out. Use fewer --workers or a larger machine"
        else:
            how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            cause = f"crashed ({how}). Check the transform on that input"
        return BuildError(
            f"task {task.name} ({self._job.describe(task)}) was tried {MAX_ATTEMPTS} times, and its worker {cause}, "
            "then run the same command again."
        )

    def close(self) -> None:
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.connection.close()  # a worker stops when its connection does
        deadline = time.monotonic() + STOP_SECONDS
        for worker in workers:
            worker.reap(deadline)
