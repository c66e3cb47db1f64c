"""ShardedIterableDataset: a stream, split over ranks and workers, for any PyTorch loader."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from multiprocessing.context import get_spawning_popen
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from shardstream.columns.choosing import Selection
from shardstream.errors import CheckpointError, UsageError
from shardstream.order.settings import Position, Shuffle, Topology
from shardstream.reading.lane import LaneReader
from shardstream.reading.stream import Stream, make_settings
from shardstream.runtime.arguments import whole_number
from shardstream.runtime.threads import Scope
from shardstream.training.batching import BatchMaker
from shardstream.training.collate import Collate
from shardstream.training.rank import Rank, find_rank, given_rank, refuse_accelerate
from shardstream.training.shared_state import Pass, SharedEpochState


class ShardedIterableDataset(IterableDataset[Any]):
    """Streams TFRecord or Parquet shards, giving each rank and worker its exact share of every epoch.

    Args:
        source: A dataset's path or URL; a folder, glob or list of shards; `Files(prefix)`; or `Mix({source: weight})`.
        batch_size: The loader's batch size. It makes `len(loader)` and `drop_last` exact.
        shuffle: True, or `Shuffle(buffer_bytes=..., block_bytes=...)`.
        seed: The same on every rank. It seeds the order and the transform.
        drop_last: Give every rank only full batches, and leave the rest of the records out of this epoch.
        even: Repeat fewer than `world_size` records so that all ranks get as many. With False nothing is repeated,
            and ranks may differ by one record.
        columns: The names to read, or a dict from names to types such as "int32[1024]", "byte", "int" or "float".
        transform: Called with each record. It may return anything but None.
        with_ids: Add `__id__`, `__pad__` and, for a Mix, `__source__`.
        version: The version of the dataset to read. The default is the newest when this object is made.
        rank: The data-parallel rank, with `world_size`. By default both are found when they are needed.
        storage_options: For the store's client, such as credentials or an endpoint.
    """

    def __init__(
        self,
        source: Any,
        *,
        batch_size: int | None = None,
        shuffle: bool | Shuffle = False,
        seed: int = 0,
        drop_last: bool = False,
        even: bool = True,
        columns: Selection = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        with_ids: bool = False,
        version: int | Mapping[Any, int] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if transform is not None and not callable(transform):
            raise UsageError(f"transform must be a function of one record, not {transform!r}.")
        self._batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        self.transform = getattr(self, "transform", None) if transform is None else transform  # or a subclass's
        self._given_rank = given_rank(rank, world_size)
        self._carried_rank: Rank | None = None
        settings = make_settings(shuffle=shuffle, seed=seed, drop_last=drop_last, even=even)
        self._stream = Stream.open(
            source, settings, columns=columns, with_ids=with_ids, version=version, storage_options=storage_options
        )
        self._board = SharedEpochState()
        self._loaded: Position | None = None  # from a checkpoint, until a pass has begun from it
        self._progress: _Progress | None = None  # of the pass that this process itself is reading
        self._restored: _Progress | None = None  # in a StatefulDataLoader's worker, where its next pass starts
        if settings.drop_last:
            self._stream.rank_records(
                0, Topology((self._given_rank or Rank(0, 1)).world_size, 1, self._batch_size or 1)
            )

    @property
    def batch_size(self) -> int | None:
        return self._batch_size

    @property
    def epoch(self) -> int:
        """The epoch that the next pass will read."""
        return self._board.peek().epoch

    @property
    def version(self) -> int | None:
        """The version being read: 0 for shards that have no manifest, None for a Mix."""
        return None if self._stream.mixed else self._stream.catalogs[0].manifest.version

    @property
    def collate(self) -> Callable[[list[Any]], Any]:
        """The `collate_fn` for a stock DataLoader. It keeps ragged, nested and nullable columns as lists."""
        return Collate(self._stream.schema, self._batch_size, transformed=self.transform is not None)

    def __len__(self) -> int:
        """The records that this rank yields in a whole epoch."""
        rank, topology = self._place(1)
        return self._stream.rank_records(rank, topology)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Call it on every rank, before `iter()`."""
        refuse_accelerate(self._rank)
        epoch, upcoming = whole_number("epoch", epoch), self._board.peek()
        if self._loaded is not None:
            self._warn_if_discarding(self._loaded, epoch)
        self._board.post(upcoming if epoch == upcoming.epoch else Position(epoch))

    def _warn_if_discarding(self, loaded: Position, epoch: int) -> None:
        last = self._board.last_pass()
        unused = not (last and last.current) and self._board.peek() == loaded
        self._loaded = loaded if unused and epoch == loaded.epoch else None
        if not unused or epoch == loaded.epoch:
            return
        if epoch < loaded.epoch or (loaded.stages and self._stream.plan(loaded).steps_left(0)):
            warnings.warn(
                f"set_epoch({epoch}) discards the checkpoint just loaded, which is in epoch {loaded.epoch}, so records "
                f"will be {'repeated' if epoch < loaded.epoch else 'left out'}. Start the loop from dataset.epoch.",
                stacklevel=3,
            )

    def __iter__(self) -> Iterator[Any]:
        refuse_accelerate(self._rank)
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        if self._batch_size is None and workers > 1 and self._board.once("warned"):
            warnings.warn(
                "ShardedIterableDataset has several workers and no batch_size, so each worker may end on a short batch "
                "and len(loader) may be wrong. Pass the loader's batch_size to the dataset too.",
                stacklevel=2,
            )
        rank, topology = self._place(workers)
        self._stream.rank_records(rank, topology)
        begun = _Progress(self._board.begin().on(topology))
        self._progress, self._restored = self._restored or begun, None
        return _read(BatchMaker(self._stream, self.transform), self._progress, rank, worker)

    def state_dict(self, steps: int | None = None, *, num_workers: int | None = None) -> dict[str, Any]:
        """A checkpoint for a stock or wrapped loader. StreamLoader has its own.

        `steps` counts the batches that the training loop has taken since the loader's `iter()`. Only the loop knows
        that, as workers and wrappers read ahead. `num_workers` is needed only if no pass has begun on this object.
        """
        last, upcoming = self._board.last_pass(), self._board.peek()
        if steps is None:
            begun = get_worker_info() or (last and last.current)
            return self._state_of_own_pass(last) if begun else self._stream.checkpoints.save(upcoming)
        steps = whole_number("steps", steps)
        repeated = last and steps and upcoming == Position(last.start.epoch)  # set_epoch came again in mid-pass
        running = last if last and (last.current or repeated) else None
        start = running.start if running else upcoming
        if steps:
            self._check_steps(steps, running)
        if steps and running is None and num_workers is None:
            if last is not None:
                raise UsageError(
                    f"steps is {steps}, but no pass has begun since the last set_epoch or load_state_dict. Save "
                    "before set_epoch, or with steps=0 after it."
                )
            warnings.warn("no pass has begun, so state_dict assumes num_workers=0. Pass num_workers=.", stacklevel=2)
        workers = (last.workers if last else 0) if num_workers is None else whole_number("num_workers", num_workers)
        start = start.on(self._place(workers)[1])
        if steps > (longest := self._stream.plan(start).steps_left(0)):
            raise UsageError(
                f"steps is {steps}, but this pass has only {longest} batches. Count the batches taken since the "
                "loader's iter(): not those of earlier epochs, nor those from before a resume."
            )
        return self._stream.checkpoints.save(start.after(steps))

    def _check_steps(self, steps: int, running: Pass | None) -> None:
        """Steps become records through the batch size, and a stock loader never tells its own."""
        if running and not running.stock:
            return
        if self._batch_size is None:
            raise UsageError(
                "state_dict(steps=n) needs to know how many records a step takes. Give the dataset the loader's "
                "batch_size, or 1 if the loader does not batch."
            )
        progress = self._progress
        if running and not running.workers and progress and progress.records <= (steps - 1) * self._batch_size:
            raise UsageError(
                f"steps is {steps}, but this pass has given only {progress.records} records, in batches of "
                f"{self._batch_size}. Give the dataset and the loader the same batch_size, and count from iter()."
            )

    def _state_of_own_pass(self, last: Pass | None) -> dict[str, Any]:
        """What torchdata's StatefulDataLoader asks for, in each process that reads."""
        progress, save = self._progress, self._stream.checkpoints.save
        if worker := get_worker_info():
            progress = progress or _Progress(self._board.peek().on(self._place(worker.num_workers)[1]))
            return save(progress.start) | {"lane": [*progress.start.topology, progress.records]}
        if progress is None or last is None or last.workers or last.start.epoch != progress.start.epoch:
            raise UsageError(
                "the loader reads ahead, so pass the batches that the loop has taken: state_dict(steps=n)."
            )
        state = save(progress.start.after(-(-progress.records // progress.start.topology.batch_size)))
        return state | {"finished": True} if progress.finished else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass start where the checkpoint was taken, on any number of ranks and workers."""
        position = self._stream.checkpoints.load(state)
        if "lane" in state:
            worker = get_worker_info()
            topology = self._place(worker.num_workers if worker else 0)[1]
            if worker is None or not isinstance(state["lane"], list) or state["lane"][:-1] != list(topology):
                raise CheckpointError(
                    f"the checkpoint's lane is {state['lane']} (ranks, workers, batch size, records), which only the "
                    "same worker on the same topology can resume. To change that, save with state_dict(steps=n)."
                )
            self._restored = _Progress(position.on(topology), whole_number("lane", state["lane"][-1]))
        elif not (state.get("finished") and self.epoch > position.epoch):  # torchdata loads after the loop's set_epoch
            self._board.post(position)
            self._loaded = position

    @property
    def _rank(self) -> Rank:
        # A spawned rank holds its parent's rank too, and must not hand it down to the workers that it forks.
        spawned_worker = self._carried_rank and get_worker_info() and self._unpickled_in == os.getpid()
        return self._given_rank or (self._carried_rank if spawned_worker else None) or find_rank()

    def _place(self, workers: int) -> tuple[int, Topology]:
        rank, world_size = self._rank
        return rank, Topology(world_size, max(1, workers), self._batch_size or 1)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has no process group, so it is told the rank. Any other process finds its own."""
        return self.__dict__ | {"_carried_rank": self._rank if get_spawning_popen() else None}

    def __copy__(self) -> ShardedIterableDataset:
        """A copy has an epoch and a position of its own."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _board=copy.copy(self._board), _progress=None, _restored=None)
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._unpickled_in = os.getpid()


@dataclass
class _Progress:
    """How far one worker has come in one pass."""

    start: Position
    records: int = 0
    finished: bool = False


def _read(feed: BatchMaker, progress: _Progress, rank: int, worker: int) -> Iterator[Any]:
    start = progress.start
    _, workers, batch_size = start.topology
    lane = (start.steps + worker) % workers  # a DataLoader always asks worker 0 first
    plan = feed.stream.plan(start.after(progress.records // batch_size * workers))
    with Scope() as scope:
        records = feed.records(LaneReader(feed.stream, plan, rank, lane, scope), plan, rank, lane)
        for record in islice(records, progress.records % batch_size, None):
            progress.records += 1
            yield record
    progress.finished = True
