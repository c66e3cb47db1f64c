"""Summarise a shard's units as the few segments that its manifest entry holds."""

from __future__ import annotations

from collections.abc import Iterable

from shardstream.manifest import Segment

_STRETCH_BYTES = 4 * 2**20


def to_segments(units: Iterable[tuple[int, int]]) -> tuple[Segment, ...]:
    """Join units, given as (records, bytes in memory), into segments. Empty units are left out.

    The order sizes its windows by a segment's mean record size. So a segment ends where the stride changes, and also
    where a stretch of a few megabytes is more than twice or under half that mean.
    """
    segments: list[Segment] = []
    stretch: Segment | None = None
    for records, size in units:
        if not records:
            continue
        unit = Segment(int(records), int(records), int(size))
        if stretch is not None and stretch.bytes < _STRETCH_BYTES and _continues(stretch, unit):
            stretch = _joined(stretch, unit)
            continue
        if stretch is not None:
            _append(segments, stretch)
        stretch = unit
    if stretch is not None:
        _append(segments, stretch)
    return tuple(segments)


def _continues(first: Segment, second: Segment) -> bool:
    fits = second.stride == first.stride or second.records == second.stride < first.stride
    return fits and first.records % first.stride == 0


def _joined(first: Segment, second: Segment) -> Segment:
    return Segment(first.records + second.records, first.stride, first.bytes + second.bytes)


def _append(segments: list[Segment], stretch: Segment) -> None:
    if segments and _continues(last := segments[-1], stretch):
        expected = last.bytes * stretch.records / last.records
        if expected / 2 <= stretch.bytes <= expected * 2 or max(expected, stretch.bytes) < _STRETCH_BYTES:
            segments[-1] = _joined(last, stretch)
            return
    segments.append(stretch)
