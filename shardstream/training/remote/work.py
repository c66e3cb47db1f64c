"""What runs in a remote worker. Any worker can make any batch, and makes it the same, so a request can be repeated."""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data._utils import worker as torch_worker

import shardstream
from shardstream.errors import WorkerError
from shardstream.order.arrays import Key
from shardstream.order.settings import Position
from shardstream.reading.lane import LaneReader
from shardstream.runtime.threads import Scope
from shardstream.training.batching import BatchMaker
from shardstream.training.seeding import seeded
from shardstream.workers.shipping import Message, Shipment, pack


class Work(Protocol):
    def fetch(self, request: Any) -> Any: ...

    def drop(self, lane: int | None) -> None:
        """Let go of a lane, or of all of them."""


class Picks(NamedTuple):
    """A request for a batch of a map-style dataset."""

    key: Key
    indexes: Any


@dataclass
class MapWork:
    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool

    def fetch(self, request: Picks) -> Any:
        with seeded(request.key):
            if not self.batched:
                return self.collate_fn(self.dataset[request.indexes])
            if getattr(self.dataset, "__getitems__", None):
                return self.collate_fn(self.dataset.__getitems__(request.indexes))
            return self.collate_fn([self.dataset[index] for index in request.indexes])

    def drop(self, lane: int | None) -> None:
        pass


class Step(NamedTuple):
    """A request for the batch of a stream that comes next at `position`."""

    position: Position
    rank: int

    @property
    def lane(self) -> int:
        return self.position.steps % self.position.topology.workers


@dataclass
class _OpenLane:
    upcoming: Step
    scope: Scope
    lane: LaneReader
    batches: Iterator[Any]
    reported: Counter[str] = field(default_factory=Counter)


@dataclass
class StreamWork:
    """Keeps each lane open for as long as its steps are asked for in order, and else enters it afresh."""

    feed: BatchMaker
    _open: dict[int, _OpenLane] = field(default_factory=dict)

    def fetch(self, request: Step) -> tuple[Any, Counter[str]]:
        """The batch, and what the lane has read from the store since its last one."""
        reading = self._open.get(request.lane)
        if reading is None or reading.upcoming != request:
            self.drop(request.lane)
            reading = self._open[request.lane] = self._enter(request)
        batch = next(reading.batches)
        reading.upcoming = Step(request.position.after(request.position.topology.workers), request.rank)
        before, reading.reported = reading.reported, reading.lane.counters()
        return batch, reading.reported - before

    def drop(self, lane: int | None) -> None:
        for number in [number for number in self._open if lane in (None, number)]:
            self._open.pop(number).scope.close()

    def _enter(self, request: Step) -> _OpenLane:
        plan, scope = self.feed.stream.plan(request.position), Scope()
        lane = LaneReader(self.feed.stream, plan, request.rank, request.lane, scope)
        return _OpenLane(request, scope, lane, self.feed.batches(lane, plan, request.rank, request.lane))


@dataclass
class Setup:
    """What a loader sends to each worker, once."""

    work: Work
    worker_init_fn: Callable[[int], object] | None = None


class _Loaded(NamedTuple):
    work: Work
    classes: dict[type, int]


_jobs: dict[int, _Loaded] = {}


def load(job: int, shipment: Shipment, version: str, number: int, count: int) -> None:
    if version != shardstream.__version__:
        raise WorkerError(f"it has shardstream {shardstream.__version__}, and the trainer has {version}.")
    torch.set_num_threads(1)
    setup, classes = shipment.open()
    if setup.worker_init_fn is not None:
        # Only for this call: while it is set, torch collates into shared memory, which is of no use across machines.
        dataset: Any = getattr(setup.work, "dataset", None)
        torch_worker._worker_info = torch_worker.WorkerInfo(id=number, num_workers=count, seed=number, dataset=dataset)
        try:
            setup.worker_init_fn(number)
        finally:
            torch_worker._worker_info = None
    _jobs[job] = _Loaded(setup.work, classes)


def fetch(job: int, request: Message) -> Message:
    """The batch, or the exception that torch's own workers would send in its place."""
    work, classes = _jobs[job]
    try:
        try:
            return pack(work.fetch(request.open()), classes)
        except StopIteration as error:  # raised as it is in the trainer, it would pass for the end of the epoch
            raise WorkerError("the dataset raised StopIteration. For an index it lacks, raise IndexError.") from error
    except Exception:
        return pack(ExceptionWrapper(where=f"in a remote worker on {socket.gethostname()}"), classes)


def drop(job: int, lane: int | None) -> None:
    if job in _jobs:
        _jobs[job].work.drop(lane)


def unload(job: int) -> None:
    drop(job, None)
    _jobs.pop(job, None)
