import json
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tfrecord import TFRecordWriter

import shardstream
from tests.inspection.commands import text


def plain(value):
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def rows(source, **options) -> list[dict]:
    return [plain(record) for record in shardstream.ShardedIterableDataset(source, **options)]


def column(source, name, **options) -> list:
    return [row[name] for row in rows(source, **options)]


def build(source, out, format="parquet", **options):
    return shardstream.build(source, out, format, **{"workers": 1, **options})


def index(source, out=None, *flags, code=0) -> str:
    """The folder to open, or with `code` the error."""
    said = text(
        "index", *(source if isinstance(source, list) else [source]), *["--out", out] * bool(out), *flags, code=code
    )
    return said if code else str(out or source)


def built(source, out, **options) -> list[dict]:
    build(source, out, **options)
    return rows(out)


def numbers(out, count, first=0, **options) -> str:
    build([{"n": n} for n in range(first, first + count)], out, **options)
    return str(out)


def put(path, content=b"") -> Path:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(path)


def save(path, values, name="n") -> Path:
    """One column of integers, in the kind of file that the name says."""
    path, table = put(path), pa.table({name: pa.array(values, pa.int64())})
    if ".tfrecord" in path.name:
        writer = TFRecordWriter(str(path))
        for value in values:
            writer.write({name: (value, "int")})
        writer.close()
    elif path.suffix == ".arrow":
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    elif path.suffix == ".jsonl":
        put(path, "".join(json.dumps({name: value}) + "\n" for value in values))
    elif path.suffix == ".csv":
        put(path, "".join(f"{cell}\n" for cell in [name, *values]))
    else:
        pq.write_table(table, path)
    return path


@contextmanager
def said():
    """Yields a list that has the text of every warning once the block is over."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield texts
    texts += [str(warning.message) for warning in caught if warning.category is UserWarning]
