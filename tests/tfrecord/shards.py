"""Writes, opens and reads shards through the Format protocol alone."""

import io
from itertools import pairwise

import numpy as np
import pyarrow as pa

from shardstream.columns.schema import arrow_schema
from shardstream.formats import Block, WriteOptions, tfrecord
from shardstream.formats.catalog import Catalog
from shardstream.formats.tfrecord.streams import Scanner, detect_compression
from shardstream.manifest import Manifest
from shardstream.storage import Entry, Store
from tests.support.windows import take


def batch_of(schema, columns):
    return pa.record_batch([pa.array(columns[c.name], c.arrow) for c in schema], schema=arrow_schema(schema))


def write(folder, name, schema, *batches, **options):
    sink = io.BytesIO()
    writer = tfrecord.writer(sink, schema, WriteOptions(**options))
    for batch in batches:
        writer.write(batch_of(schema, batch) if isinstance(batch, dict) else batch)
    described = writer.finish(name)
    (folder / name).write_bytes(sink.getvalue())
    return described


def catalog_of(folder, schema, described):
    store = folder if isinstance(folder, Store) else Store(folder)
    held = {path: data for each in described for path, data in each.files.items()}
    return Catalog(Manifest.of("tfrecord", schema, [each.shard for each in described]), store, store, held)


def iter_payloads(store, entry):
    """Each record of a file, verified and without its framing."""
    for frames in Scanner(store, entry, detect_compression(store, entry)):
        for start, stop in pairwise([*frames.places.tolist(), len(frames.data)]):
            yield bytes(frames.data[start + 12 : stop - 4])


def entry_of(path):
    return Entry(path.name, path.stat().st_size)


def open_foreign(*paths, thorough=False):
    store = Store(paths[0].parent)
    described = [tfrecord.describe(store, entry_of(path), thorough=thorough) for path in paths]
    return catalog_of(store, tfrecord.merge(described), described)


def reader_of(catalog, columns=None):
    return tfrecord.reader(catalog, tfrecord.select(catalog.manifest.schema, columns))


def read(catalog, columns=None, order=None):
    blocks = [Block(number, 0, s.records) for number, s in enumerate(catalog.manifest.shards()) if s.records]
    return take(reader_of(catalog, columns), blocks, order)


def plain(value):
    """Python lists and numbers in place of NumPy's."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value


def exact(value):
    """A form in which two values are equal only if their types, shapes and bits are."""
    if isinstance(value, dict):
        return [(key, exact(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), list(map(exact, value))
    if isinstance(value, (np.ndarray, np.generic)):
        return type(value), value.dtype, value.shape, value.tobytes()
    return type(value), repr(value)
