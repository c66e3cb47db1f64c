"""Datasets with an exact shard layout, written straight through the formats."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from shardstream.columns.schema import Column, arrow_schema
from shardstream.formats import WriteOptions, get_format
from shardstream.manifest import Manifest, encode_manifest, manifest_path


def write_dataset(folder, format, batches_per_shard, schema=None, **options) -> str:
    """Write a shard for each list of Arrow batches. Without `schema`, columns are scalars with no nulls."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    shards = []
    for number, batches in enumerate(batches_per_shard):
        schema = schema or tuple(Column(field.name, field.type) for field in batches[0].schema)
        name = f"part-{number:05d}.{format}"
        with open(folder / name, "wb") as sink:
            writer = get_format(format).writer(sink, schema, WriteOptions(**options))
            for batch in batches:
                writer.write(batch.cast(arrow_schema(schema)))
            described = writer.finish(name)
        shards.append(described.shard)
        for path, data in described.files.items():
            _put(folder / path, data)
    _put(folder / manifest_path(1), encode_manifest(Manifest.of(format, schema, shards)))
    return str(folder)


def _put(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def numbered(folder, sizes, format="tfrecord", *, first=0, filler_bytes=0, **options) -> str:
    """Shards of these sizes, whose column `n` counts the records from `first`, beside random `filler`."""
    random = np.random.default_rng(0)
    shards = []
    for size in sizes:
        columns = {"n": pa.array(np.arange(first, first + size))}
        if filler_bytes:
            columns["filler"] = pa.array([random.bytes(filler_bytes) for _ in range(size)], pa.binary())
        shards.append([pa.record_batch(columns)])
        first += size
    options.setdefault("expected_bytes", sum(sizes) * (8 + filler_bytes))
    return write_dataset(folder, format, shards, **options)
