"""Choose a representative sample of a dataset's records, at a cost that does not grow with it.

A unit (such as a row group) is fetched whole, so the sample is a short run of neighbours from each of a few evenly
spread places. Neighbours also show whether the records are sorted.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from shardstream.manifest import Manifest
from shardstream.order.arrays import bounds, interval_of, random_bits, ranges
from shardstream.order.settings import record_bytes
from shardstream.tools.inspection.records import SMALL_BUFFER

MAX_PLACES = 64
MAX_FETCHED_BYTES = 64 * 2**20  # decoded
MAX_KEPT_BYTES = 32 * 2**20
MAX_VALUES = 2**19  # records times columns


@dataclass(frozen=True)
class Sample:
    """How many records were sampled, and from how many places and shards."""

    records: int
    places: int
    shards: int
    whole: bool
    fronts_only: bool  # some places are the start of a unit that is too large to enter


def choose_sample(manifest: Manifest, wanted: int) -> tuple[np.ndarray, Sample]:
    """Up to `wanted` ids, in order and the same on every call. The manifest has at least one record."""
    segments, total = manifest.segments, manifest.records
    weights = record_bytes(segments)
    memory = int((segments[:, 0] * weights).sum())
    count = max(1, min(wanted, total, MAX_VALUES // max(1, len(manifest.schema))))
    if count == total and memory <= MAX_KEPT_BYTES:
        return np.arange(total), Sample(total, 1, len(manifest.entries), whole=True, fronts_only=False)

    strides = np.minimum(segments[:, 1], segments[:, 0])
    streamed = (strides * weights > SMALL_BUFFER.unit_limit_bytes) & (memory > MAX_FETCHED_BYTES)
    costs = np.maximum(weights, np.minimum(strides * weights, SMALL_BUFFER.unit_limit_bytes))
    affordable = MAX_FETCHED_BYTES // np.average(costs, weights=segments[:, 0])
    places = int(max(1, min(MAX_PLACES, count, MAX_PLACES if memory <= MAX_FETCHED_BYTES else affordable)))

    # One place in each of equal stretches, at random: even spacing could fall in step with a pattern in the data.
    jitter = (random_bits(("sample",), places) % np.uint64(total // places)).astype(np.int64)
    firsts = np.arange(places) * total // places + jitter
    edges = bounds(segments[:, 0])
    segment = interval_of(edges, firsts)
    firsts = np.unique(firsts - streamed[segment] * ((firsts - edges[segment]) % strides[segment]))
    segment = interval_of(edges, firsts)
    lengths = np.clip(MAX_KEPT_BYTES // len(firsts) // weights[segment], 1, count // len(firsts))
    ids = ranges(firsts, np.minimum(lengths, np.diff(firsts, append=total)))
    shards = len(np.unique(interval_of(manifest.starts, ids)))
    fronts_only = bool((streamed & (strides > 1))[segment].any())
    return ids, Sample(len(ids), len(firsts), shards, whole=False, fronts_only=fronts_only)
