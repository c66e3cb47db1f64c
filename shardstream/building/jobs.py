"""What an engine is given: a job, which can run any of its tasks on any machine, and what comes back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from shardstream.building.receipts import Receipt, Skipped, Spill
from shardstream.columns.schema import Schema
from shardstream.errors import BuildError, ShardstreamError
from shardstream.workers.messages import own_error
from shardstream.workers.shipping import Shipment
from shardstream.workers.usercode import describe_failure

MAX_ATTEMPTS = 3  # of one task in one run


class Packing(NamedTuple):
    """The input of a task that packs other tasks' small outputs into shards."""

    spills: Sequence[Spill]
    schema: Schema
    scale: float  # the whole dataset's size over this task's


class Task(NamedTuple):
    """The unit of work, and of retrying: it reads pieces of the source or, with `packing`, other tasks' spills."""

    name: str  # names its receipt
    number: int  # its place in the dataset
    weight: int  # about how many bytes of work
    packing: Packing | None = None
    traced: bool = False  # report each input before the transform gets it, since an earlier attempt's worker died


class Started:
    """An engine has handed a task to a worker."""


class TaskProgress(NamedTuple):
    """How far a running task has come."""

    share: float  # of its input, from 0 to 1
    records: int
    place: str = ""  # of the input that comes next, if the task is traced


class Outcome(NamedTuple):
    """What a worker tells the driver of a finished task. The receipt has the rest."""

    records: int
    skipped: int
    examples: Sequence[Skipped]


Event = Started | TaskProgress | Outcome | ShardstreamError
Report = Callable[[TaskProgress], None]


class Job(Protocol):
    """Runs the tasks of one plan. Each worker is sent a fresh copy, which may then keep state from task to task."""

    def run(self, task: Task, report: Report) -> Receipt:
        """Do the task, and return the receipt that counts, which may be another attempt's."""

    def ship(self, *, other_machines: bool) -> Shipment: ...

    def describe(self, task: Task) -> str:
        """The task's input, for an error message."""

    def close(self) -> None: ...


class Engine(Protocol):
    """Runs a job's tasks somewhere: in this process, in worker processes, or on Ray."""

    def run(self, tasks: Sequence[Task], on_event: Callable[[Task, Event], None]) -> None:
        """Run every task, ending each with an Outcome or an error. Stop if `on_event` raises."""

    def close(self) -> None:
        """Stop whatever still runs."""


def open_job(shipment: Shipment) -> Job | ShardstreamError:
    try:
        return shipment.open()[0]
    except Exception as error:
        return BuildError(
            f"a worker cannot load the transform or source: {describe_failure(error)}. Every machine needs the same "
            "Python and packages; or give the transform as file.py:name."
        )


def attempt(job: Job | ShardstreamError, task: Task, report: Report) -> Outcome | ShardstreamError:
    """Run a task, with any failure as a value that survives the trip to another process."""
    if isinstance(job, ShardstreamError):  # from `open_job`
        return job
    try:
        receipt = job.run(task, report)
        return Outcome(receipt.records, len(receipt.skipped), receipt.skipped[:3])
    except Exception as error:
        if own := own_error(error):
            return own
        failure = BuildError(f"task {task.name} failed with {describe_failure(error)}")
        failure.__cause__ = error
        return failure
