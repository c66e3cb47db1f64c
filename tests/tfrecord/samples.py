"""Four records with a column of every type. The golden shard holds them too, so they never change."""

from decimal import Decimal

import numpy as np
import pyarrow as pa

from shardstream.columns.schema import Column, parse_column

NAN, INF = float("nan"), float("inf")
_STRUCT = pa.struct(
    [("b", pa.binary()), ("f", pa.float32()), ("t", pa.list_(pa.timestamp("ns"))), ("d", pa.decimal128(5, 2))]
)

_TYPED = {
    "bool": [True, False, True, False],
    "int8": [-128, 127, 0, 1],
    "uint8": [255, 0, 128, 1],
    "int32": [-(2**31), 2**31 - 1, 0, 300],
    "uint32": [2**32 - 1, 0, 2**31, 300],
    "int64": [-(2**63), 2**63 - 1, 2**56 - 1, 2**56],
    "uint64": [2**64 - 1, 2**63, 0, 5],
    "int64?": [2**53 + 1, None, -1, None],
    "bool?": [None, True, False, None],
    "float16": np.array([0.1, -0.0, 65504, INF], np.float16),
    "float32": [0.1, NAN, -INF, 1e-45],
    "float64": [0.1, NAN, -0.0, 5e-324],
    "float64?": [None, 0.1, None, 1e300],
    "string": ["", "é\0", "<b>", "x" * 200],
    "string?": [None, "", "a", None],
    "bytes": [b"", b"\0\0", b"\xff", b"y" * 20_000],
    "timestamp[ns, tz=UTC]": [0, 2**62, -1, 5],
    "date32?": [2932896, None, -1, 0],
    "time32[ms]": [0, 1, 2, 86_399_999],
    "duration[us][?]": [[], [1], [-2, 3], [4]],
    "decimal(20, 3)?": [Decimal("12345678901234567.890"), None, Decimal("-0.001"), Decimal(0)],
    "decimal(5, 2)[2]": [[Decimal("1.50"), Decimal(2)]] * 4,
    "int32[40]": [
        list(range(start, start + 40 * step, step)) for start, step in [(0, 1), (-5, 9), (9, 1200), (1, 2**25)]
    ],
    "int16[?]?": [[], None, [-3] * 30, list(range(0, 30_000, 500))],
    "bool[3]": [[True, False, True]] * 4,
    "float32[2]?": [[1, 2], None, [NAN, 4], [5, 6]],
    "float64[?]": [[], [0.1], [0.2, 0.3], []],
    "uint8[2,3]": [[[1, 2, 3], [4, 5, 255]]] * 4,
    "uint8[?,?,1]?": [[[[1], [2]]], None, [[[3]], [[4]], [[5]]], [[], []]],
    "float32[?,2]": [[], [[1, 2]], [[3, 4], [5, 6]], []],
    "int64[0]": [[]] * 4,
    "string[?]?": [[], None, [""], ["a", "", "é"]],
    "bytes[?,2]": [[[b"a", b"\0"]], [], [[b"", b""], [b"c", b"d"]], []],
    "null?": [None] * 4,
    "null[?]?": [[], None, [], []],
}
_OTHERS = [
    (Column("raw", pa.int32(), (3,), encoding="raw"), [[1, -2, 3]] * 4),
    (Column("raw bools", pa.bool_(), (None,), True, "raw"), [[True], None, [], [False, True]]),
    (Column("jagged", pa.list_(pa.list_(pa.int64())), nullable=True), [[[1], [], None], None, [], [[2**63 - 1, None]]]),
    (Column("map", pa.map_(pa.int32(), pa.string())), [[(1, "a"), (2, None)], [], [(3, "é")], []]),
    (
        Column("struct", _STRUCT, nullable=True),
        [{"b": b"\xff", "f": NAN, "t": [1, None], "d": Decimal("1.10")}, None, {}, {"f": 0.1, "t": []}],
    ),
]

SCHEMA = (*(parse_column(text, text) for text in _TYPED), *(column for column, _ in _OTHERS))
VALUES = _TYPED | {column.name: values for column, values in _OTHERS}
