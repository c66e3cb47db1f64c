"""Name a task that has gone quiet, as one does whose transform hangs. It is left to run: it may only be slow."""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from shardstream.building.jobs import Event, Started, Task, TaskProgress

QUIET_SECONDS = 20.0
FIRST_QUIET_SECONDS = 300.0  # until there is a sign of life, the transform may be loading a model
QUIET_FACTOR = 4  # times the longest silence that has ended, or been reported

OnEvent = Callable[[Task, Event], None]


class _LastSign(NamedTuple):
    time: float
    task: Task
    progress: TaskProgress | None


class _Watchdog:
    def __init__(self, describe: Callable[[Task], str], on_event: OnEvent) -> None:
        self._describe, self._on_event = describe, on_event
        self._running: dict[str, _LastSign] = {}
        self._longest: float | None = None

    def on_event(self, task: Task, event: Event) -> None:
        now, last = time.monotonic(), self._running.pop(task.name, None)
        if last and not isinstance(event, Started):
            self._longest = max(self._longest or 0, now - last.time)
        if isinstance(event, Started | TaskProgress):
            self._running[task.name] = _LastSign(now, task, event if isinstance(event, TaskProgress) else None)
        self._on_event(task, event)

    def check(self) -> None:
        last = min(self._running.copy().values(), key=lambda sign: sign.time, default=None)
        allowed = FIRST_QUIET_SECONDS if self._longest is None else max(QUIET_SECONDS, QUIET_FACTOR * self._longest)
        if last is None or (quiet := time.monotonic() - last.time) < allowed:
            return
        self._longest = quiet
        share = f", at about {last.progress.share:.0%} of its input" if last.progress else ""
        warnings.warn(
            f"task {last.task.name} ({self._describe(last.task)}) has shown no progress for {quiet:,.0f} s{share}. "
            "The transform may be slow or hang there. Finished tasks are kept if you stop the build.",
            stacklevel=1,
        )


@contextmanager
def watching(describe: Callable[[Task], str] | None, on_event: OnEvent) -> Iterator[OnEvent]:
    """Yields what an engine should call in place of `on_event`. Without `describe`, nothing is watched."""
    if describe is None:
        yield on_event
        return
    watchdog, over = _Watchdog(describe, on_event), threading.Event()

    def watch() -> None:
        while not over.wait(QUIET_SECONDS / 20):
            watchdog.check()

    thread = threading.Thread(target=watch, name="shardstream-watchdog", daemon=True)
    thread.start()
    try:
        yield watchdog.on_event
    finally:
        over.set()
        thread.join(QUIET_SECONDS)
