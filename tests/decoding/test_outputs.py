"""NumPy and Arrow output, and how nested tensors travel."""

import random

import numpy as np
import pyarrow as pa
import pytest
import torch

from shardstream import ShardedIterableDataset, StreamLoader, UsageError
from shardstream.training.outputs import map_tensors
from tests.decoding.tables import COLUMNS, SCHEMA, expected, plain, random_rows, stock, store
from tests.parquet.helpers import SAMPLES, every_type, exactly
from tests.support.datasets import write_dataset

ROWS = random_rows(random.Random(0), 30)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return store(tmp_path_factory.mktemp("outputs") / "data", "pyarrow", pa.Table.from_pylist(ROWS, SCHEMA))


def tensors_of(batch):
    found = []
    map_tensors(batch, found.append)
    return found


@pytest.mark.parametrize("format", ["parquet", "tfrecord"])
@pytest.mark.parametrize("workers", [0, 1])
def test_every_type_comes_as_numpy_and_as_arrow(tmp_path, format, workers):
    schema, batch, values = every_type([name for name in SAMPLES if name != "nothing"])
    data = ShardedIterableDataset(write_dataset(tmp_path, format, [[batch]], schema), batch_size=3)
    (arrays,) = StreamLoader(data, output="numpy", num_workers=workers)
    assert exactly(arrays) == exactly(values)
    (rows,) = StreamLoader(data, output="arrow", num_workers=workers)
    rows.validate(full=True)
    for column in schema:
        found, wanted = rows[column.name].cast(column.arrow), batch[column.name]
        assert found.equals(wanted) or str(found) == str(wanted), column.name  # a NaN equals nothing


def test_batch_transform_gets_the_output_and_a_transforms_tensors_become_arrays(source):
    data = ShardedIterableDataset(source, batch_size=30, columns=["n"])
    assert list(StreamLoader(data, output="arrow", batch_transform=lambda rows: rows.num_rows)) == [30]
    data.transform = lambda record: (torch.full((2,), record["n"]), "text")
    ((numbers, texts),) = StreamLoader(data, output="numpy")
    assert type(numbers) is np.ndarray and numbers[:, 1].tolist() == list(range(30)) and texts == ["text"] * 30


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"output": "jax"}, "Choose from"),
        ({"output": "numpy", "device": "cpu"}, "are for tensors"),
        ({"output": "arrow", "collate_fn": list}, "makes the batch itself"),
    ],
)
def test_arguments_that_contradict_the_output_are_refused(source, arguments, words):
    with pytest.raises(UsageError, match=words):
        StreamLoader(ShardedIterableDataset(source), **arguments)


@pytest.mark.parametrize("transform", [None, dict])
def test_nested_tensors_leave_a_stock_worker_in_one_storage(source, transform):
    (batch,) = stock(ShardedIterableDataset(source, batch_size=30, columns=COLUMNS, transform=transform), 1)
    nested = tensors_of([value for value in batch.values() if isinstance(value, dict)])
    assert len(nested) == 8 and len({tensor.untyped_storage().data_ptr() for tensor in nested}) == 1


def test_nested_tensors_are_moved(source):
    (batch,) = StreamLoader(ShardedIterableDataset(source, batch_size=30, columns=COLUMNS), device="meta")
    assert [tensor.device.type for tensor in tensors_of(batch)] == ["meta"] * 14


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nested_tensors_are_pinned_and_reach_the_gpu(source):
    data = ShardedIterableDataset(source, batch_size=30, columns=COLUMNS)
    ((pinned,), (moved,)) = StreamLoader(data, pin_memory=True), StreamLoader(data, device="cuda")
    assert all(tensor.is_pinned() for tensor in tensors_of(pinned))
    assert all(tensor.is_cuda for tensor in tensors_of(moved)) and plain(moved) == expected(ROWS, COLUMNS)
