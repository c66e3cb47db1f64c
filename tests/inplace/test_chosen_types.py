"""`columns={name: type}` gives the same values, or the same refusal, from both formats."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardstream import ShardWriter
from shardstream.errors import SchemaError, UsageError
from tests.parquet.helpers import exactly, read

RECORDS = [
    {
        "small": np.int32(n),
        "large": 2**40 + n,
        "gappy": n or None,
        "tenths": n + 0.1,
        "whole": float(n),
        "half": np.float16(n),
        "flag": bool(n),
        "vector": np.arange(6, dtype="f4"),
        "pixels": np.arange(6, dtype="u1"),
        "ragged": np.arange(2 + 2 * n),
        "gappy_vector": np.arange(2) if n else None,
        "matrix": np.arange(6, dtype="i4").reshape(2, 3),
    }
    for n in range(2)
]
TYPES = "int float int64 int64? int8 bool float16 float32 float32? float64 int64[1] int64[2]? uint8[?] int32[?,?]"
SHAPES = "float32[2,3] int32[3,2] int32[6] int32[?,2] int32[?,1]?"


def outcome(folder, name, text):
    try:
        return exactly(read(folder, {name: text}))
    except (SchemaError, UsageError):
        return "refused"


@pytest.mark.parametrize("raw_arrays", [False, True])
def test_both_formats_agree_on_numbers(tmp_path, raw_arrays):
    for format in ("parquet", "tfrecord"):
        with ShardWriter(tmp_path / format, format=format, raw_arrays=raw_arrays) as writer:
            for record in RECORDS:
                writer.write(record)
    for name in RECORDS[0]:
        for text in f"{TYPES} {SHAPES}".split():
            found = [outcome(tmp_path / format, name, text) for format in ("parquet", "tfrecord")]
            assert found[0] == found[1], (name, text)


def test_flat_lists_of_another_writer_take_a_shape(tmp_path):
    rows = [[0.0, 1, 2, 3, 4, 5], None, [6.0, 7, 8, 9, 10, 11]]
    table = pa.table({"a": rows, "short": [[1], [2, 3], [4]], "tenths": [0.1] * 3, "text": ["a", None, "b"]})
    pq.write_table(table, tmp_path / "a.parquet")
    first, second = np.arange(12, dtype="f4").reshape(2, 2, 3)
    assert exactly(read(tmp_path, {"a": "float32[2,3]?"})["a"]) == exactly([first, None, second])
    for name, text, cause in [
        ("a", "float32[2,3]", "a null"),
        ("a", "float64", "a null"),
        ("text", "string", "a null"),
        ("short", "int64[?,2]", "1 values"),
        ("tenths", "float32", "0.1, which that type cannot hold"),
    ]:
        with pytest.raises(SchemaError, match=f"a.parquet, row group 0: column '{name}' .*{cause}"):
            read(tmp_path, {name: text})
