"""The process's Ray actors, and the one thread that connects to Ray, drives them and disconnects.

All loaders of a process share the actors, so a validation loader never waits for CPUs that the training loader holds.
Other threads only post functions to the pool's thread, which is safe even from the garbage collector.
"""

from __future__ import annotations

import atexit
import os
import queue
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any

import ray

from shardstream.errors import UsageError, WorkerError
from shardstream.runtime import collector
from shardstream.workers.ray.actors import Actor, actor_class
from shardstream.workers.ray.cluster import connect, current_session
from shardstream.workers.ray.scheduler import Scheduler

TICK_SECONDS = 0.25  # how often deadlines are looked at
RECOUNT_SECONDS = 1.0  # how often the cluster's CPUs are counted and lost workers replaced
SILENCE_SECONDS = 300.0  # the longest that a call into Ray may take
STOP_SECONDS = 60.0

_lock = threading.RLock()
_latest: ActorPool | None = None


class ActorPool:
    _thread: threading.Thread

    def __init__(self, address: str | None, num_cpus: int | None, previous: ActorPool | None) -> None:
        self.address = address
        self.ended: Future[None] = Future()  # holds the error, if one ended it
        self._pid = os.getpid()
        self._users: set[Scheduler] = set()
        self._stopping = False
        collector.watch(self)
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._connected: Future[None] = Future()
        self._beat = time.monotonic()
        self._private = False  # started for this process alone
        self._schedulers: list[Scheduler] = []
        self._actors: list[Actor] = []
        self._cpus, self._next_recount = 0, 0.0
        # Started from here, Ray also leaves the trainer's SIGTERM handler alone.
        earlier = previous._thread if previous else None
        self._thread = threading.Thread(target=self._run, args=(num_cpus, earlier), name="shardstream", daemon=True)

    @classmethod
    def join(cls, scheduler: Scheduler) -> ActorPool:
        """The running pool, or a new one. Follow it with `wait_connected`, and in the end with `leave`."""
        global _latest
        address, workers = scheduler.settings.address, scheduler.settings.num_workers
        with _lock:
            pool = _latest if _latest and _latest._pid == os.getpid() else None
            if pool is None or pool._stopping:
                pool = _latest = cls(address, workers if (workers or 0) > (os.cpu_count() or 1) else None, pool)
                atexit.register(pool._stop)  # after Ray's own, so that it runs before
            elif address and address != pool.address and (pool.address or pool._private):
                raise UsageError(
                    f"address is {address!r}, but another RemoteDataLoader of this process uses "
                    f"{pool.address or 'a Ray of its own'}. Give both the same address, or close that one first."
                )
            pool._users.add(scheduler)
        pool.post(partial(pool._add, scheduler))
        return pool

    def wait_connected(self) -> None:
        state = random.getstate()  # Ray draws its ports from the generator that the user may have seeded
        with _lock:
            if self._thread.ident is None:
                self._thread.start()
        try:
            self.result(self._connected)
        finally:
            random.setstate(state)

    def leave(self, scheduler: Scheduler) -> None:
        """The last to leave stops the actors, and Ray too if the pool started it."""
        if self._pid != os.getpid():
            return
        with _lock:
            self._users.discard(scheduler)
            last = not self._users
            self._stopping |= last
        if last:
            self._stop()
        else:
            self.post(partial(self._remove, scheduler))

    def post(self, action: Callable[[], object]) -> None:
        self._inbox.put(action)

    def result(self, future: Future[Any]) -> Any:
        """Wait for something that the pool's thread will do. It enforces the deadlines, so this watches only it."""
        while not future.done():
            wait([future, self.ended], SILENCE_SECONDS / 10, "FIRST_COMPLETED")
            if self.ended.done() and not future.done():
                raise self.ended.exception() or WorkerError("the loader's workers were stopped. Call iter() again.")
            if not future.done() and time.monotonic() - self._beat > SILENCE_SECONDS:
                raise WorkerError(f"Ray has not answered for {SILENCE_SECONDS:g} seconds. Check its head node.")
        return future.result()

    def _stop(self) -> None:
        self._stopping = True
        self.post(lambda: None)
        if collector.is_running_here() or self._thread is threading.current_thread():
            return  # the thread ends by itself, and the next pool or the exit waits for it
        atexit.unregister(self._stop)
        if self._thread.is_alive():
            self._thread.join(STOP_SECONDS)

    def _run(self, num_cpus: int | None, earlier: threading.Thread | None) -> None:
        try:
            if earlier is not None and earlier.is_alive():
                earlier.join(STOP_SECONDS)
            self._private = not ray.is_initialized() and (self.address or os.getenv("RAY_ADDRESS", "local")) == "local"
            with connect(self.address, num_cpus=num_cpus):
                self._serve()
        except BaseException as error:
            self._stopping = True
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)
        finally:
            self._actors, self._schedulers, self._inbox = [], [], queue.SimpleQueue()
            collector.unwatch(self)

    def _serve(self) -> None:
        cls, session = actor_class(), current_session()
        self._connected.set_result(None)
        try:
            while not self._stopping:
                self._beat = time.monotonic()
                if current_session() != session:  # any further call would start a new Ray
                    raise WorkerError("Ray was shut down while a RemoteDataLoader was using it. Call iter() again.")
                self._turn(cls)
                with suppress(queue.Empty):
                    self._inbox.get(timeout=TICK_SECONDS)()
        finally:
            if current_session() == session:
                for actor in self._actors:
                    actor.stop()

    def _turn(self, cls: Any) -> None:
        while not self._inbox.empty():  # a reply that has come is never late
            self._inbox.get()()
        for actor in self._actors:
            actor.check()
        self._actors = [actor for actor in self._actors if actor.alive]
        if self._schedulers and time.monotonic() >= self._next_recount:
            self._resize(cls)
            self._next_recount = time.monotonic() + RECOUNT_SECONDS
        for scheduler in self._schedulers:
            scheduler.run(self._actors, self._cpus)

    def _resize(self, cls: Any) -> None:
        """Actors that do not fit wait in Ray's queue, where an autoscaler sees them and a new machine starts them."""
        self._cpus = int(ray.cluster_resources().get("CPU", 0))
        for scheduler in self._schedulers:
            asked, lanes = scheduler.settings.num_workers, scheduler.settings.lanes
            share = max(1, self._cpus // scheduler.ranks)  # or the first rank to ask would leave none for the others
            alone = scheduler.ranks == 1 or self._private
            scheduler.width = asked if asked and alone else min(share, asked or lanes or share)
        wanted = max(scheduler.width for scheduler in self._schedulers)
        self._actors += [Actor(cls, self.post) for _ in range(wanted - len(self._actors))]
        self._actors.sort(key=lambda actor: actor.place is None)
        while len(self._actors) > wanted:
            self._actors.pop().stop()

    def _add(self, scheduler: Scheduler) -> None:
        self._schedulers.append(scheduler)
        self._next_recount = 0.0

    def _remove(self, scheduler: Scheduler) -> None:
        self._schedulers.remove(scheduler)
        scheduler.unload()
