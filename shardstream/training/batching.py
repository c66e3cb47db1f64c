"""Turn a lane's chunks into what a loader yields. Threads, worker processes and remote workers all run this code."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shardstream.errors import TransformError
from shardstream.order.arrays import Key
from shardstream.order.interface import Plan
from shardstream.reading.chunks import Chunk, batches, batches_by_chunk
from shardstream.reading.stream import Stream
from shardstream.runtime.threads import Scope
from shardstream.training.collate import Collate, Transformed, to_batch
from shardstream.training.seeding import seeded


@dataclass(frozen=True, eq=False)
class BatchMaker:
    """Turns a stream's chunks into batches of tensors, or into records, through the user's functions.

    The random generators are seeded for each batch while those run, from a key that the order gives.
    """

    stream: Stream
    transform: Callable[[dict[str, Any]], Any] | None = None
    collate_fn: Callable[[list[Any]], Any] | None = None
    batch_transform: Callable[[Any], Any] | None = None

    @property
    def runs_user_code(self) -> bool:
        return any(function is not None for function in (self.transform, self.collate_fn, self.batch_transform))

    def batches(self, chunks: Iterable[Chunk], plan: Plan, rank: int, worker: int) -> Iterator[Any]:
        """The lane's finished batches."""
        cut = batches(chunks, plan.position.topology.batch_size)
        if not self.runs_user_code:
            return (to_batch(batch.columns) for batch in cut)
        return map(self._finish, cut, plan.batch_keys(rank, worker))

    def plain_batches(self, chunks: Iterable[Chunk], plan: Plan, scope: Scope, depth: int) -> Iterator[Any]:
        """`batches` where there is no user code, made in a thread of `scope`, `depth` chunks ahead."""
        groups = batches_by_chunk(chunks, plan.position.topology.batch_size)
        ready = scope.background((deque(to_batch(batch.columns) for batch in cut) for cut in groups), depth)
        return (group.popleft() for group in ready for _ in range(len(group)))  # keeps no batch that it has given

    def records(self, chunks: Iterable[Chunk], plan: Plan, rank: int, worker: int) -> Iterator[Any]:
        """The lane's records, one by one."""
        for batch, key in zip(
            batches(chunks, plan.position.topology.batch_size), plan.batch_keys(rank, worker), strict=False
        ):
            if self.transform is None:
                yield from batch.records()
                continue
            # Seeding costs more than shardstream.compat's parser, which says when it draws no random numbers.
            with seeded(key) if getattr(self.transform, "may_be_random", True) else nullcontext():
                values = self.transformed(batch)
            yield from values

    def transformed(self, chunk: Chunk) -> list[Any]:
        """The chunk's records, through the transform if there is one."""
        records = chunk.records()
        if self.transform is None:
            return records
        values = []
        for record, order_id in zip(records, chunk.ids.tolist(), strict=True):
            before = [(name, record[name]) for name in self._awkward_columns]
            try:
                value = self.transform(record)
            except Exception as error:
                place = self.stream.name_record(order_id)
                raise TransformError(f"the transform raised {type(error).__name__} on {place}: {error}") from error
            if value is None:
                raise TransformError(
                    f"the transform returned None for {self.stream.name_record(order_id)}. It must return a value for "
                    "every record, or ranks would run out of batches at different steps. Filter in `shardstream build`."
                )
            if before and type(value) is dict:
                value = Transformed(value)
                value.untouched = frozenset(name for name, held in before if name in value and value[name] is held)
            values.append(value)
        return values

    @cached_property
    def _awkward_columns(self) -> list[str]:
        """List columns that could be mistaken for tensors, or transposed, in a batch where they happen to agree."""
        plain = ("string", "bytes", "string?", "bytes?")
        return [column.name for column in self.stream.schema if not column.dense and column.type_text not in plain]

    @cached_property
    def _collate(self) -> Callable[[list[Any]], Any]:
        return self.collate_fn or Collate(self.stream.schema, None, transformed=True)

    def _finish(self, chunk: Chunk, key: Key) -> Any:
        with seeded(key):
            if self.transform is None and self.collate_fn is None:
                batch = to_batch(chunk.columns)
            else:
                batch = self._call("collate_fn", self._collate, self.transformed(chunk), chunk)
            if self.batch_transform is not None:
                batch = self._call("batch_transform", self.batch_transform, batch, chunk)
        return batch

    def _call(self, name: str, function: Callable[[Any], Any], argument: Any, chunk: Chunk) -> Any:
        try:
            result = function(argument)
        except Exception as error:
            raise TransformError(f"{name} raised {type(error).__name__} on {self._name(chunk)}: {error}") from error
        if result is None:
            raise TransformError(f"{name} returned None for {self._name(chunk)}. It must return the batch.")
        return result

    def _name(self, chunk: Chunk) -> str:
        return f"the batch of {len(chunk.ids)} that starts with {self.stream.name_record(int(chunk.ids[0]))}"
