"""Temporary files of records between two steps of a build. They are Arrow streams, which hold every type exactly."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa

from shardstream.building.receipts import Spill
from shardstream.errors import DamagedError
from shardstream.manifest import checksum_text
from shardstream.native.kernels import crc32
from shardstream.storage import Store


def to_stream(batches: Sequence[pa.RecordBatch]) -> pa.Buffer:
    def write(sink: pa.NativeFile) -> None:
        with pa.ipc.new_stream(sink, batches[0].schema) as writer:
            for batch in batches:
                writer.write_batch(batch)

    write(counter := pa.MockOutputStream())  # a buffer that grows as it is written takes several times the memory
    buffer = pa.allocate_buffer(counter.size())
    write(pa.FixedSizeBufferWriter(buffer))
    return buffer


def from_stream(data: bytes) -> list[pa.RecordBatch]:
    return list(pa.ipc.open_stream(data))


def write_spill(store: Store, path: str, batches: Sequence[pa.RecordBatch], shard_bytes: int) -> Spill:
    data = memoryview(to_stream(batches)).cast("B")
    with store.write(path) as sink:
        sink.write(data)
    return Spill(path, len(data), checksum_text(crc32(data, 0)), sum(map(len, batches)), shard_bytes)


def read_spill(store: Store, spill: Spill) -> list[pa.RecordBatch]:
    def checked(data: bytes) -> list[pa.RecordBatch]:
        if checksum_text(crc32(data, 0)) != spill.checksum:
            raise DamagedError(
                f"{store.locate(spill.path)} fails its checksum. Delete that file, and run the same command again."
            )
        return from_stream(data)

    return store.read_checked(spill.path, 0, spill.bytes, checked)
