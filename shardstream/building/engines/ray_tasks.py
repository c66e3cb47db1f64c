"""Run tasks on a Ray cluster. Workers read and write the store themselves; only tasks and outcomes pass through Ray."""

from __future__ import annotations

import secrets
import statistics
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from shardstream.building.jobs import MAX_ATTEMPTS, Event, Job, Outcome, Started, Task, attempt, open_job
from shardstream.errors import BuildError, SchemaError, ShardstreamError, UsageError
from shardstream.workers.ray.cluster import connect
from shardstream.workers.shipping import Shipment

MAX_LOSSES = 10  # of the worker or node that runs one task
STRAGGLER_SECONDS = 10.0
STRAGGLER_FACTOR = 3
NO_CPU_SECONDS = 1800
STOP_SECONDS = 10

_loaded: tuple[str, Job | ShardstreamError] | None = None  # in a worker: the job, which sets its transform up once


def _run_remotely(run: str, shipment: Shipment, task: Task) -> tuple[Outcome | ShardstreamError, float]:
    global _loaded
    if _loaded is None or _loaded[0] != run:
        _loaded = run, open_job(shipment)
    job, started = _loaded[1], time.monotonic()
    return attempt(job, task, lambda _: None), time.monotonic() - started


class RayTasks:
    """The engine that runs tasks on Ray. It tries failed tasks again, and starts copies of slow ones on idle CPUs."""

    def __init__(self, job: Job, address: str | None, limit: int | None) -> None:
        self._job, self._address, self._limit = job, address, limit
        self._shipment, self._run = job.ship(other_machines=True), secrets.token_hex(8)
        self._connection = ExitStack()
        self._ray: Any = None
        self._running: dict[Any, tuple[Task, float]] = {}  # by object reference, with the time of submission
        self._cpus, self._counted_at, self._had_cpus_at = 0, float("-inf"), 0.0

    def run(self, tasks: Sequence[Task], on_event: Callable[[Task, Event], None]) -> None:
        if self._ray is None:
            self._ray = self._connection.enter_context(connect(self._address, num_cpus=self._limit))
            self._remote = self._ray.remote(num_cpus=1, max_retries=0)(_run_remotely)
            self._shared = self._ray.put(self._shipment)
        self._had_cpus_at = time.monotonic()
        waiting, unfinished = deque(tasks), {task.name for task in tasks}
        failures: Counter[tuple[str, bool]] = Counter()
        paces: deque[float] = deque(maxlen=1000)  # seconds for each byte of weight
        while unfinished:
            self._submit(waiting, paces, on_event)
            ready, _ = self._ray.wait(list(self._running), timeout=0.5)
            for reference in ready:
                task, _ = self._running.pop(reference)
                event, seconds = self._result(reference, task)
                if isinstance(event, Outcome):
                    paces.append((seconds or 0) / task.weight)
                    self._cancel([other for other, (twin, _) in self._running.items() if twin.name == task.name])
                elif any(twin.name == task.name for twin, _ in self._running.values()):
                    continue
                elif not isinstance(event, SchemaError | UsageError):
                    lost = seconds is None
                    failures[task.name, lost] += 1
                    if failures[task.name, lost] < (MAX_LOSSES if lost else MAX_ATTEMPTS):
                        waiting.appendleft(task)
                        continue
                unfinished.remove(task.name)
                on_event(task, event)

    def _result(self, reference: Any, task: Task) -> tuple[Outcome | ShardstreamError, float | None]:
        """How the attempt ended, and the seconds that it took, which are None if its worker was lost."""
        try:
            return self._ray.get(reference, timeout=STOP_SECONDS)
        except self._ray.exceptions.RayError as error:
            cause = str(getattr(error, "cause", error)).strip().partition("\n")[0]
            return BuildError(
                f"task {task.name} ({self._job.describe(task)}) failed on Ray {MAX_LOSSES} times: {cause} Check that "
                "every node has shardstream and enough memory, then run the same command again."
            ), None

    def _submit(self, waiting: deque[Task], paces: Sequence[float], on_event: Callable[[Task, Event], None]) -> None:
        now, cpus = time.monotonic(), self._count_cpus()
        # Twice the CPUs keeps every worker fed, and shows the autoscaler that there is more to do.
        while waiting and len(self._running) < (self._limit or 2 * cpus + 1):
            self._start(task := waiting.popleft())
            on_event(task, Started())
        idle = min(self._limit or cpus, cpus) - len(self._running)
        if waiting or idle <= 0 or not paces:
            return
        pace = statistics.median(paces)
        copies = Counter(task.name for task, _ in self._running.values())
        newest = {task.name: (task, since) for task, since in self._running.values()}
        late = [
            task
            for task, since in newest.values()
            if copies[task.name] < MAX_ATTEMPTS
            and now - since > copies[task.name] * max(STRAGGLER_SECONDS, STRAGGLER_FACTOR * pace * task.weight)
        ]
        for task in late[:idle]:
            self._start(task)

    def _start(self, task: Task) -> None:
        self._running[self._remote.remote(self._run, self._shared, task)] = task, time.monotonic()

    def _count_cpus(self) -> int:
        now = time.monotonic()
        if now - self._counted_at > 1:
            self._cpus, self._counted_at = int(self._ray.cluster_resources().get("CPU", 0)), now
            if self._cpus:
                self._had_cpus_at = now
            elif now - self._had_cpus_at > NO_CPU_SECONDS:
                raise BuildError(
                    "the Ray cluster has had no CPU for half an hour. Add nodes, and run the command again."
                )
            else:
                warnings.warn("the Ray cluster has no CPU yet: waiting for a node to join.", stacklevel=1)
        return self._cpus

    def _cancel(self, references: list[Any]) -> None:
        """Interrupt attempts, so that they remove their files, and kill those that do not end."""
        if not references:
            return
        for reference in references:
            del self._running[reference]
            self._ray.cancel(reference)
        for reference in self._ray.wait(references, num_returns=len(references), timeout=1)[1]:
            self._ray.cancel(reference, force=True)

    def close(self) -> None:
        with self._connection, suppress(Exception):  # the cluster itself may be what failed
            self._cancel(list(self._running))
        self._ray = None
