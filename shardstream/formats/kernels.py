"""Checksums and copies from the C extension, which are faster and release the GIL, or else their plain equals."""

from __future__ import annotations

try:
    from shardstream.formats.tfrecord._native import crc32c, to_bytes
except ImportError:
    from crc32c import crc32c  # type: ignore[assignment]

    def to_bytes(views: list[memoryview], /) -> list[bytes]:
        return [view.tobytes() for view in views]


__all__ = ["crc32c", "to_bytes"]
