"""Indexes and surveys a TFRecord file that anything wrote, by scanning it or from the text index beside it."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from shardstream.errors import DamagedError
from shardstream.formats import Description
from shardstream.formats.tfrecord.index import IndexBuilder, TFRecordIndex
from shardstream.formats.tfrecord.streams import Frames, Scanner, detect_compression, scan_frames
from shardstream.formats.tfrecord.survey import Survey
from shardstream.formats.tfrecord.text_index import StaleIndex, find_text_index, index_lines, read_ends
from shardstream.native.codec import Status
from shardstream.storage import Entry, Store

SAMPLES, SAMPLE_BYTES = 3, 64 * 2**10  # the start, middle and end of a shard; a smaller shard is simply scanned


def describe(
    store: Store, entry: Entry, *, thorough: bool, text_index: bool = False, known: tuple[Store, Entry] | None = None
) -> Description:
    """`known` is a text index that lies elsewhere. A compressed file gets none, as it has no offsets to list."""
    compression = detect_compression(store, entry)
    if not thorough and not text_index and compression == "none" and entry.size > SAMPLES * SAMPLE_BYTES:
        home, index = known or (store, find_text_index(store, entry))
        if index is not None:
            with suppress(StaleIndex):
                return _from_text_index(store, entry, read_ends(home, index))
    return _from_scan(store, entry, compression, text_index and compression == "none")


def _from_scan(store: Store, entry: Entry, compression: str, text_index: bool) -> Description:
    builder, survey, scanner = IndexBuilder(), Survey(store.locate(entry.path)), Scanner(store, entry, compression)
    lines = []
    for frames in scanner:
        builder.add(frames.ends, frames.marks)
        survey.add(frames)
        if text_index:
            lines.append(index_lines(frames.offset, frames.ends))
    shard, files = builder.finish(compression).shard(
        entry.path, entry.size, survey.decoded(builder.records), scanner.crc
    )
    if text_index:
        files[shard.text_index_path] = b"".join(lines)
    return Description(shard, files, survey.findings())


def _from_text_index(store: Store, entry: Entry, pieces: Iterable[np.ndarray]) -> Description:
    builder, survey = IndexBuilder(), Survey(store.locate(entry.path))
    for ends in pieces:
        builder.add(ends, np.zeros(len(ends), np.uint32))
    if builder.bytes != entry.size:
        raise StaleIndex
    index, marks, last = builder.finish(sampled=True), b"", 0
    for start in np.linspace(0, entry.size - SAMPLE_BYTES, SAMPLES).astype(np.int64):
        first = max(last, int(index.offsets.searchsorted(start, "right")) - 1)
        last = max(first, int(index.offsets.searchsorted(start + SAMPLE_BYTES)))
        if first < last:
            frames = _sample(store, entry, index, first, last)
            survey.add(frames)
            marks += frames.marks.astype("<u4").tobytes()
    shard, files = index.shard(entry.path, entry.size, survey.decoded(builder.records), None, salt=marks)
    return Description(shard, files, survey.findings())


def _sample(store: Store, entry: Entry, index: TFRecordIndex, first: int, last: int) -> Frames:
    start, stop = int(index.offsets[first]), int(index.offsets[last])

    def check(data: bytes) -> Frames:
        status, frames = scan_frames(memoryview(data), int(index.starts[first]), start)
        counts = index.starts[first + 1 : last + 1] - frames.first
        whole = status == Status.SCANNED and len(frames.places) == counts[-1]
        if not whole or not np.array_equal(frames.ends[counts - 1], index.offsets[first + 1 : last + 1]):
            raise DamagedError("the sample is not what the text index describes")
        return frames

    try:
        return store.read_checked(entry.path, start, stop, check)
    except DamagedError as error:
        raise StaleIndex from error  # the scan that follows tells a stale index from a damaged shard
