"""Passes over the two kinds of dataset. Each turns an epoch into requests for a crew."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch.utils.data import DataLoader

from shardstream.errors import UsageError
from shardstream.order.plan import EpochPlan
from shardstream.training import device as devices
from shardstream.training.batching import BatchMaker
from shardstream.training.dataset import ShardedIterableDataset
from shardstream.training.loader import StreamLoader, _Pass
from shardstream.training.rank import find_rank
from shardstream.training.remote.work import MapWork, Picks, Setup, Step, StreamWork, Work
from shardstream.workers.ray.client import PoolClient
from shardstream.workers.ray.scheduler import RemoteSettings

_NO_TIMEOUT = 1e8  # for StreamLoader's own waits: the pool has deadlines that allow for retries


class Staffing:
    """When a loader takes workers on, and when it lets them go."""

    def __init__(
        self,
        settings: RemoteSettings,
        depth: int,
        persistent: bool | None,
        worker_init_fn: Callable[[int], object] | None,
    ) -> None:
        self.settings, self.depth = settings, depth
        self._persistent, self._worker_init_fn = persistent, worker_init_fn
        self._crew: PoolClient | None = None
        self._restarting = False

    def crew(self, work: Work, ranks: int) -> PoolClient:
        if self._crew is None or not self._crew.alive:
            self.close()
            self._crew = PoolClient(Setup(work, self._worker_init_fn), self.settings, ranks)
        return self._crew

    @contextmanager
    def restarting(self) -> Iterator[None]:
        """A pass that is ended to make way for another was not left early."""
        self._restarting = True
        try:
            yield
        finally:
            self._restarting = False

    def pass_ended(self, *, complete: bool) -> None:
        if not (complete or self._restarting if self._persistent is None else self._persistent):
            self.close()

    def close(self) -> None:
        crew, self._crew = self._crew, None
        if crew is not None:
            crew.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_crew": None}


class StreamPasses(StreamLoader):
    """StreamLoader, with its lanes read on other machines."""

    def __init__(self, dataset: ShardedIterableDataset, staffing: Staffing, **options: Any) -> None:
        super().__init__(dataset, num_workers=staffing.settings.lanes or 1, timeout=_NO_TIMEOUT, **options)
        self._staffing = staffing

    def __iter__(self) -> Iterator[Any]:
        with self._staffing.restarting():
            return super().__iter__()

    def close(self) -> None:
        super().close()
        self._staffing.close()

    def _open_lanes(self, feed: BatchMaker, plan: EpochPlan, running: _Pass) -> list[Iterator[Any]]:
        assert running.scope is not None
        crew = self._staffing.crew(StreamWork(feed), plan.position.topology.ranks)
        running.scope.on_close(crew.end_pass)
        steps = map(Step, map(plan.position.after, range(running.left)), repeat(running.rank))
        replies = crew.fetch(((step.position.steps, step, step.lane) for step in steps), self._staffing.depth)
        read: Counter[str] = Counter()
        running.counters.append(read.copy)

        def counted(reply: tuple[Any, Counter[str]]) -> Any:
            read.update(reply[1])
            return reply[0]

        return [map(counted, replies)] * self.num_workers  # replies come in step order, as the lanes are asked

    def _next_epoch(self, finished: _Pass) -> None:
        super()._next_epoch(finished)
        self._staffing.pass_ended(complete=True)

    def _close(self, running: _Pass) -> None:
        left_early = running.open and running.left and running.scope is not None
        super()._close(running)
        if left_early:
            self._staffing.pass_ended(complete=False)


class MapPasses:
    """`stock` is a DataLoader that is never run. It gives the samplers and collation that torch would use."""

    def __init__(self, stock: DataLoader[Any], staffing: Staffing, device: Any) -> None:
        self._stock, self._staffing, self._device = stock, staffing, devices.parse_device(device)
        self._end_pass: Callable[[], object] | None = None

    def __len__(self) -> int:
        return len(self._stock)

    def __iter__(self) -> Iterator[Any]:
        if self._end_pass is not None:
            with self._staffing.restarting():
                self._end_pass()
        stock, staffing, target = self._stock, self._staffing, devices.resolve(self._device)
        rank, ranks = find_rank()
        crew = staffing.crew(MapWork(stock.dataset, stock.collate_fn, stock.batch_sampler is not None), ranks)
        # The same draws in the same order as DataLoader's, so that one torch.manual_seed gives one shuffle in both.
        picks = iter(stock.sampler if stock.batch_sampler is None else stock.batch_sampler)
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=stock.generator))
        requests = ((step, Picks((seed, "remote", rank, step), indexes), None) for step, indexes in enumerate(picks))
        gpu = target if target is not None and target.type == "cuda" else None
        if gpu is None and stock.pin_memory and torch.cuda.is_available():
            gpu = devices.resolve(torch.device("cuda"))
        batches = _MapBatches(self, crew, staffing, requests, None if gpu is None else partial(_pinned, gpu), target)
        self._end_pass = batches.close
        return batches

    def close(self) -> None:
        if self._end_pass is not None:
            self._end_pass()
        self._staffing.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_end_pass": None}


def _pinned(gpu: torch.device, batch: Any) -> Any:
    return next(devices.pinned(iter([batch]), gpu))


class _Progress:
    """A pass is complete once its last batch is handed over: a loop may take len(loader) and never ask for more."""

    def __init__(self, crew: PoolClient, staffing: Staffing) -> None:
        self._crew, self._staffing = crew, staffing
        self.requested = self.delivered = 0
        self.exhausted = False

    @property
    def complete(self) -> bool:
        return self.exhausted and self.delivered == self.requested

    def counting(self, requests: Iterator[Any]) -> Iterator[Any]:
        for request in requests:
            self.requested += 1
            yield request
        self.exhausted = True

    def end(self) -> None:
        self._crew.end_pass()
        self._staffing.pass_ended(complete=self.complete)


class _MapBatches(Iterator[Any]):
    """One pass. Dropping it, as leaving a `for` loop does, ends it."""

    def __init__(
        self,
        passes: MapPasses,
        crew: PoolClient,
        staffing: Staffing,
        requests: Iterator[Any],
        finish: Callable[[Any], Any] | None,
        target: torch.device | None,
    ) -> None:
        self._passes, self._progress = passes, _Progress(crew, staffing)
        self.close = weakref.finalize(self, self._progress.end)
        try:
            batches = crew.fetch(self._progress.counting(requests), staffing.depth, finish)
        except BaseException:
            self.close()
            raise
        self._batches = batches if target is None or target.type == "cpu" else devices.moved(batches, target)

    def __next__(self) -> Any:
        if self._progress.complete:
            self.close()
            raise StopIteration
        if not self.close.alive:
            raise UsageError("this pass was ended by an error, a newer iter() or close. Call iter().")
        try:
            batch = next(self._batches)
        except BaseException:
            self.close()
            raise
        self._progress.delivered += 1
        return batch

    def __len__(self) -> int:
        return len(self._passes)
