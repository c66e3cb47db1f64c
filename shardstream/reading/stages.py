"""The stages that records pass through between a window and a batch.

A stage is a function from a chunk, and a `map` for heavy work, to a chunk. It is given the columns as buffers (see
`columns.buffers`). Stages run in the decoding threads of whichever process reads, several chunks at a time, so a stage
must be picklable and keep no state between calls. `Stream.stages` lists them in order. After those comes `Deliver`,
the only one that makes Python objects.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shardstream.columns.buffers import to_arrow
from shardstream.columns.schema import Schema
from shardstream.columns.values import to_values
from shardstream.order.arrays import interval_of
from shardstream.reading.chunks import Chunk
from shardstream.runtime.threads import Map

Stage = Callable[[Chunk, Map], Chunk]


@dataclass(frozen=True, eq=False)
class AddIds:
    """Adds `__id__`, `__pad__` and, in a mixture, `__source__`."""

    source_edges: np.ndarray
    mixed: bool

    def __call__(self, chunk: Chunk, map: Map) -> Chunk:
        sources, size = interval_of(self.source_edges, chunk.ids), len(chunk.ids)
        added = {"__id__": chunk.ids - self.source_edges[sources], "__pad__": np.arange(size) >= size - chunk.pads}
        if self.mixed:
            added["__source__"] = sources.astype(np.int64)
        return chunk._replace(columns=chunk.columns | added)


@dataclass(frozen=True)
class Deliver:
    """Turns some columns into lists of Python values, and all others that are not dense into Arrow arrays.

    The chunk then holds on to nothing of its window.
    """

    lists: Schema

    def __call__(self, chunk: Chunk, map: Map) -> Chunk:
        columns = chunk.columns | {column.name: to_values(chunk.columns[column.name], column) for column in self.lists}
        arrays = {
            name: to_arrow(values) for name, values in columns.items() if not isinstance(values, (list, np.ndarray))
        }
        return chunk._replace(columns=columns | arrays)
