"""What an engine is given: a job, which can run any of its tasks on any machine, and what comes back."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from shardstream.building.receipts import Receipt, Skipped, Spill
from shardstream.columns.schema import Schema
from shardstream.errors import BuildError, ShardstreamError
from shardstream.workers.usercode import describe_failure

MAX_ATTEMPTS = 3  # of one task in one run


class Packing(NamedTuple):
    """The input of a task that packs other tasks' small outputs into shards."""

    spills: Sequence[Spill]
    schema: Schema
    scale: float  # the whole dataset's size over this task's


class Task(NamedTuple):
    name: str  # names its receipt
    number: int  # its place in the dataset
    weight: int
    packing: Packing | None = None


class TaskProgress(NamedTuple):
    """How far a running task has come."""

    share: float
    records: int


class Outcome(NamedTuple):
    """A finished task, in brief."""

    records: int
    skipped: int
    examples: Sequence[Skipped]

    @classmethod
    def of(cls, receipt: Receipt) -> Outcome:
        return cls(receipt.records, len(receipt.skipped), receipt.skipped[:3])


Event = TaskProgress | Outcome | ShardstreamError


class Job(Protocol):
    """Pickled once for each worker, before it has run anything. It may then keep state from task to task."""

    def run(self, task: Task, report: Callable[[TaskProgress], None]) -> Receipt:
        """Do the task, and return the receipt that counts, which may be another attempt's."""

    def pickled(self, *, other_machines: bool) -> bytes: ...

    def describe(self, task: Task) -> str:
        """The task's input, for an error message."""

    def close(self) -> None: ...


class Engine(Protocol):
    def run(self, tasks: Sequence[Task], on_event: Callable[[Task, Event], None]) -> None:
        """Run every task, ending each with an Outcome or an error. Stop if `on_event` raises."""

    def close(self) -> None:
        """Stop whatever still runs."""


def unpickle_job(data: bytes) -> Job | ShardstreamError:
    """`data` comes from the process that started this worker, never from a store."""
    try:
        return pickle.loads(data)
    except Exception as error:
        return BuildError(
            f"a worker cannot load the transform or source: {describe_failure(error)}. Every machine needs the same "
            "Python and packages; or give the transform as file.py:name."
        )


def attempt(job: Job, task: Task, report: Callable[[TaskProgress], None]) -> Outcome | ShardstreamError:
    """Run a task, with any failure as a value that survives the trip to another process."""
    try:
        return Outcome.of(job.run(task, report))
    except ShardstreamError as error:
        if type(error).__module__ == ShardstreamError.__module__:
            return error
        public = next(kind for kind in type(error).__mro__ if kind.__module__ == ShardstreamError.__module__)
        return public(str(error))
    except Exception as error:
        failure = BuildError(f"task {task.name} failed with {describe_failure(error)}")
        failure.__cause__ = error
        return failure
