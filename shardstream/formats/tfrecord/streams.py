"""A shard's stream of frames, whether it is stored plain or compressed, and reading one from front to back."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from shardstream.errors import DamagedError, DataError
from shardstream.formats import refuse_lfs_pointer
from shardstream.formats.damage import RESTORE
from shardstream.formats.tfrecord.index import MAX_INFLATION
from shardstream.formats.traits import TFRECORD
from shardstream.native.codec import FRAME_BYTES, HEADER_BYTES, MAX_RECORD_BYTES, Status, get_codec
from shardstream.storage import Entry, Store

WINDOW_BITS = {"gzip": 31, "zlib": 15}

_HEAD_BYTES = 4096
_SCAN_BYTES = 4 * 2**20
_FETCH_BYTES = TFRECORD.streamed_request_bytes
_FEED_BYTES = 2**16  # zlib copies the input that it leaves over, so it is given little at a time
_INFLATE_BYTES = 2**18
_CAUSES = {
    Status.CUT_SHORT: "the file ends in the middle of the record",
    Status.BAD_LENGTH: "the record's length fails its checksum",
    Status.BAD_PAYLOAD: "the record fails its checksum",
}


def name_record(place: str, record: int, offset: int, compression: str) -> str:
    return f"{place}: record {record}, at byte {offset}{'' if compression == 'none' else ' after decompression'}"


def frame_error(status: int, record: str) -> DataError:
    """The error for a scan that stopped with `status` at the record so named."""
    if status == Status.TOO_LARGE:
        return DataError(f"{record}: the record is past the limit of {MAX_RECORD_BYTES} bytes. Write it in parts.")
    return DamagedError(f"{record}: {_CAUSES[Status(status)]}. {RESTORE}")


class Inflater:
    """Decompresses a file front to back in bounded pieces. Asked for an earlier offset, it starts again."""

    def __init__(self, read: Callable[[int, int], bytes], size: int, compression: str, place: str) -> None:
        self._read, self._size, self._compression, self._place = read, size, compression, place
        self.rewind()

    def rewind(self) -> None:
        self.crc = 0  # of the compressed bytes fetched so far
        self._offset = self._fetched = 0
        self._input = memoryview(b"")
        self._member = zlib.decompressobj(WINDOW_BITS[self._compression])

    def fill(self, offset: int, view: memoryview) -> int:
        """Fill `view` with the bytes from `offset`, and return their number, which is less only at the end."""
        if offset < self._offset:
            self.rewind()
        while self._offset < offset:
            if not self._next(offset - self._offset):
                return 0
        filled = 0
        while filled < len(view) and (piece := self._next(len(view) - filled)):
            view[filled : filled + len(piece)] = piece
            filled += len(piece)
        return filled

    def read(self, count: int) -> bytes:
        """The next bytes, as a file gives them."""
        buffer = memoryview(bytearray(count))
        return bytes(buffer[: self.fill(self._offset, buffer)])

    def _next(self, limit: int) -> bytes:
        while True:
            if not self._input and self._fetched < self._size:
                stop = min(self._size, self._fetched + _FETCH_BYTES)
                self._input, self._fetched = memoryview(self._read(self._fetched, stop)), stop
                self.crc = zlib.crc32(self._input, self.crc)
            fed = self._input[:_FEED_BYTES]
            if self._member.eof:  # files joined end to end are valid gzip, and so are zeros after them
                if not fed:
                    return b""
                if fed[0] == 0:
                    self._input = self._input[len(fed) - len(bytes(fed).lstrip(b"\0")) :]
                    continue
                self._member = zlib.decompressobj(WINDOW_BITS[self._compression])
            try:
                piece = self._member.decompress(fed, min(limit, _INFLATE_BYTES))
            except zlib.error as error:
                raise self._damage(f"is damaged ({error})") from error
            left = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            self._input = self._input[len(fed) - len(left) :]
            self._offset += len(piece)
            if piece:
                return piece
            if not fed and not self._member.eof:
                raise self._damage("is cut short")

    def _damage(self, cause: str) -> DamagedError:
        near = self._fetched - len(self._input)
        return DamagedError(
            f"{self._place}: the {self._compression} stream {cause}, at or after byte {near} of the file, which is "
            f"byte {self._offset} after decompression. {RESTORE}"
        )


def _starts_with_frame(head: bytes) -> bool:
    status = get_codec().scan(head[:HEADER_BYTES], 0, 0, np.empty(1, np.int64), None)[0]
    return len(head) >= HEADER_BYTES and status != Status.BAD_LENGTH


def _compression_of(head: bytes) -> str | None:
    """A length can start with the same bytes as gzip or zlib, so its checksum is asked first."""
    if not head or _starts_with_frame(head):
        return "none"
    if head[:3] == b"\x1f\x8b\x08":
        return "gzip"
    return "zlib" if head[0] & 0x8F == 8 and len(head) > 1 and int.from_bytes(head[:2], "big") % 31 == 0 else None


def sniff(head: bytes, size: int) -> bool:
    """Whether a file of `size` bytes is TFRecord. A compressed one needs a `head` of about a kilobyte to tell."""
    head = bytes(head)
    compression = _compression_of(head) if head or not size else None
    if compression in (None, "none"):
        return compression is not None
    try:
        start = Inflater(lambda a, b: head[a:b], len(head), str(compression), "").read(HEADER_BYTES)
    except DamagedError:
        return False
    return _starts_with_frame(start) if start else len(head) >= size


def recognise(store: Store, entry: Entry, head: bytes, *, doubtful: bool) -> bool:
    return sniff(head, entry.size)


def detect_compression(store: Store, entry: Entry) -> str:
    def examine(head: bytes) -> str:
        if (compression := _compression_of(bytes(head))) is not None:
            return compression
        place = store.locate(entry.path)
        refuse_lfs_pointer(head, place)
        raise DamagedError(
            f"{place}: record 0, at byte 0: the file starts with neither a record's length and checksum, nor gzip, "
            "nor zlib. It is not a TFRecord file, or its start is damaged."
        )

    return store.read_checked(entry.path, 0, min(entry.size, _HEAD_BYTES), examine)


class Frames(NamedTuple):
    """Whole, verified frames. `data` lasts until the next ones are read."""

    first: int  # the first record's number
    offset: int  # of `data` in the stream
    data: memoryview
    places: np.ndarray
    marks: np.ndarray

    @property
    def ends(self) -> np.ndarray:
        return np.append(self.places[1:], len(self.data)) + self.offset


def scan_frames(data: memoryview, first: int, offset: int) -> tuple[int, Frames]:
    """The sound frames that `data` starts with, and the status of what follows them."""
    room = len(data) // FRAME_BYTES + 1
    places, marks = np.empty(room, np.int64), np.empty(room, np.uint32)
    status, count, end, _ = get_codec().scan(data, first, 0, places, marks)
    return status, Frames(first, offset, data[:end], places[:count], marks[:count].copy())


class Scanner:
    """Iterates once over a file's frames, a few megabytes at a time, in memory bounded by its largest record."""

    def __init__(self, store: Store, entry: Entry, compression: str) -> None:
        self._store, self._entry, self._compression = store, entry, compression
        self._place = store.locate(entry.path)
        self._inflater = None
        self._most_bytes = entry.size
        if compression != "none":
            self._inflater = Inflater(partial(store.read, entry.path), entry.size, compression, self._place)
            self._most_bytes *= MAX_INFLATION
        self._buffer = memoryview(np.empty(min(_SCAN_BYTES, self._most_bytes + 1), np.uint8).data)
        self._left = self._buffer[:0]  # read, and not yet handed out
        self._records = self._offset = self._crc = 0

    @property
    def crc(self) -> int:
        """zlib's checksum of the file, once all of it has been read."""
        return self._crc if self._inflater is None else self._inflater.crc

    def __iter__(self) -> Iterator[Frames]:
        while len((frames := self._store.rechecking(self._attempt)).places):
            self._records += len(frames.places)
            self._offset += len(frames.data)
            if self._inflater is None:
                self._crc = zlib.crc32(frames.data, self._crc)
            yield frames

    def _attempt(self) -> Frames:
        try:
            return self._next()
        except DamagedError:
            self._left = self._buffer[:0]  # so that another attempt fetches it again
            if self._inflater is not None:
                self._inflater.rewind()
            raise

    def _next(self) -> Frames:
        while True:
            kept = len(self._left)
            self._buffer[:kept] = self._left
            data = self._buffer[: kept + self._fill(self._offset + kept, self._buffer[kept:])]
            status, frames = scan_frames(data, self._records, self._offset)
            self._left = data[len(frames.data) :]
            if len(frames.places) or status == Status.SCANNED:
                return frames
            needed = int.from_bytes(data[:8], "little") + FRAME_BYTES
            if status != Status.CUT_SHORT or len(data) < len(self._buffer) or self._offset + needed > self._most_bytes:
                raise frame_error(status, name_record(self._place, self._records, self._offset, self._compression))
            self._buffer = memoryview(np.empty(min(needed, 4 * len(self._buffer)), np.uint8).data)

    def _fill(self, offset: int, view: memoryview) -> int:
        if self._inflater is not None:
            return self._inflater.fill(offset, view)
        view = view[: self._entry.size - offset]
        self._store.read_into(self._entry.path, offset, view)
        return len(view)
