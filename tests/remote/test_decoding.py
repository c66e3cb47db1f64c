"""Decoders, stand-ins and grouping give the same batches on a cluster as in the trainer."""

import random

import pyarrow as pa
import pytest

from shardstream import ShardedIterableDataset, Shuffle, StreamLoader, TransformError, decode
from tests.decoding.pictures import photograph, saved
from tests.decoding.tables import COLUMNS, SCHEMA, expected, plain, random_rows, store

ROWS = random_rows(random.Random(0), 60)


@pytest.fixture
def dataset(tmp_path):
    images = pa.array([saved(photograph())[: 900 if n == 21 else None] for n in range(60)])
    source = store(tmp_path / "data", "duckdb", pa.Table.from_pylist(ROWS, SCHEMA).append_column("image", images))
    columns = COLUMNS | {"image": decode.Image(8, crop="random", flip=True)}
    settings = {"batch_size": 4, "shuffle": Shuffle(group_by="ids"), "columns": columns, "with_ids": True}
    return lambda **more: ShardedIterableDataset(source, **settings, **more)


@pytest.mark.parametrize("output", ["torch", "numpy", "arrow"])
def test_batches_equal_stream_loaders_and_the_reference(remote, dataset, output, caplog):
    with remote(dataset(max_errors=1), num_workers=2, output=output) as loader:
        batches = list(map(plain, loader))
        assert loader.stats()["replaced"] == 1 and "record 21" in caplog.text
    assert batches == list(map(plain, StreamLoader(dataset(max_errors=1), num_workers=2)))
    for batch in batches:
        assert {name: batch[name] for name in COLUMNS} == expected([ROWS[n] for n in batch["n"]], COLUMNS)


def test_an_error_keeps_its_record_id(remote, dataset):
    with remote(dataset(), num_workers=2) as loader, pytest.raises(TransformError) as raised:
        list(loader)
    assert raised.value.record_id == 21
