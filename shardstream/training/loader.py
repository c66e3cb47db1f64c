"""StreamLoader: whole batches from the background, with checkpoints that count what the caller has received."""

from __future__ import annotations

import numbers
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from shardstream.errors import UsageError, WorkerError
from shardstream.order.plan import EpochPlan
from shardstream.order.settings import Position
from shardstream.reading.lane import LaneReader
from shardstream.runtime.arguments import whole_number
from shardstream.runtime.threads import DEFAULT_TIMEOUT_SECONDS, Scope
from shardstream.training import device as devices
from shardstream.training.batching import BatchMaker
from shardstream.training.collate import Collate
from shardstream.training.dataset import ShardedIterableDataset
from shardstream.training.local_workers import Workers, get_context


@dataclass(eq=False)
class _Pass:
    """What a loader knows of a pass. The iterator that the caller holds owns the threads."""

    start: Position
    revision: int  # of the post that it started from, or of the one it made on finishing
    rank: int
    left: int  # batches still to hand over
    records_left: int
    steps: int = 0  # handed over or skipped
    skipped: int = 0
    open: bool = True
    scope: Scope | None = None
    batches: Iterator[Any] | None = None
    counters: list[Callable[[], Mapping[str, int]]] = field(default_factory=list)

    @property
    def position(self) -> Position:
        return self.start.after(self.steps)


class StreamLoader:
    """Yields a ShardedIterableDataset in batches, which are fetched, shuffled and decoded in background threads.

    Args:
        dataset: Its `batch_size` is the loader's.
        num_workers: Processes, for heavy transforms. With 0 the user's functions run in the caller's thread.
        prefetch_factor: Batches, or chunks of a few megabytes, that wait ready for each worker.
        persistent_workers: Keep the processes between passes.
        multiprocessing_context: "fork", "spawn", "forkserver" or a context.
        timeout: The longest wait for a batch, in seconds.
        pin_memory: Put batches in page-locked memory. A CUDA `device` implies it.
        collate_fn: Makes a batch from a list of records, in place of `dataset.collate`.
        batch_transform: Called with each batch, before it is moved to `device`.
        device: Where to deliver tensors. For CUDA they are copied on a side stream, one batch ahead.
    """

    def __init__(
        self,
        dataset: ShardedIterableDataset,
        *,
        num_workers: int = 0,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        multiprocessing_context: Any = None,
        timeout: float | None = None,
        pin_memory: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        device: Any = None,
    ) -> None:
        if not isinstance(dataset, ShardedIterableDataset):
            raise UsageError(f"StreamLoader takes a ShardedIterableDataset, not {type(dataset).__name__}.")
        if not type(dataset).__iter__.__module__.startswith("shardstream."):
            raise UsageError(
                f"{type(dataset).__name__} overrides __iter__, which StreamLoader would bypass, as it reads whole "
                "batches. Move that work to transform= or batch_transform=, or use a stock DataLoader."
            )
        if timeout is not None and not (isinstance(timeout, numbers.Real) and 0 <= timeout < 1e9):
            raise UsageError(f"timeout must be a number of seconds, not {timeout!r}.")
        self.dataset = dataset
        self.num_workers = whole_number("num_workers", num_workers)
        self._depth = whole_number("prefetch_factor", 2 if prefetch_factor is None else prefetch_factor, 1)
        self._persistent = persistent_workers
        self._context = multiprocessing_context
        get_context(multiprocessing_context)
        self._timeout = float(timeout or DEFAULT_TIMEOUT_SECONDS)
        self._pin_memory = pin_memory
        self._collate_fn = None if isinstance(collate_fn, Collate) else collate_fn
        self._batch_transform = batch_transform
        self._device = devices.parse_device(device)
        self._totals: Counter[str] = Counter()
        self._waited = 0.0
        self._pass: _Pass | None = None
        self._loaded = Position()  # until the first pass after load_state_dict has been looked at
        self._workers: Workers | None = None

    @property
    def batch_size(self) -> int:
        return self.dataset.batch_size or 1

    @property
    def sampler(self) -> _EpochSetter:
        """Has `set_epoch`, which is how Lightning, and loops written for DistributedSampler, announce an epoch."""
        return _EpochSetter(self._set_epoch_for_framework)

    @property
    def steps_left(self) -> int:
        """The batches of the epoch that come after the place `state_dict` describes."""
        return (self._current() or self._next_pass()).left

    def __len__(self) -> int:
        """The batches in a whole epoch."""
        return -(-len(self.dataset) // self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        """As `dataset.set_epoch`, but it also reaches an iterator that has not been asked for a batch yet."""
        self.dataset.set_epoch(epoch)
        if (waiting := self._pass) and waiting.open and waiting.scope is None and not waiting.steps:
            waiting.__dict__.update(self._next_pass().__dict__)

    def __iter__(self) -> Iterator[Any]:
        """Start a pass, and end any earlier one. Reading begins with the first `next`."""
        self._end_pass()
        self._pass = self._next_pass()
        return _Batches(self, self._pass)

    def state_dict(self) -> dict[str, Any]:
        """Where the caller is: small JSON, the same on every rank."""
        current = self._current()
        return self.dataset._stream.checkpoints.save(current.position if current else self.dataset._board.peek())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass start there. The ranks, workers and batch size may differ from those that saved it."""
        self.dataset.load_state_dict(state)
        self._loaded = self.dataset._board.peek()
        self._end_pass()
        self._pass = None

    def skip(self, steps: int) -> None:
        """Jump over the next `steps` batches, at most to the epoch's end, unfetched. Call it on every rank."""
        steps = whole_number("steps", steps)
        running = self._pass
        if running is None or not running.open:
            left_early = self._current()
            start = (left_early if left_early and left_early.left else self._next_pass()).position
            self.dataset._board.post(start.after(min(steps, self.dataset._stream.plan(start).steps_left(0))))
        elif steps and running.left:
            self._stop_reading(running)
            running.skipped += (steps := min(steps, running.left))
            self._announce(running)
            self._advance(running, steps)

    def stats(self) -> dict[str, float]:
        """Totals since the loader was made: records, batches, bytes, requests, retries and wait_seconds."""
        totals = self._totals.copy()
        for counters in self._pass.counters if self._pass else ():
            totals.update(counters())
        counts = {name: totals[name] for name in ("records", "batches", "bytes", "requests", "retries")}
        return {**counts, "wait_seconds": self._waited}

    def close(self) -> None:
        """End the pass that is running, and any persistent workers. The loader can still be used again."""
        self._end_pass()
        if self._workers is not None:
            self._workers.close()
            self._workers = None

    def __enter__(self) -> StreamLoader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pass": None, "_workers": None}

    def _set_epoch_for_framework(self, epoch: int) -> None:
        """Lightning carries its own count of batches over a resume, so a new epoch length makes it stop early."""
        if self._loaded.stages and (last := self._pass) and last.steps:
            then, now, self._loaded = self._loaded.topology, last.start.topology, Position()
            if last.left and then.ranks * then.batch_size != now.ranks * now.batch_size:
                warnings.warn(
                    f"epoch {last.start.epoch} ended with {last.left} batches unread, after a resume on other ranks or "
                    "another batch size. With Lightning, add the FollowLoader callback from docs/frameworks.md.",
                    stacklevel=2,
                )
        self.set_epoch(epoch)

    def _current(self) -> _Pass | None:
        """The pass that a checkpoint should describe: the running one, or the last if nothing was posted since."""
        last = self._pass
        if last and (last.revision == self.dataset._board.revision or (last.open and last.left and last.steps)):
            return last
        return None

    def _next_pass(self) -> _Pass:
        rank, topology = self.dataset._place(self.num_workers)
        board = self.dataset._board
        plan = self.dataset._stream.plan(board.peek().on(topology))
        records = int(plan.deal.rank_records[rank]) - plan.position.steps * topology.batch_size
        return _Pass(plan.position, board.revision, rank, plan.steps_left(rank), records)

    def _next_batch(self, running: _Pass) -> Any:
        if not running.left:
            self._finish(running)
            raise StopIteration
        if not running.open:
            raise UsageError("this pass was ended by an error, a newer iter(), load_state_dict or close. Call iter().")
        began = time.perf_counter()
        try:
            if running.batches is None:
                running.batches = self._start_reading(running)
            batch = next(running.batches)
        except BaseException as error:
            self._close(running)
            if isinstance(error, StopIteration):
                raise WorkerError(
                    f"the stream ended {running.left} batches early. This is a bug in shardstream."
                ) from None
            raise
        self._waited += time.perf_counter() - began
        self._totals["records"] += min(running.records_left, self.batch_size)
        self._totals["batches"] += 1
        if not running.steps:
            self._announce(running)
        self._advance(running, 1)
        return batch

    def _announce(self, running: _Pass) -> None:
        """Use up a loaded position, and let `dataset.state_dict(steps=n)` serve a wrapper that reads ahead."""
        self.dataset._board.record(running.start.after(running.skipped), self.num_workers, running.revision)

    def _advance(self, running: _Pass, steps: int) -> None:
        running.steps += steps
        running.left -= steps
        running.records_left -= steps * self.batch_size
        if not running.left:
            # Now and not at StopIteration, which a loop that takes exactly len(loader) batches never reaches.
            self._stop_reading(running)
            self._next_epoch(running)

    def _finish(self, running: _Pass) -> None:
        if running.open and not running.steps:
            self._next_epoch(running)
        running.open = False
        if self._pass is running:
            self._pass = None

    def _next_epoch(self, finished: _Pass) -> None:
        board = self.dataset._board
        if board.revision == finished.revision:  # or else the caller has chosen the next epoch already
            board.post(Position(finished.start.epoch + 1), same_pass=True)
            finished.revision = board.revision

    def _start_reading(self, running: _Pass) -> Iterator[Any]:
        running.scope = scope = Scope(self._timeout)
        target = devices.resolve(self._device)
        plan = self.dataset._stream.plan(running.position)
        feed = BatchMaker(self.dataset._stream, self.dataset.transform, self._collate_fn, self._batch_transform)
        lanes = self._open_lanes(feed, plan, running)
        steps = range(plan.position.steps, plan.position.steps + running.left)
        batches = map(next, (lanes[step % len(lanes)] for step in steps))
        on_gpu = target is not None and target.type == "cuda"
        if on_gpu or (self._pin_memory and torch.cuda.is_available()):
            batches = devices.pinned(batches, target if on_gpu else devices.resolve(torch.device("cuda")))  # type: ignore[arg-type,assignment]
            if self.num_workers or not feed.runs_user_code:
                batches = scope.background(batches, 2)  # type: ignore[assignment]
        return batches if target is None or target.type == "cpu" else devices.moved(batches, target)

    def _open_lanes(self, feed: BatchMaker, plan: EpochPlan, running: _Pass) -> list[Iterator[Any]]:
        """The finished batches of each of the rank's lanes, from the plan's position on, for as long as the scope."""
        scope = running.scope
        assert scope is not None
        if not self.num_workers:
            lane = LaneReader(feed.stream, plan, running.rank, 0, scope, self._depth)
            running.counters.append(lane.counters)
            in_caller = feed.runs_user_code
            return [
                feed.batches(lane, plan, running.rank, 0) if in_caller else feed.plain_batches(lane, plan, scope, 1)
            ]
        workers = self._workers
        if workers is None or workers.feed.transform != feed.transform or not workers.claim():
            if workers is not None:
                workers.close()
            self._workers = workers = Workers(feed, self.num_workers, get_context(self._context))
        counters: list[Counter[str]] = []
        lanes = workers.start_pass(
            plan, running.rank, scope, depth=self._depth, keep=self._persistent, counters=counters
        )
        running.counters += [counter.copy for counter in counters]
        return lanes

    def _stop_reading(self, running: _Pass) -> None:
        """The thread that drops an iterator may be here at the same time as the one that starts the next pass."""
        if (scope := running.scope) is not None:
            scope.close()
        finished, running.counters = running.counters, []
        running.scope = running.batches = None
        for counters in finished:
            self._totals.update(counters())

    def _close(self, running: _Pass) -> None:
        running.open = False
        self._stop_reading(running)

    def _end_pass(self) -> None:
        if self._pass is not None:
            self._close(self._pass)


class _Batches(Iterator[Any]):
    """One pass. Dropping it, as leaving a `for` loop does, stops the pass's threads and processes."""

    def __init__(self, loader: StreamLoader, running: _Pass) -> None:
        self._loader, self._pass = loader, running
        self.close = weakref.finalize(self, loader._close, running)

    def __next__(self) -> Any:
        return self._loader._next_batch(self._pass)

    def __len__(self) -> int:
        return len(self._loader)


@dataclass(frozen=True)
class _EpochSetter:
    set_epoch: Callable[[int], None]
