"""One Ray actor, as the pool's thread sees it."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import ray


def actor_class() -> Any:
    """Defined in a function so that it is sent whole: it must start on a machine that lacks shardstream, to say so."""

    class ShardstreamWorker:
        def locate(self) -> str:
            import os
            import socket

            return f"{socket.gethostname()} (process {os.getpid()})"

        def call(self, name: str, *args: Any) -> Any:
            import importlib

            return getattr(importlib.import_module("shardstream.workers.ray.host"), name)(*args)

    # Naming a strategy also keeps the actors out of the placement group of a Ray Train worker.
    return ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(ShardstreamWorker)


class Call(NamedTuple):
    """The deadline of one call to an actor, and what to do with each way that it can end."""

    seconds: float  # allowed from when it comes to the head of the queue
    on_result: Callable[[Any], object]
    on_error: Callable[[BaseException], object]
    on_loss: Callable[[str | None], object]  # with what became of the worker, if this was the call that it was in


def _ignore(_: object) -> None:
    pass


class Actor:
    """A remote worker process, which runs its calls in order. Only the pool's thread, which `post` reaches, uses it."""

    def __init__(self, cls: Any, post: Callable[[Callable[[], object]], None]) -> None:
        self.place: str | None = None  # known once Ray has found it a CPU and started it
        self.alive = True
        self.calls: dict[Future[Any], Call] = {}
        self.busy_since = time.monotonic()
        self._post = post
        self._handle = cls.remote()
        self._watch(self._handle.locate.remote(), Call(float("inf"), self._started, _ignore, _ignore))

    def call(self, call: Call, name: str, *args: Any) -> None:
        """Run a function of `host`."""
        self._watch(self._handle.call.remote(name, *args), call)

    def tell(self, name: str, *args: Any) -> None:
        """The same, where the outcome is of no interest."""
        if self.alive:
            self._handle.call.remote(name, *args)

    def check(self) -> None:
        """Stop the worker if its call is overdue."""
        current = next(iter(self.calls.values()), None)
        if current and time.monotonic() - self.busy_since > current.seconds:
            self.stop(f"took longer than the timeout of {current.seconds:g} seconds")

    def stop(self, fate: str | None = None) -> None:
        self.alive = False
        calls, self.calls = self.calls, {}
        ray.kill(self._handle)
        for call in calls.values():
            call.on_loss(fate and f"the worker on {self.place} {fate}")
            fate = None

    def _started(self, place: str) -> None:
        self.place = place

    def _watch(self, reference: Any, call: Call) -> None:
        if not self.calls:
            self.busy_since = time.monotonic()
        future = reference.future()
        self.calls[future] = call
        future.add_done_callback(lambda done: self._post(partial(self._returned, done)))

    def _returned(self, future: Future[Any]) -> None:
        if future not in self.calls:
            return
        error = future.exception()
        if error is not None and not isinstance(error, ray.exceptions.RayTaskError):
            self.stop(f"died ({_last_words(error)})")
            return
        self.busy_since = time.monotonic()
        call = self.calls.pop(future)
        if error is None:
            call.on_result(future.result())
        else:
            call.on_error(error)


def _last_words(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    return f"{type(error).__name__}: {lines[0 if 'memory' in lines[0] else -1][:300]}"
