"""Checksums and copies from the C extension, which are faster and release the GIL, or else their plain equals."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardstream.native.codec import OFFSET_BITS


def plain_to_bytes(views: list[memoryview], /) -> list[bytes]:
    return [view.tobytes() for view in views]


def plain_gather(chunks: list[memoryview], places: Any, out: Any, /) -> None:
    """Fill the bytes `out` with a row from each place, which is a chunk's number above an offset in it."""
    size = len(out) // max(1, len(places))
    for number, place in enumerate(places.tolist()):
        chunk, offset = divmod(place, 2**OFFSET_BITS)
        out[number * size : (number + 1) * size] = chunks[chunk][offset : offset + size]


def plain_scatter(chunks: list[Any], places: Any, outs: list[Any], /) -> None:
    """Fill each of the contiguous arrays `outs` from its place. Many small copies then give up the GIL only once."""
    for place, out in zip(places.tolist(), outs, strict=True):
        chunk, offset = divmod(place, 2**OFFSET_BITS)
        out.reshape(-1).view(np.uint8)[:] = np.frombuffer(chunks[chunk], np.uint8, out.nbytes, offset)


try:
    from shardstream.native._native import crc32c, gather, scatter, to_bytes
except ImportError:
    from crc32c import crc32c  # type: ignore[assignment]

    gather, scatter, to_bytes = plain_gather, plain_scatter, plain_to_bytes  # type: ignore[assignment]

try:
    from shardstream.native._native import crc32
except ImportError:  # also where the CPU has no carry-less multiplication
    from zlib import crc32  # type: ignore[assignment]

__all__ = ["OFFSET_BITS", "crc32", "crc32c", "gather", "scatter", "to_bytes"]
