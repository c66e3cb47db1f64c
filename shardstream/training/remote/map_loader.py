"""RemoteDataLoader on a map-style dataset: the sampler runs here, and each batch of indexes is a request."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from shardstream.errors import UsageError
from shardstream.training import device as devices
from shardstream.training.rank import find_rank
from shardstream.training.remote.work import IndexRequest, MapWork
from shardstream.training.remote.workers import RemoteWorkers
from shardstream.workers.ray.client import PoolClient


@dataclass(eq=False)
class _MapPass:
    """It is complete once its last batch is handed over: a loop may take len(loader) and never ask for more."""

    client: PoolClient
    workers: RemoteWorkers
    requested: int = 0
    delivered: int = 0
    exhausted: bool = False
    replaced: bool = False  # by a newer pass

    @property
    def complete(self) -> bool:
        return self.exhausted and self.delivered == self.requested

    def counting(self, requests: Iterator[Any]) -> Iterator[Any]:
        for request in requests:
            self.requested += 1
            yield request
        self.exhausted = True

    def end(self) -> None:
        self.client.end_pass()
        self.workers.pass_ended(abandoned=not (self.complete or self.replaced))


class MapLoader:
    """`stock` is a DataLoader that is never run. It gives the samplers and collation that torch would use."""

    def __init__(self, stock: DataLoader[Any], workers: RemoteWorkers, device: Any) -> None:
        self._stock, self._workers, self._device = stock, workers, devices.parse_device(device)
        self._last: tuple[_MapPass, weakref.finalize[Any, Any]] | None = None

    def __len__(self) -> int:
        return len(self._stock)

    def __iter__(self) -> Iterator[Any]:
        self._end_pass(replaced=True)
        stock, workers, target = self._stock, self._workers, devices.resolve(self._device)
        rank, ranks = find_rank()
        work = MapWork(workers.init_fn, stock.dataset, stock.collate_fn, stock.batch_sampler is not None)
        running = _MapPass(workers.client(work, ranks), workers)
        # The same draws in the same order as DataLoader's, so that one torch.manual_seed gives one shuffle in both.
        picks = iter(stock.sampler if stock.batch_sampler is None else stock.batch_sampler)
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=stock.generator))
        requests = ((step, IndexRequest((seed, "remote", rank, step), at), None) for step, at in enumerate(picks))
        try:
            replies = running.client.fetch(
                running.counting(requests), workers.depth, devices.pinner(target, stock.pin_memory)
            )
        except BaseException:
            running.end()
            raise
        batches = _MapBatches(self, running, devices.moved(replies, target))
        self._last = running, batches.close
        return batches

    def _end_pass(self, *, replaced: bool) -> None:
        if self._last is not None:
            (running, end), self._last = self._last, None
            running.replaced = replaced
            end()

    def close(self) -> None:
        self._end_pass(replaced=False)
        self._workers.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_last": None}


class _MapBatches(Iterator[Any]):
    """One pass. Dropping it, as leaving a `for` loop does, ends it."""

    def __init__(self, loader: MapLoader, running: _MapPass, batches: Iterator[Any]) -> None:
        self._loader, self._pass, self._batches = loader, running, batches
        self.close = weakref.finalize(self, running.end)

    def __next__(self) -> Any:
        if self._pass.complete:
            self.close()
            raise StopIteration
        if not self.close.alive:
            raise UsageError("this pass was ended by an error, a newer iter() or close. Call iter().")
        try:
            batch = next(self._batches)
        except BaseException:
            self.close()
            raise
        self._pass.delivered += 1
        return batch

    def __len__(self) -> int:
        return len(self._loader)
