"""After `--shuffle`, neighbouring records come from all over a sorted source."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardstream import build
from tests.building.helpers import read


def classes_in_a_batch(out):
    labels = np.array(read(out)["label"])
    return np.mean([len(set(batch)) for batch in labels[: len(labels) // 64 * 64].reshape(-1, 64)])


def test_small_shards_draw_on_many_pieces(out):
    table = pa.table({"label": np.arange(100_000) // 100})
    build(table, out, "parquet", shuffle=True, shard_size="16KB", task_size="16KB", workers=1)
    assert classes_in_a_batch(out) > 48  # a full shuffle gives 62


def test_tasks_whose_transform_makes_whole_shards_draw_on_many_pieces(out):
    def load(record):
        return {**record, "image": bytes(1000)}

    table = pa.table({"label": np.arange(4096) // 8})
    build(table, out, "parquet", transform=load, shuffle=True, shard_size="128KB", workers=1)
    assert classes_in_a_batch(out) > 40


def test_a_source_that_cannot_be_cut_finely_earns_a_warning(tmp_path, out):
    table = pa.table({"data": [bytes(4096)] * 8192})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=400, use_dictionary=False)
    with pytest.warns(UserWarning, match="only coarsely"):
        build(tmp_path / "a.parquet", out, shuffle=True, shard_size="4MB", dry_run=True)
