"""Values at the edge of what Arrow allows come back from both formats as they were written."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardstream import ShardedDataset, ShardWriter, build


@pytest.mark.parametrize(
    ("item", "value"), [(pa.null(), None), (pa.struct([("x", pa.null())]), {"x": None}), (pa.list_(pa.null()), [None])]
)
def test_maps_whose_values_were_all_null(tmp_path, item, value):
    rows = [[("a", value), ("b", value), ("c", value)], None, [], [("d", value)]]
    pq.write_table(pa.table({"x": pa.array(rows, pa.map_(pa.string(), item))}), tmp_path / "a.parquet")
    build(tmp_path / "a.parquet", tmp_path / "out", "parquet")
    for source in ("a.parquet", "out"):
        data = ShardedDataset(tmp_path / source)
        assert [record["x"] for record in data] == rows and data[3]["x"] == rows[3]


@pytest.mark.parametrize("format", ["tfrecord", "parquet"])
def test_the_end_of_the_day_beside_text(tmp_path, format):
    times = pa.array([86_400 * 10**6], pa.time64("us"))
    both = pa.StructArray.from_arrays([times, pa.array(["é"])], ["time", "text"])
    with ShardWriter(tmp_path / "a", format) as writer:
        writer.write(pa.table({"time": times, "both": both}))
    build(tmp_path / "a", tmp_path / "b", format)
    day = np.timedelta64(1, "D")
    for name in "ab":
        assert list(ShardedDataset(tmp_path / name)) == [{"time": day, "both": {"time": day, "text": "é"}}]
