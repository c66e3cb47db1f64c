"""Decide, for one loader, which of the pool's workers hold its dataset and which of them makes which batch.

Only the pool's thread calls these methods. A request is with one worker at a time, and a worker that is given up on is
stopped and never listened to again, so a batch is delivered once.
"""

from __future__ import annotations

import itertools
import logging
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import ray

import shardstream
from shardstream.errors import WorkerError
from shardstream.workers.messages import Message
from shardstream.workers.ray.actors import Actor, Call
from shardstream.workers.shipping import Shipment

CALLS_PER_WORKER = 2  # one to work on, and one that is there when that is done
LOAD_SECONDS = 600.0  # at least this long to import torch and receive the dataset
GATHER_SECONDS = 15.0  # how long the first worker's lanes are held down to its share while the others start
START_SECONDS = 10.0  # a wait this short, on a cluster that has CPUs, is only Ray starting a process
NOTICE_SECONDS = 60.0

logger = logging.getLogger("shardstream")
_numbers = itertools.count()


class RemoteSettings(NamedTuple):
    address: str | None
    num_workers: int | None
    lanes: int | None  # for a stream
    timeout: float
    wait_timeout: float
    max_retries: int


@dataclass(eq=False)
class Request:
    step: int
    message: Message
    lane: int | None
    finish: Callable[[Message], Any]
    future: Future[Any] = field(default_factory=Future)
    losses: int = 0


@dataclass(eq=False)
class _Member:
    """A worker that was sent the dataset."""

    actor: Actor
    number: int
    loaded: bool = False
    lanes: set[int] = field(default_factory=set)


class Scheduler:
    def __init__(self, shipment: Shipment, settings: RemoteSettings, ranks: int) -> None:
        self.settings, self.ranks = settings, ranks
        self.width = settings.num_workers or 1  # the workers it wants, which the pool keeps up to date
        self._number = next(_numbers)
        self._shipment: Any = shipment
        self._members: list[_Member] = []
        self._unfit: dict[Actor, WorkerError] = {}
        self._requests: set[Request] = set()  # of the running pass, and not done
        self._queued: list[Request] = []
        self._failed_loads = 0
        self._first_loaded: float | None = None
        self._waiting_since: float | None = None
        self._next_notice = 0.0

    def add(self, request: Request) -> None:
        self._requests.add(request)
        self._queued.append(request)

    def end_pass(self) -> None:
        self._fail(WorkerError("the pass was ended while a thread was waiting for its next batch."))
        for member in self._members:
            if member.lanes:
                member.actor.tell("drop", self._number, None)
                member.lanes.clear()

    def unload(self) -> None:
        self.end_pass()
        for member in self._members:
            member.actor.tell("unload", self._number)

    def run(self, actors: Sequence[Actor], cpus: int) -> None:
        """Do whatever can be done now."""
        self._members = [member for member in self._members if member.actor.alive]
        self._unfit = {actor: error for actor, error in self._unfit.items() if actor.alive}
        if not self._requests:
            return
        self._load_on_free_actors(actors)
        ready = [member for member in self._members if member.loaded]
        expected = max(1, min(self.width, cpus) - len(self._unfit))
        if ready:
            self._waiting_since = None
            self._place_lanes(ready, expected)
            self._dispatch(ready)
        elif self._members:  # loading has a deadline of its own
            self._waiting_since = None
        elif self._unfit and len(self._unfit) >= min(self.width, cpus):
            self._fail(next(iter(self._unfit.values())))
        else:
            self._wait(cpus)

    def _load_on_free_actors(self, actors: Sequence[Actor]) -> None:
        if len(self._members) >= self.width:
            return
        taken = {member.actor for member in self._members}
        free = [actor for actor in actors if actor.place and actor not in taken and actor not in self._unfit]
        for actor in free[: self.width - len(self._members)]:
            if isinstance(self._shipment, Shipment):
                self._shipment = ray.put(self._shipment)
            number = min(set(range(len(self._members) + 1)) - {member.number for member in self._members})
            self._members.append(member := _Member(actor, number))
            seconds = max(LOAD_SECONDS, self.settings.timeout)
            call = Call(seconds, partial(self._loaded, member), partial(self._refused, member), self._lost_loading)
            actor.call(call, "load", self._number, self._shipment, shardstream.__version__, number, self.width)

    def _loaded(self, member: _Member, _: None) -> None:
        member.loaded, self._failed_loads = True, 0
        self._first_loaded = self._first_loaded or time.monotonic()

    def _refused(self, member: _Member, error: BaseException) -> None:
        """One badly set up machine must not end a run that has others."""
        self._members.remove(member)
        cause = getattr(error, "cause", error)
        if missing := re.search("No module named ('[^']+')", str(cause)):  # as text, since Ray may have wrapped it
            why = f"it has no module {missing[1]}. Install on every worker the packages that the trainer imports."
        else:
            why = f"{type(cause).__name__}: {cause}"
        refusal = self._unfit[member.actor] = WorkerError(
            f"the worker on {member.actor.place} cannot load the dataset: {why}"
        )
        refusal.__cause__ = error
        logger.warning("RemoteDataLoader: %s", refusal)

    def _lost_loading(self, fate: str | None) -> None:
        self._failed_loads += fate is not None
        if fate and self._failed_loads > self.settings.max_retries + self.width - 1:
            advice = "Check that the dataset fits in a worker's memory, and that unpickling it does not crash."
            self._fail(WorkerError(f"workers keep failing while they load the dataset. Last, {fate}. {advice}"))

    def _place_lanes(self, ready: list[_Member], expected: int) -> None:
        """Give each lane a worker, and keep the workers within one lane of each other. A move costs a window's read."""
        lanes = self.settings.lanes
        if not lanes:
            return
        gathering = time.monotonic() - (self._first_loaded or 0) < GATHER_SECONDS
        most = -(-lanes // expected) if gathering else lanes
        unplaced = {request.lane for request in self._queued}.difference(*(member.lanes for member in ready))
        for lane in dict.fromkeys(request.lane for request in self._queued if request.lane in unplaced):
            idlest = min(ready, key=_lane_count)
            if lane is not None and len(idlest.lanes) < most:
                idlest.lanes.add(lane)
        while True:
            idlest, busiest = min(ready, key=_lane_count), max(ready, key=_lane_count)
            if len(busiest.lanes) - len(idlest.lanes) < 2:
                return
            idlest.lanes.add(lane := busiest.lanes.pop())
            busiest.actor.tell("drop", self._number, lane)

    def _dispatch(self, ready: list[_Member]) -> None:
        free = [member for member in ready if len(member.actor.calls) < CALLS_PER_WORKER]
        self._queued.sort(key=lambda request: request.step)
        sent = set()
        for request in self._queued:
            if not free:
                break
            if able := [member for member in free if request.lane is None or request.lane in member.lanes]:
                # The longest idle, so that a new worker gets work even when the trainer is the slower side.
                member = min(able, key=lambda member: (len(member.actor.calls), member.actor.busy_since))
                outcomes = (partial(handle, request) for handle in (self._made, self._raised, self._lost))
                member.actor.call(Call(self.settings.timeout, *outcomes), "fetch", self._number, request.message)
                sent.add(request)
                if len(member.actor.calls) >= CALLS_PER_WORKER:
                    free.remove(member)
        self._queued = [request for request in self._queued if request not in sent]

    def _made(self, request: Request, reply: Message) -> None:
        if request not in self._requests:
            return
        try:
            batch = request.finish(reply)
        except Exception as error:
            self._raised(request, error)
        else:
            self._requests.remove(request)
            request.future.set_result(batch)

    def _raised(self, request: Request, error: BaseException) -> None:
        if request in self._requests:
            self._requests.remove(request)
            request.future.set_exception(error)

    def _lost(self, request: Request, fate: str | None) -> None:
        if request not in self._requests:
            return
        request.losses += fate is not None
        if request.losses > self.settings.max_retries:
            tries = f"{request.losses} {'try' if request.losses == 1 else 'tries'}"
            advice = "If the batch is only slow, raise timeout. If machines come and go, raise max_retries."
            self._raised(request, WorkerError(f"batch {request.step} failed in {tries}. Last, {fate}. {advice}"))
            return
        if fate:
            logger.warning("RemoteDataLoader: %s. Batch %d goes to another.", fate, request.step)
        self._queued.append(request)

    def _wait(self, cpus: int) -> None:
        now, limit = time.monotonic(), self.settings.wait_timeout
        if self._waiting_since is None:
            self._waiting_since, self._next_notice = now, now + (min(START_SECONDS, limit / 2) if cpus else 0)
        if now - self._waiting_since > limit:
            reason = next(map(str, self._unfit.values()), None) or _shortage(cpus)
            self._fail(WorkerError(f"no worker came in {limit:g} seconds (wait_timeout): {reason}"))
        elif now >= self._next_notice:
            self._next_notice = now + NOTICE_SECONDS
            logger.warning("RemoteDataLoader is waiting for a worker, for up to %g seconds: %s", limit, _shortage(cpus))

    def _fail(self, error: BaseException) -> None:
        for request in list(self._requests):
            self._raised(request, error)
        self._queued, self._waiting_since, self._failed_loads = [], None, 0


def _lane_count(member: _Member) -> int:
    return len(member.lanes)


def _shortage(cpus: int) -> str:
    address = ray.get_runtime_context().gcs_address
    state = f"has {cpus} CPUs, on which none has started yet" if cpus else "has no CPUs"
    advice = f"Add a machine with: shardstream worker --address {address}"
    return f"the Ray cluster {state}. A worker needs one that is free. {advice}"
