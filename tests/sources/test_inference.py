import datetime as dt
import json
import pickle
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from shardstream.building.inference import Converter, RecordError, parse_schema, reconcile
from shardstream.columns.schema import arrow_schema
from shardstream.errors import SchemaError, UsageError


def place(row):
    return f"input {row}"


def convert(values, declared=None, raw=False):
    converter = Converter(declared and parse_schema({"x": declared}), raw_arrays=raw)
    batch = converter.from_records([{"x": value} for value in values], place)
    assert batch.schema == arrow_schema(converter.schema)
    batch.validate(full=True)
    return converter.schema[0].type_text, batch.column(0).to_pylist()


class Tensor:
    def detach(self):
        return self

    def cpu(self):
        return self

    def __array__(self, dtype=None, copy=None):
        return np.arange(2, dtype=np.int16)


SAME = object()
GRID = np.arange(6, dtype=">i4").reshape(2, 3)
NOON = dt.datetime(2024, 1, 31, 12, tzinfo=dt.timezone(dt.timedelta(hours=2)))


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        ([1, -(2**63)], "int64", SAME),
        ([1, 2**64 - 1], "uint64", SAME),
        ([2**60 + 1, None], "int64?", SAME),
        ([np.uint8(1), np.int8(-1)], "int16", [1, -1]),
        ([np.uint64(2**63), 1], "uint64", [2**63, 1]),
        ([np.float16(0.5), None], "float16?", [0.5, None]),
        ([np.float32(0.5), 0.1], "float64", [0.5, 0.1]),
        ([1, 0.5], "float64", SAME),
        ([True, np.False_], "bool", [True, False]),
        (["a\0", np.str_("b\0c")], "string", ["a\0", "b\0c"]),
        (
            [b"a\0\0", bytearray(b"\0"), memoryview(b"abc")[::2], np.bytes_(b"\0a")],
            "bytes",
            [b"a\0\0", b"\0", b"ac", b"\0a"],
        ),
        ([GRID, GRID], "int32[2,3]", [GRID.tolist()] * 2),
        ([GRID.T, None, GRID.T[::2]], "int32[?,2]?", [GRID.T.tolist(), None, GRID.T[::2].tolist()]),
        ([np.array(3, np.uint8), np.uint8(4)], "uint8", [3, 4]),
        ([np.zeros((0, 4), np.float32), np.ones((1, 4), np.float32)], "float32[?,4]", [[], [[1.0] * 4]]),
        ([np.array([True]), np.array([False])], "bool[1]", [[True], [False]]),
        ([np.array(["a", "bc"])], "string[2]", [["a", "bc"]]),
        ([np.ones(1, np.int8), np.ones(1, np.int32), [5]], "int64[1]", [[1], [1], [5]]),
        ([np.ma.array([1, 2], mask=[0, 1])], "list<item: int64>", [[1, None]]),
        ([pa.array([2**60 + 1, None])], "list<item: int64>", [[2**60 + 1, None]]),
        ([Tensor()], "int16[2]", [[0, 1]]),
        ([Image.new("RGB", (2, 1), (1, 2, 3))], "uint8[1,2,3]", [[[[1, 2, 3]] * 2]]),
        ([[1, 2], [3, 4]], "int64[2]", SAME),
        ([[], [[1.5, 2]]], "float64[?,2]", SAME),
        ([[[1], [2]], [[1, 2]]], "int64[?,?]", SAME),
        ([[[1], [2, 3]]], "list<item: list<item: int64>>", SAME),
        ([[1, None]], "list<item: int64>", SAME),
        (
            [{"a": 1}, None, {"b": "x"}],
            "struct<a: int64, b: string>?",
            [{"a": 1, "b": None}, None, {"a": None, "b": "x"}],
        ),
        ([{1: "a"}, {}], "map<int64, string>", [[(1, "a")], []]),
        ([dt.date(2024, 1, 31)], "date32[day]", SAME),
        ([dt.datetime(9999, 12, 31, 1, 2, 3, 4), None], "timestamp[us]?", SAME),
        ([NOON], "timestamp[us, tz=UTC]", SAME),
        ([np.datetime64("2024-01-31")], "date32[day]", [dt.date(2024, 1, 31)]),
        ([dt.timedelta(seconds=1.5)], "duration[us]", SAME),
        ([Decimal("1.25"), Decimal("-7")], "decimal128(38, 18)", SAME),
        ([None], "null?", SAME),
    ],
)
def test_values_keep_their_type_and_content(values, kind, expected):
    assert convert(values) == (kind, values if expected is SAME else expected)


def deep(levels):
    value = 1
    for _ in range(levels):
        value = [value]
    return value


def looped():
    value = {}
    value["self"] = value
    return value


@pytest.mark.parametrize(
    ("good", "bad", "cause"),
    [
        (1, 2**64, "no 64-bit integer"),
        (1, 10**5000, "no 64-bit integer"),
        (-1, 2**63, "both -1 and"),
        (0.5, 2**53 + 1, "cannot hold exactly"),
        (1, True, "mixes number"),
        ("a", b"a", "mixes text"),
        ("a", "\ud800", "lone surrogate"),
        ([1], 1, "mixes list"),
        (1, object(), "of type object"),
        (1, {1}, "of type set"),
        (1, 1j, "of type complex"),
        (np.ones(1), np.ones(1, complex), "array of complex128"),
        (None, deep(40), "nested more than 32"),
        (None, looped(), "nested more than 32"),
        (dt.date.max, dt.datetime.max, "mixes date"),
        (NOON, dt.datetime.max, "time zone"),
        (None, np.timedelta64(1, "M"), "months or years"),
        (None, np.datetime64(10**12, "D"), "millions of years"),
        (Decimal(1), Decimal("NaN"), "not finite"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_a_bad_value_names_its_input_and_changes_nothing(good, bad, cause):
    converter = Converter(None, raw_arrays=False)
    converter.from_records([{"y": 1}], place)
    before = converter.state()
    with pytest.raises(RecordError, match=f"^input 5: column 'x' .*{cause}") as caught:
        converter.from_records([{"x": value} for value in [good] * 5 + [bad, good, bad]], place)
    assert pickle.loads(pickle.dumps(caught.value)).row == 5
    assert converter.state() == before


@pytest.mark.parametrize(
    ("record", "cause"),
    [((1, 2), "must be a dict"), ({1: 2}, "cannot name"), ({"__id__": 1}, "reserved"), ({"\udc80": 1}, "surrogate")],
)
def test_bad_records_and_names(record, cause):
    with pytest.raises(RecordError, match=f"input 1: .*{cause}"):
        Converter(None, raw_arrays=False).from_records([{"a": 1}, record], place)


@pytest.mark.parametrize(
    ("declared", "values", "expected"),
    [
        ("uint8", [255, 3.0], [255, 3]),
        ("int64", [2**60 + 1, 3.0], [2**60 + 1, 3]),
        ("float32", [0.1, 1, float("inf")], [float(np.float32(0.1)), 1.0, float("inf")]),
        ("int16[2,?]", [[[1], [2]], np.zeros((2, 0))], [[[1], [2]], [[], []]]),
        ("float32[?,4]", [[]], [[]]),
        ("string?", [None], [None]),
        ("decimal(5,2)", [Decimal("1.5"), Decimal(2)], [Decimal("1.50"), Decimal(2)]),
        ("date32[day]", ["2024-01-31"], [dt.date(2024, 1, 31)]),
        (pa.map_(pa.string(), pa.int8()), [{"a": 1}, {}], [[("a", 1)], []]),
        (pa.struct([("a", pa.int8()), ("b", pa.string())]), [{"a": 1}], [{"a": 1, "b": None}]),
    ],
)
def test_declared_types_are_applied(declared, values, expected):
    assert convert(values, declared) == (parse_schema({"x": declared})[0].type_text, expected)


@pytest.mark.parametrize(
    ("declared", "good", "bad", "found"),
    [
        ("uint8", 1, 256, "holds 256"),
        ("uint64", 1, -1, "holds -1"),
        ("int64", 1, 2**63, "holds 9223372036854775808"),
        ("int64", 1.0, 2.0**63, "holds 9.22"),
        ("int32", 1, 1.5, "holds 1.5"),
        ("int32", 1.0, float("nan"), "holds nan"),
        ("float64", 1, 2**53 + 1, "holds 9007199254740993"),
        ("float16", 1.0, 1e6, "holds 1000000"),
        ("int32", 1, None, "null or missing"),
        ("int32?", None, "7", r"holds '7' \(string\)"),
        ("int32?", None, True, r"holds True \(bool\)"),
        ("int32[2]", [1, 2], [1, 2, 3], r"holds int64\[3\]"),
        ("int32[?,?]", [[1]], [[1], [1, 2]], "jagged"),
        ("int32[?]", [1], [1, None], "null items"),
        ("int32[2]?", None, 1, "holds int64"),
        ("decimal(5,2)", Decimal(1), Decimal("0.001"), "holds Decimal"),
    ],
)
def test_declared_types_are_enforced(declared, good, bad, found):
    with pytest.raises(SchemaError, match=f"input 2: column 'x' is declared .*{found}"):
        convert([good, good, bad, good], declared)


def test_a_whole_schema_refuses_other_columns_and_a_partial_one_infers_them():
    records = [{"b": "x", "a": 1}]
    with pytest.raises(SchemaError, match="'b' is not in the declared schema"):
        Converter(parse_schema("a:int8"), raw_arrays=False).from_records(records, place)
    with pytest.raises(SchemaError, match="'c' is declared int8, but is null or missing"):
        Converter(parse_schema("c:int8,..."), raw_arrays=False).from_records(records, place)
    converter = Converter(parse_schema({"a": "int8", ...: ...}), raw_arrays=False)
    converter.from_records(records, place)
    assert [(column.name, column.type_text) for column in converter.schema] == [("b", "string"), ("a", "int8")]


def test_schema_spellings(tmp_path):
    text = "a: int64, image/shape:float32[?,4]?, t:timestamp[us, tz=+02:00], d:decimal(9, 2)"
    schema = parse_schema(text)
    assert [c.type_text for c in schema] == ["int64", "float32[?,4]?", "timestamp[us, tz=+02:00]", "decimal128(9, 2)"]
    (tmp_path / "s.json").write_text(json.dumps({column.name: column.type_text for column in schema}))
    assert parse_schema(str(tmp_path / "s.json")) == parse_schema(tmp_path / "s.json") == parse_schema(schema) == schema
    assert parse_schema(pa.schema({"a": pa.list_(pa.int8(), 3)})) == parse_schema("a:int8[3]")
    assert parse_schema({"a": np.float32, "b": int}) == parse_schema("a:float32,b:int64")
    for wrong in ("", "a", "a:integer", "a:int8,a:int8", "__pad__:bool", "missing.json", 7):
        with pytest.raises(UsageError):
            parse_schema(wrong)


def test_arrow_input_is_not_copied_and_loses_only_its_layout():
    tensors = np.arange(12, dtype=np.int8).reshape(2, 2, 3)
    batch = pa.record_batch(
        {
            "n": pa.array([1, 2]),
            "tokens": pa.array([[1], [2, 3]]),
            "coded": pa.array(["a", None], pa.large_string()).dictionary_encode(),
            "fixed": pa.array([[1, 2], None], pa.list_(pa.int8(), 2)),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
            "map": pa.array([[("k", 1)], None], pa.map_(pa.large_string(), pa.int8())),
        }
    )
    converter = Converter(None, raw_arrays=True)
    result = converter.from_arrow(batch, place)
    kinds = ["int64", "int64[?]", "string?", "int8[2]?", "int8[2,3]", "map<string, int8>?"]
    assert [column.type_text for column in converter.schema] == kinds
    assert [column.name for column in converter.schema if column.encoding == "raw"] == ["tokens", "fixed", "tensor"]
    assert result.to_pydict() == batch.to_pydict() | {"tensor": tensors.tolist()}
    for name in ("n", "tokens"):
        assert result[name].buffers()[-1].address == batch[name].buffers()[-1].address
    assert converter.from_arrow(batch.slice(1), place).to_pylist() == result.to_pylist()[1:]


def state_of(*values, raw=False):
    converter = Converter(None, raw_arrays=raw)
    converter.from_records([{"x": value} for value in values], place)
    return json.loads(json.dumps(converter.state()))


def test_tasks_join_only_without_loss():
    idle = Converter(None, raw_arrays=False).state()
    assert reconcile([idle, state_of(1), state_of(0.5)])[0].type_text == "float64"
    assert reconcile([state_of(1), state_of(2**63)])[0].type_text == "uint64"
    assert reconcile([state_of({"a": 1, "id": 2**60}), state_of({"a": 0.5})])[0].dtype.field("id").type == pa.int64()
    for states in (
        [state_of(2**53 + 1), state_of(0.5)],
        [state_of(0.5), state_of(1), state_of(2**53 + 1)],
        [state_of(-1), state_of(2**63)],
        [state_of(1), state_of(True)],
        [state_of([1], raw=True), state_of([0.5], raw=True)],
    ):
        with pytest.raises(SchemaError, match="column 'x' is"):
            reconcile(states)
    with pytest.raises(
        SchemaError, match=r"int64\? in earlier records \(input 1\) and string\? in later ones \(input 2\)"
    ):
        reconcile([state_of(None), state_of(None, 1), state_of(None, None, "a")])
    assert reconcile([state_of(1)], parse_schema("x:float64"))[0].type_text == "float64"
    with pytest.raises(SchemaError, match="exactly"):
        reconcile([state_of(0.5)], parse_schema("x:int64"))


FAMILIES = [
    [1, -5, 0.5, None],
    [0, 7, 2**63, None],
    [[], [1], [2, 3], [0.5], None, [None]],
    [[], [[1, 2]], [[1, 2], [3, 4]], [[]], [[1], [2, 3]], None],
    [{}, {"a": 1}, {"a": 0.5}, {"b": []}, {"b": ["x"]}, None],
]


def test_the_schema_and_values_do_not_depend_on_the_cut():
    chance = random.Random(1)
    for _ in range(150):
        values = chance.choices(chance.choice(FAMILIES), k=chance.randint(2, 5))
        converter = Converter(None, raw_arrays=False)
        parts = [converter.from_records([{"x": value}], place) for value in values]
        joined = [value for part in parts for value in converter.conform(part)["x"].to_pylist()]
        assert (converter.schema[0].type_text, joined) == convert(values), values
        assert reconcile(map(state_of, values)) == converter.schema, values
