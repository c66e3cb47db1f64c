"""`Shuffle(group_by=...)`: rearrange a window so that each batch holds records of like length.

The plan still decides which records a window has, and which slots each lane gets. Inside a lane's part of a window,
pools of whole batches are sorted by length, and their batches are put in random order. A stage on another topology
groups again what is left, so a checkpoint needs no more than the lengths to say where every record went.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardstream.order.arrays import Key, interval_of, permutations
from shardstream.order.dealing import Intervals, LaneSplit
from shardstream.order.windows import ShuffleWindow

# Larger pools pad less, but give a record the same neighbours in every epoch. Checkpoints depend on this number.
POOL_BATCHES = 100


class Grouping(NamedTuple):
    """All that grouping one window takes, but for the lengths."""

    window: ShuffleWindow
    order: np.ndarray  # the whole window's, before grouping
    stages: Sequence[tuple[Intervals, LaneSplit]]  # the slots that each stage of the epoch dealt, and how
    slots: Intervals  # those to yield

    def picks(self, lengths: np.ndarray) -> np.ndarray:
        """The places in `order` of the records to yield. `lengths` goes with `order`."""
        first, stop = self.window.start, self.window.stop
        places = np.arange(stop - first)
        for number, (slots, deal) in enumerate(self.stages):
            own = Intervals(*np.clip(slots, first, stop)).values() - first  # the window's slots that this stage dealt
            before = int((np.minimum(slots.stops, first) - np.minimum(slots.starts, first)).sum())
            # What `drop_last` leaves out lies past the last edge. It is not grouped, so it is of any length.
            low, high = (int(interval_of(deal.edges, at)) for at in (before, before + len(own)))
            size = deal.topology.batch_size
            for lane_start, lane_stop in pairwise(deal.edges[low : high + 2].tolist()):
                start = lane_start - before if lane_start >= before else (lane_start - before) % size
                batches = max(0, min(lane_stop - before, len(own)) - start) // size
                part = own[start : start + batches * size]
                key = (*(self.window.key or ()), "group", number, start)
                places[part] = places[part][_grouped(lengths[places[part]], size, key)]
        return places[self.slots.values() - first]


def _grouped(lengths: np.ndarray, batch_size: int, key: Key) -> np.ndarray:
    """An ordering of whole batches of records. The pools are of one size, to within a batch."""
    batches = len(lengths) // batch_size
    if not batches:
        return np.arange(0)
    count = -(-batches // POOL_BATCHES)
    pools = np.arange(len(lengths)) // batch_size * count // batches
    return np.lexsort((lengths, pools)).reshape(batches, batch_size)[permutations(key, batches)].ravel()
