"""Random tables, the ways to store and load them, and what each decoder should give, worked out record by record."""

import zlib

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader

import shardstream
from shardstream import StreamLoader, decode
from shardstream.training.outputs import map_tensors

STORAGES = ["tfrecord", "parquet", "tfrecord in place", "pyarrow", "duckdb"]
WORDS = ["", "a", "é", "日本語", "eight by", "more than sixteen bytes long"]
SCHEMA = pa.schema(
    {
        "n": pa.int64(),
        "small": pa.int16(),
        "real": pa.float32(),
        "double": pa.float64(),
        "flag": pa.bool_(),
        "word": pa.string(),
        "rare": pa.binary(),
        "words": pa.list_(pa.string()),
        "ids": pa.list_(pa.int64()),
        "tokens": pa.list_(pa.int32()),
        "boxes": pa.list_(pa.list_(pa.float32(), 2)),
    }
)
COLUMNS = {
    "n": None,
    "small": decode.Fill(-1),
    "flag": decode.Fill(True),
    "dense": decode.Stack(["real", "n", "double", "small", "flag"], fill=0.5),
    "word": decode.Hash(1000),
    "rare": decode.Hash(2**32),
    "words": decode.Hash(7),
    "ids": decode.Jagged(),
    "tokens": decode.Padded(-7, length=3, multiple=2),
    "boxes": decode.Padded(),
}


def random_rows(random, count):
    def some(make):
        return [make() for _ in range(random.choice([0, 0, 1, 2, 6]))]

    makers = {
        "small": lambda: random.randint(-300, 300),
        "real": lambda: random.randint(-99, 99) / 8,
        "double": random.random,
        "flag": lambda: random.random() < 0.5,
        "word": lambda: random.choice(WORDS),
        "rare": lambda: b"\xff" + random.randbytes(random.randint(0, 20)),
        "words": lambda: some(lambda: random.choice(WORDS)),
        "ids": lambda: some(lambda: random.randint(-(2**40), 2**40)),
        "tokens": lambda: some(lambda: random.randint(0, 9)),
        "boxes": lambda: some(lambda: [random.randint(0, 9) / 2, 1.5]),
    }
    nulls = {name: random.choice([0, 0.3]) for name in makers}
    return [
        {"n": n} | {name: None if random.random() < nulls[name] else make() for name, make in makers.items()}
        for n in range(count)
    ]


def store(folder, storage, table, group_rows=64):
    if storage in ("pyarrow", "duckdb"):
        folder.mkdir()
        for number, start in enumerate(range(0, len(table), step := -(-len(table) // 2))):
            part, path = table.slice(start, step), folder / f"{number}.parquet"
            if storage == "duckdb":
                duckdb.from_arrow(part).write_parquet(str(path))
            else:
                pq.write_table(part, path, row_group_size=group_rows)
        return str(folder)
    shardstream.build(table, folder, storage.split()[0], workers=1)
    return sorted(map(str, folder.glob("*.tfrecord"))) if "in place" in storage else str(folder)


def expected(rows, columns):
    """The batch of those rows."""
    return {name: _expected(how, name, rows) for name, how in columns.items()}


def _expected(how, name, rows):
    values = [row.get(name) for row in rows]
    if isinstance(how, decode.Fill):
        return [how.value if value is None else value for value in values]
    if isinstance(how, decode.Stack):
        table = [[how.fill if row[key] is None else row[key] for key in how.names] for row in rows]
        return np.array(table, how.dtype).tolist()
    if isinstance(how, decode.Hash):

        def bucket(value):
            return zlib.crc32(value.encode() if isinstance(value, str) else value or b"") % how.buckets

        if name != "words":
            return list(map(bucket, values))
        how, values = decode.Jagged(), [list(map(bucket, value or [])) for value in values]
    if how is None or isinstance(how, str):
        return values
    lists = [value or [] for value in values]
    if isinstance(how, decode.Jagged):
        return {"values": [x for items in lists for x in items], "offsets": [0, *np.cumsum(list(map(len, lists)))]}
    lists, width = [items[: how.length] for items in lists], how.length or max(map(len, lists))
    width, filler = width + -width % how.multiple, [how.value] * 2 if name == "boxes" else how.value
    return {"values": [items + [filler] * (width - len(items)) for items in lists], "lengths": list(map(len, lists))}


def plain(batch):
    """A batch of any output as lists."""
    if isinstance(batch, pa.RecordBatch):
        return {name: _from_arrow(column) for name, column in zip(batch.schema.names, batch.columns, strict=True)}
    return map_tensors(batch, torch.Tensor.tolist, lambda item: item.tolist() if hasattr(item, "tolist") else item)


def _from_arrow(column):
    if pa.types.is_large_list(column.type):
        return {"values": column.flatten().to_pylist(), "offsets": column.offsets.to_pylist()}
    if pa.types.is_struct(column.type):
        return {field.name: values.to_pylist() for field, values in zip(column.type, column.flatten(), strict=True)}
    return column.to_pylist()


def stock(data, workers):
    return DataLoader(data, data.batch_size, num_workers=workers, collate_fn=data.collate)


LOADERS = {
    "threads": lambda data, workers=0: StreamLoader(data, num_workers=workers),
    "numpy": lambda data, workers=0: StreamLoader(data, num_workers=workers, output="numpy"),
    "arrow": lambda data, workers=0: StreamLoader(data, num_workers=workers, output="arrow"),
    "stock": lambda data, workers=0: stock(data, workers),
}
