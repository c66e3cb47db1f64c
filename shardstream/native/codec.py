"""The interface that the C codec and the portable one share, and the choice between them.

A codec knows frames and protobuf, and nothing of files or column types. It reports bad data as a code and leaves the
wording to its callers. The numbers here match those in src/codec.h.
"""

from __future__ import annotations

import importlib
import warnings
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple, Protocol, cast

HEADER_BYTES = 12  # a record's length, and the checksum of that
FRAME_BYTES = 16  # the header, and the payload's checksum
MAX_RECORD_BYTES = 2**30
MAX_PIXELS = 2**26  # of an image
MAX_FEATURES = 100_000
OFFSET_BITS = 40  # a record's *place* is the number of the chunk that holds it, above its frame's offset in there

Buffer = Any  # anything contiguous that memoryview accepts; offsets, places and counts are int64


class Kind(IntEnum):
    """The three lists that a Feature can hold, and a second way to deliver a bytes_list."""

    NONE = 0
    BYTES = 1
    FLOATS = 2
    INTS = 3
    RAW = 4  # its one value, counted in bytes


class Section(IntEnum):
    WHOLE_RECORD = 0
    CONTEXT = 1  # an Example's features, or a SequenceExample's context
    SEQUENCE = 2


class Status(IntEnum):
    """Why a scan stopped."""

    SCANNED = 0  # the data ended with a frame, or `places` is full
    CUT_SHORT = 1
    BAD_LENGTH = 2
    BAD_PAYLOAD = 3
    TOO_LARGE = 4


class Fault(IntEnum):
    FINE = 0
    MALFORMED = 1  # not protobuf, or with a field that neither Example nor SequenceExample has
    WRONG_KIND = 2
    WRONG_COUNT = 3
    OUT_OF_RANGE = 4
    UNKNOWN_KEY = 5
    TOO_MANY_KEYS = 6


class Slot(NamedTuple):
    """A feature to decode. One of `Kind.NONE` is passed over."""

    key: bytes
    section: int
    kind: int
    item_size: int = 1
    low: int = 0  # the range of integers; `high` is one less than a power of two
    high: int = 0
    width: int = -1  # how many numbers or raw bytes every record has, if they go to an output


class Field(NamedTuple):
    """A feature to encode, for a run of rows."""

    key: bytes
    kind: int
    values: Buffer  # int64, float32, or the bytes of all values
    present: Buffer | None = None  # a bool a row; None if no row is null
    rows: Buffer | None = None  # each row's first item, and then their number; None if every row has one item
    items: Buffer | None = None  # for bytes: each value's offset, and then their size


class Usage(NamedTuple):
    """How some records use a feature. A list is a context feature or one step of a feature list."""

    kinds: int  # a bit for each kind that a list with items has
    empty_kinds: int
    records: int  # those that have the feature, with a kind if it is in the context
    shortest: int  # MAX_RECORD_BYTES if there is no list
    longest: int
    bytes: int  # in memory
    gaps: int  # steps with no kind


# For a slot with no width: the items or steps of each record, the items of each step, and all values. -1 is a null.
# Byte strings are not copied: their values are a tuple of chunks, and an int64 (place, length) for each.
Ragged = tuple[bytearray, bytearray, Any]


class Codec(Protocol):
    def scan(
        self, data: Buffer, first: int, base: int, places: Buffer, marks: Buffer | None, /
    ) -> tuple[int, int, int, int]:
        """Check the frames at the start of `data`, and put `base` plus the offset of each into `places`.

        A record's *mark* (uint32) mixes its checksum with its number; `first` is the first one's number. Returns the
        status, how many frames are sound, where they end, and the sum of their marks modulo 2**32.
        """

    def decode(
        self,
        slots: tuple[Slot, ...],
        outputs: tuple[Buffer | None, ...],
        chunks: tuple[Buffer, ...],
        places: Buffer,
        strict: bool,
        /,
    ) -> tuple[int, int, int, list[Ragged | None]]:
        """Returns a fault, its row and slot (or -1), and a result for each slot. `strict` refuses keys with no slot."""

    def survey(self, data: Buffer, places: Buffer, /) -> tuple[int, int, list[tuple[int, bytes, tuple[int, ...]]]]:
        """Returns a fault, its row, and the section, key and `Usage` of each feature."""

    def encode(self, fields: tuple[Field, ...], start: int, stop: int, out: Buffer, /) -> tuple[int, int, int]:
        """Frame rows into `out` while they fit. Returns the next row, the bytes written, and the room that row needs.

        That room is the record's payload and `ENCODING_ROOM`. A payload past the limit never fits.
        """


ENCODING_ROOM = FRAME_BYTES + 8


def _compiled() -> Codec | None:
    try:
        return cast(Codec, importlib.import_module(f"{__package__}._native"))
    except ImportError:
        return None


def codec_name() -> str:
    return "portable" if _compiled() is None else "c"


@cache
def get_codec() -> Codec:
    if (compiled := _compiled()) is not None:
        return compiled
    warnings.warn(
        "shardstream's C codec is not built, so TFRecord is read and written with the portable codec, which is many "
        "times slower. Install a C compiler and Python's headers, then reinstall shardstream.",
        RuntimeWarning,
        stacklevel=2,
    )
    return cast(Codec, importlib.import_module(f"{__package__}.portable"))
