"""The text index that DALI and `tfrecord` use: a line of `offset length` for each record, framing included."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator

import numpy as np

from shardstream.errors import AccessError
from shardstream.native.codec import FRAME_BYTES, MAX_RECORD_BYTES
from shardstream.storage import Entry, Store

SUFFIXES = (".idx", ".index", ".tfindex")

_LINE_BYTES = 48  # more than any line takes
_PIECE_BYTES = 4 * 2**20
_NUMBERS = re.compile(rb"[0-9 \t\r\n]*")
_BOM = b"\xef\xbb\xbf"


class StaleIndex(Exception):
    """The text index does not describe the shard beside it, which is then scanned instead."""


def index_lines(start: int, ends: np.ndarray) -> bytes:
    """The lines of the records that follow each other from offset `start`."""
    sizes = np.diff(ends, prepend=start)
    return b"%d %d\n" * len(ends) % tuple(np.stack([ends - sizes, sizes], axis=1).ravel().tolist())


def find_text_index(store: Store, entry: Entry) -> Entry | None:
    """A text index beside the shard whose last record ends where the shard does."""
    stems = dict.fromkeys([entry.path, posixpath.splitext(entry.path)[0]])
    for path in (stem + suffix for stem in stems for suffix in SUFFIXES):
        try:
            found = None if path == entry.path else store.stat(path)
        except AccessError:  # how a bucket that may be read and not listed says that there is no such object
            continue
        if found is not None and found.size <= _LINE_BYTES * (entry.size // FRAME_BYTES):
            last = store.read(path, max(0, found.size - 4 * _LINE_BYTES), found.size).split()[-2:]
            if len(last) == 2 and all(map(bytes.isdigit, last)) and sum(map(int, last)) == entry.size:
                return found
    return None


def has_text_index(store: Store, entry: Entry) -> bool:
    """Whether `describe` is likely to do without a scan. It still scans if the index then proves wrong."""
    return find_text_index(store, entry) is not None


def read_ends(store: Store, index: Entry) -> Iterator[np.ndarray]:
    """Where each record ends, a piece at a time. Raises StaleIndex unless the records follow each other from 0."""
    end, rest = 0, b""
    for start in range(0, index.size, _PIECE_BYTES):
        stop = min(index.size, start + _PIECE_BYTES)
        text = rest + store.read(index.path, start, stop).removeprefix(b"" if start else _BOM)
        cut = len(text) if stop == index.size else text.rfind(b"\n") + 1
        text, rest = text[:cut].strip(), text[cut:]
        if len(rest) > _LINE_BYTES or not _NUMBERS.fullmatch(text):
            raise StaleIndex
        if not text:
            continue
        numbers = np.fromstring(text, np.int64, sep=" ")
        offsets, sizes = numbers[::2], numbers[1::2]
        if len(numbers) % 2 or (sizes < FRAME_BYTES).any() or (sizes > MAX_RECORD_BYTES + FRAME_BYTES).any():
            raise StaleIndex
        ends = end + sizes.cumsum()
        if not np.array_equal(offsets, ends - sizes):
            raise StaleIndex
        end = int(ends[-1])
        yield ends
