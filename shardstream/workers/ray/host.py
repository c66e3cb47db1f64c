"""What runs inside an actor: it holds the work of each loader that uses it, and answers their requests."""

from __future__ import annotations

import socket
from typing import Any, Protocol

from ray.cloudpickle import CloudPickler

import shardstream
from shardstream.errors import WorkerError
from shardstream.workers.messages import Message, Reducer, WorkerFailure, pack
from shardstream.workers.shipping import Shipment


class Work(Protocol):
    """Any worker must be able to answer any request, and alike, so that a request can be repeated elsewhere."""

    def start(self, number: int, count: int) -> None:
        """Called once in each worker, which is told that it is `number` of `count`."""

    def fetch(self, request: Any) -> Any: ...

    def drop(self, lane: int | None) -> None:
        """Let go of what is kept open for a lane, or for all of them."""


_loaded: dict[int, tuple[Work, Reducer]] = {}


def load(job: int, shipment: Shipment, version: str, number: int, count: int) -> None:
    if version != shardstream.__version__:
        raise WorkerError(f"it has shardstream {shardstream.__version__}, and the trainer has {version}.")
    work, reducer = shipment.open()
    work.start(number, count)
    _loaded[job] = work, reducer


def fetch(job: int, request: Message) -> Message:
    """The answer, or a WorkerFailure in its place."""
    work, reducer = _loaded[job]
    try:
        try:
            return pack(work.fetch(request.open()), CloudPickler, reducer)
        except StopIteration as error:  # raised as it is in the trainer, it would pass for the end of the epoch
            raise WorkerError("the dataset raised StopIteration. For an index it lacks, raise IndexError.") from error
    except Exception as error:
        failure = WorkerFailure.as_raised(error, f"in a remote worker on {socket.gethostname()}")
        return pack(failure, CloudPickler, reducer)


def drop(job: int, lane: int | None) -> None:
    if job in _loaded:
        _loaded[job][0].drop(lane)


def unload(job: int) -> None:
    drop(job, None)
    _loaded.pop(job, None)
