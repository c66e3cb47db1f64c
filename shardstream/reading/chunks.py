"""Slicing, joining and unpacking decoded columns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from shardstream.formats import Columns


class Chunk(NamedTuple):
    """Decoded records, in the order they are yielded."""

    columns: Columns
    ids: np.ndarray  # over all sources, as the order counts them

    def part(self, start: int, stop: int) -> Chunk:
        return Chunk({name: values[start:stop] for name, values in self.columns.items()}, self.ids[start:stop])

    def records(self) -> list[dict[str, Any]]:
        names = list(self.columns)
        if not names:
            return [{} for _ in self.ids]
        return [dict(zip(names, row, strict=True)) for row in zip(*self.columns.values(), strict=True)]


def join(parts: Sequence[Columns], order: np.ndarray | None = None) -> Columns:
    """The parts end to end, and then, if `order` is given, those records of them."""
    joined: Columns = {}
    for name, sample in parts[0].items():
        if isinstance(sample, np.ndarray):
            array = np.concatenate([part[name] for part in parts])
            joined[name] = array if order is None else array[order]
        else:
            items = list(chain.from_iterable(part[name] for part in parts))
            joined[name] = items if order is None else [items[at] for at in order.tolist()]
    return joined


def batches(chunks: Iterable[Chunk], size: int) -> Iterator[Chunk]:
    """Cut chunks into batches of `size` records. Only the last may be short."""
    return chain.from_iterable(batches_by_chunk(chunks, size))


def batches_by_chunk(chunks: Iterable[Chunk], size: int) -> Iterator[list[Chunk]]:
    """The same batches, in a list for each chunk."""
    held: list[Chunk] = []
    wanted = size
    for chunk in chunks:
        start, count, complete = 0, len(chunk.ids), []
        while count - start >= wanted:
            complete.append(_whole([*held, chunk.part(start, start + wanted)]))
            start, wanted, held = start + wanted, size, []
        if start < count:
            held.append(chunk.part(start, count))
            wanted -= count - start
        yield complete
    if held:
        yield [_whole(held)]


def _whole(parts: list[Chunk]) -> Chunk:
    if len(parts) == 1:
        return parts[0]
    return Chunk(join([part.columns for part in parts]), np.concatenate([part.ids for part in parts]))
