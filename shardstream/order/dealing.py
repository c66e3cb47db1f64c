"""Step three of the order: deal slots to lanes, stage after stage.

An epoch of N draws has N slots. Its first stage gives each lane a range of them. A stage on another topology joins
the slots that are still unread and deals those again, so what is left is always a short list of intervals.

A loader takes batches from its K workers in turn, so a rank's lane k holds its steps k, k + K, ... and every lane is
whole batches, except the one with the rank's last step. Pads are no slots: each stage works out its own.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shardstream.order.arrays import bounds, interval_of, ranges
from shardstream.order.settings import OrderSettings, Topology


def rank_records(records: int, topology: Topology, settings: OrderSettings) -> np.ndarray:
    """How many records each rank yields, pads included."""
    ranks, _, batch_size = topology
    if settings.drop_last:
        return np.full(ranks, records // (ranks * batch_size) * batch_size)
    if settings.even:
        return np.full(ranks, -(-records // ranks))
    return _shares(records, ranks)


def _shares(records: int, ranks: int) -> np.ndarray:
    return records // ranks + (np.arange(ranks) < records % ranks)


def lane_steps(steps: np.ndarray | int, workers: int) -> np.ndarray:
    """How many of a rank's first `steps` steps fall to each of its workers."""
    return (steps - np.arange(workers) + workers - 1) // workers


class LaneSplit:
    """How many records each lane gets. Each array has an item for every lane: rank 0's workers, then rank 1's, ..."""

    def __init__(self, records: int, topology: Topology, settings: OrderSettings) -> None:
        ranks, workers, batch_size = self.topology = topology
        self.records = records
        self.rank_records = rank_records(records, topology, settings)
        self.rank_steps = -(-self.rank_records // batch_size)
        last_lane = np.arange(workers) == ((self.rank_steps - 1) % workers)[:, None]
        rank_pads = np.maximum(0, self.rank_records - _shares(records, ranks))
        missing = self.rank_steps * batch_size - self.rank_records + rank_pads
        self.pads = (last_lane * rank_pads[:, None]).ravel()
        self.sizes = (lane_steps(self.rank_steps[:, None], workers) * batch_size - last_lane * missing[:, None]).ravel()
        self.edges = bounds(self.sizes)

    def taken(self, steps: int) -> np.ndarray:
        """The records, pads included, that each lane has given once every rank has taken `steps` steps."""
        ranks, workers, batch_size = self.topology
        return np.minimum(np.tile(lane_steps(steps, workers), ranks) * batch_size, self.sizes + self.pads)

    def unread(self, steps: int) -> Intervals:
        """What is left after `steps` steps, with the records that `drop_last` left undealt."""
        starts = self.edges[:-1] + np.minimum(self.taken(steps), self.sizes)
        return Intervals(np.append(starts, self.edges[-1]), np.append(self.edges[1:], self.records))


class Intervals(NamedTuple):
    """Sorted ranges that do not overlap. Some may be empty."""

    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def one(cls, start: int, stop: int) -> Intervals:
        return cls(np.array([start], np.int64), np.array([stop], np.int64))

    @property
    def total(self) -> int:
        return int((self.stops - self.starts).sum())

    def values(self) -> np.ndarray:
        return ranges(self.starts, self.stops - self.starts)

    def select(self, wanted: Intervals) -> Intervals:
        """The parts `wanted` of these ranges laid end to end."""
        edges = bounds(self.stops - self.starts)
        marks = np.sort(np.concatenate([edges, *wanted]), kind="stable")  # three sorted runs, which this merges
        marks = marks[np.diff(marks, prepend=-1) != 0]
        starts, lengths = marks[:-1], np.diff(marks)
        within = interval_of(wanted.starts, starts)
        keep = (within >= 0) & (starts < wanted.stops[within])
        starts, lengths = starts[keep], lengths[keep]
        own = interval_of(edges, starts)
        starts = self.starts[own] + starts - edges[own]
        return Intervals(starts, starts + lengths)
