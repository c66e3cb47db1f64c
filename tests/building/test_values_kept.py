"""What users' datasets and batch transforms hand over is stored as it was, or refused."""

import numpy as np
import pytest

from shardstream import build
from shardstream.errors import BuildError, TransformError
from tests.building.helpers import manifest_of, read

ROWS = [{"n": n} for n in range(6)]
ONE_TASK = {"workers": 1, "task_size": "1MB"}


def test_a_dataset_may_fill_one_buffer_for_every_item(out):
    class Reusing:
        buffer = np.zeros(2, np.int64)

        def __len__(self):
            return 20

        def __getitem__(self, index):
            self.buffer[:] = index
            return self.buffer, index

    build(Reusing(), out, **ONE_TASK)
    assert read(out) == {"data": [[n, n] for n in range(20)], "label": list(range(20))}


def test_a_transform_that_changes_its_record_leaves_the_source_alone(out):
    def end(record):
        record["tokens"].append(0)
        return record

    rows = [{"tokens": [1]}] * 3
    build(rows, out, transform=end, **ONE_TASK)
    assert read(out) == {"tokens": [[1, 0]] * 3}
    assert rows[0] == {"tokens": [1]}


def test_frames_keep_a_named_index_as_sources_and_as_results(tmp_path):
    pandas = pytest.importorskip("pandas")
    columns = {"id": ["a", "b"], "n": [1, 2]}
    build(pandas.DataFrame(columns).set_index("id"), tmp_path / "a", **ONE_TASK)
    assert read(tmp_path / "a") == columns
    build(tmp_path / "a", tmp_path / "b", batch_transform=lambda batch: batch.to_pandas().query("n > 1"), **ONE_TASK)
    assert read(tmp_path / "b") == {"id": ["b"], "n": [2]}


def test_a_batch_transform_can_return_tensors_and_lists_of_arrays(out):
    import torch

    def columns(batch):
        count = len(batch)
        return {
            "tensor": torch.ones(count, 3, requires_grad=True),
            "grids": [np.ones((2, 2), np.uint8)] * count,
            "big": [2**63 + 1] * count,
            "words": np.array(["ab"] * count),
        }

    build(ROWS, out, batch_transform=columns, **ONE_TASK)
    assert [column.type_text for column in manifest_of(out).schema] == ["float32[3]", "uint8[2,2]", "uint64", "string"]
    assert read(out)["big"] == [2**63 + 1] * 6


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([{"text": "hello"}], "column 'text' is the one value 'hello'.*use --transform"),
        ({"text": ["a", b"b"]}, "column 'text' mixes text"),
        ({"a": [1], "b": [1, 2]}, "different lengths .'a' has 1, 'b' has 2"),
    ],
)
def test_columns_that_pyarrow_would_change_are_refused(out, result, message):
    with pytest.raises(TransformError, match=message):
        build(ROWS, out, batch_transform=lambda batch: result, **ONE_TASK)


def test_a_batch_with_a_wrong_result_does_not_count_as_one_bad_input(out):
    with pytest.raises(BuildError, match="--max-errors is 1"):
        build(ROWS, out, batch_transform=lambda batch: 5, max_errors=1, **ONE_TASK)


def test_the_flush_of_a_batch_transform_returns_columns(out):
    class Holding:
        def __init__(self):
            self.held = []

        def __call__(self, batch):
            self.held += batch["n"].to_pylist()

        def flush(self):
            return {"n": self.held}

    build(ROWS, out, batch_transform=Holding, **ONE_TASK)
    assert read(out) == {"n": list(range(6))}
