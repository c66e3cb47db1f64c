"""`columns={name: type}` gives the same values, or the same refusal, from both formats."""

import datetime
from decimal import Decimal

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
        "image": np.arange(6 * n, dtype="u1").reshape(2 * n, 3),
        "text": "abcd",
        "words": ["a", "é"],
        "blob": b"\1\0\0\0",
        "gappy_blob": b"\xff" * 8 if n else None,
        "moment": datetime.datetime(1970, 1, 1, 0, 0, n),
        "instant": datetime.datetime(1970, 1, 1, 0, 0, 0, n),
        "second": np.datetime64(n, "s"),
        "moments": [datetime.datetime(1970, 1, 2)] * 2,
        "day": datetime.date(1970, 1, 1 + n),
        "wait": datetime.timedelta(seconds=n),
        "price": Decimal("1.50"),
        "jagged": [[1], [2, 3]],
        "struct": {"a": n},
        "nothing": None,
    }
    for n in range(2)
]
TYPES = "int float int64 int64? int8 bool float16 float32 float32? float64 int64[1] int64[2]? uint8[?] int32[?,?]"
SHAPES = "float32[2,3] int32[3,2] int32[6] int32[?,2] int32[?,1]?"
OTHERS = """byte bytes bytes? string string? string[1] string[?] string[1,2] bool[4] timestamp[ms] timestamp[ns]
timestamp[us][1] timestamp[ms][2] date32 duration[ms] decimal(10,2) decimal(10,0)"""


def outcome(folder, name, text):
    try:
        return exactly(read(folder, {name: text}))
    except (SchemaError, UsageError):
        return "refused"


@pytest.fixture(scope="module", params=[False, True], ids=["lists", "raw"])
def both(request, tmp_path_factory):
    tmp_path, raw_arrays = tmp_path_factory.mktemp("both"), request.param
    for format in ("parquet", "tfrecord"):
        with ShardWriter(tmp_path / format, format=format, raw_arrays=raw_arrays) as writer:
            for record in RECORDS:
                writer.write(record)
    return [tmp_path / "parquet", tmp_path / "tfrecord"]


def test_both_formats_agree_on_every_column_and_type(both):
    accepted = 0
    for name in RECORDS[0]:
        for text in f"{TYPES} {SHAPES} {OTHERS}".split():
            found = [outcome(folder, name, text) for folder in both]
            assert found[0] == found[1], (name, text)
            accepted += found[0] != "refused"
    assert accepted > 200


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("moment", "timestamp[ms]", [np.datetime64(0, "ms"), np.datetime64(1000, "ms")]),
        ("instant", "timestamp[ms]", "refused"),
        ("moment", "int64", np.array([0, 10**6])),
        ("second", "int", np.array([0, 1])),  # Parquet has no unit of seconds, and stores milliseconds
        ("moments", "int64[1,2]", np.full((2, 1, 2), 86_400 * 10**6)),
        ("day", "int8", np.array([0, 1], "i1")),
        ("wait", "duration[ms]", [np.timedelta64(0, "ms"), np.timedelta64(1000, "ms")]),
        ("price", "decimal(10,2)", [Decimal("1.50")] * 2),
        ("price", "decimal(10,0)", "refused"),
        ("pixels", "byte", [bytes(range(6))] * 2),
        ("image", "bytes", [b"", bytes(range(6))]),
        ("whole", "byte", [np.float64(n).tobytes() for n in range(2)]),
        ("blob", "int32", np.array([1, 1], "i4")),
        ("blob", "bool[4]", np.array([[True, False, False, False]] * 2)),
        ("gappy_blob", "int64?", [None, np.int64(-1)]),
        ("gappy_blob", "string?", "refused"),
        ("words", "string[1,2]", [[["a", "é"]]] * 2),
        ("jagged", "int64[?,?]", "refused"),
        ("jagged", "int64[3]", "refused"),
    ],
)
def test_what_either_format_can_give_both_give(both, name, text, expected):
    wanted = expected if isinstance(expected, str) else exactly({name: expected})
    assert [outcome(folder, name, text) for folder in both] == [wanted] * 2


def test_partition_folders_follow_the_same_rules(tmp_path):
    (folder := tmp_path / "day=1970-01-03" / "n=7").mkdir(parents=True)
    pq.write_table(pa.table({"a": [1]}), folder / "a.parquet")
    found = read(tmp_path, {"day": "int64", "n": "float32[1]"})
    assert exactly(found) == exactly({"day": np.array([2]), "n": np.array([[7]], "f4")})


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
