"""From ranges of record ids to the blocks that hold them: whole units, merged where they touch."""

from __future__ import annotations

import numpy as np

from shardstream.formats import Block
from shardstream.manifest import Manifest
from shardstream.order.arrays import bounds, interval_of
from shardstream.order.settings import OrderSettings, record_bytes

MAX_REQUEST_BYTES = 2 * 2**20  # neighbours merge up to this, which leaves enough requests to run side by side


class BlockFinder:
    """Finds what to fetch for ranges of records. A unit too large to hold is streamed, keeping only those records."""

    def __init__(self, manifest: Manifest, settings: OrderSettings) -> None:
        self._shard_edges, self._segments = manifest.starts, manifest.segments
        self._segment_edges = bounds(manifest.segments[:, 0])
        self._window_bytes = settings.window_bytes
        # The order may cut across the units of a source that fits in one window, so such a source is never streamed.
        fits = (self._segments[:, 0] * record_bytes(self._segments)).sum() <= settings.window_bytes
        self._limit = settings.window_bytes if fits else settings.unit_limit_bytes

    def find(self, firsts: np.ndarray, counts: np.ndarray) -> tuple[list[Block], np.ndarray]:
        """The blocks, and where each range starts among their records laid end to end.

        Ranges may overlap and come in any order. Each lies inside one segment, and inside one unit if that is streamed.
        """
        segment = interval_of(self._segment_edges, firsts)
        table, origin = self._segments[segment], self._segment_edges[segment]
        stride, weight = np.minimum(table[:, 1], table[:, 0]), record_bytes(table)
        streamed = (stride > 1) & (stride * weight > self._limit)
        unit = origin + (firsts - origin) // stride * stride
        unit_stop = np.minimum(origin + -(-(firsts + counts - origin) // stride) * stride, origin + table[:, 0])
        starts, stops = np.where(streamed, firsts, unit), np.where(streamed, firsts + counts, unit_stop)
        shard = interval_of(self._shard_edges, firsts)

        merged: list[list[int]] = []  # start, stop, shard, and the streamed unit's first record or -1
        owners = np.empty(len(firsts), np.int64)
        by_start = np.argsort(starts, kind="stable")
        rows = np.stack(
            [by_start, *(a[by_start] for a in (starts, stops, shard, np.where(streamed, unit, -1), weight))]
        )
        for number, start, stop, in_shard, stream, size in rows.T.tolist():
            last = merged[-1] if merged else None
            if last and last[2:] == [in_shard, stream] and self._joins(last, start, stop, size):
                last[1] = max(last[1], stop)
            else:
                merged.append([start, stop, in_shard, stream])
            owners[number] = len(merged) - 1

        starts, stops, shard, stream_units = np.array(merged, np.int64).T
        places = bounds(stops - starts)[owners] + firsts - starts[owners]
        base = self._shard_edges[shard]
        fields = (shard, starts - base, stops - base, stream_units >= 0)
        return [Block(*block) for block in zip(*(field.tolist() for field in fields), strict=True)], places

    def _joins(self, last: list[int], start: int, stop: int, record_size: int) -> bool:
        if start < last[1]:
            return True
        if last[3] >= 0:  # a second block in a streamed unit would read the unit's front again
            return start == last[1] or (stop - last[0]) * record_size <= self._window_bytes
        return start == last[1] and (stop - last[0]) * record_size <= MAX_REQUEST_BYTES
