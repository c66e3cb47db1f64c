"""Fill, Stack, Hash, Jagged and Padded equal a plain reference, from every kind of file and under every loader."""

import random
import zlib
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

from shardstream import (
    Files,
    Mix,
    SchemaError,
    ShardedDataset,
    ShardedIterableDataset,
    Shuffle,
    StreamLoader,
    TransformError,
    UsageError,
    decode,
)
from shardstream.decode import hashing
from shardstream.training.outputs import map_tensors
from tests.decoding.tables import COLUMNS, LOADERS, SCHEMA, STORAGES, expected, plain, random_rows, store


def parquet(tmp_path, **columns):
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    return tmp_path / "a.parquet"


def only_batch(source, columns, output="torch", **settings):
    (batch,) = StreamLoader(
        ShardedIterableDataset(source, batch_size=10**5, columns=columns, **settings), output=output
    )
    return batch


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("seed", range(2))
def test_every_loader_gives_what_the_reference_does(tmp_path, storage, seed):
    chance = random.Random(f"{storage} {seed}")
    rows = random_rows(chance, 300)
    source = store(tmp_path / "data", storage, pa.Table.from_pylist(rows, SCHEMA))
    columns = dict(COLUMNS)
    if "in place" in storage:  # with no manifest, nothing says that a flat list was pairs, or that bytes were a float64
        del columns["boxes"]
        columns["double"] = "float64?"
    with_workers = chance.choice(list(LOADERS))
    for name, load in LOADERS.items():
        data = ShardedIterableDataset(
            source,
            batch_size=chance.choice([7, 64, 500]),
            shuffle=chance.choice([False, True, Shuffle(40_000)]),
            columns=columns,
            transform=chance.choice([None, dict]),
        )
        batches = list(map(plain, load(data, 2 * (name == with_workers))))
        assert sorted(n for batch in batches for n in batch["n"]) == list(range(300))
        for batch in batches:
            assert batch == expected([rows[n] for n in batch["n"]], columns), name
    records, picks = ShardedDataset(source, columns=columns), chance.choices(range(300), k=9)
    (batch,) = DataLoader(records, batch_sampler=[picks], collate_fn=records.collate)
    assert plain(batch) == expected([rows[n] for n in picks], columns)


def test_types_follow_the_columns_also_in_a_mix_and_in_a_batch_of_nulls(tmp_path):
    rows = [dict.fromkeys(SCHEMA.names) | {"n": 0}, *random_rows(random.Random(1), 40)[1:]]
    table = pa.Table.from_pylist(rows, SCHEMA)
    mix = Mix({store(tmp_path / storage, storage, table): 1 for storage in ("tfrecord", "pyarrow")})
    data = ShardedIterableDataset(mix, batch_size=1, columns=COLUMNS)
    types = {"n": "int64", "small": "int16", "flag": "bool", "dense": "float32", "word": "int64", "rare": "int64"}
    types |= {name: {"values": "int64", "offsets": "int64"} for name in ("words", "ids")}
    types |= {"tokens": {"values": "int32", "lengths": "int64"}, "boxes": {"values": "float32", "lengths": "int64"}}
    for batch in (*LOADERS["threads"](data), *LOADERS["stock"](data)):
        assert map_tensors(batch, lambda tensor: str(tensor.dtype).removeprefix("torch.")) == types
        assert plain(batch) == expected([rows[int(batch["n"])]], COLUMNS) and batch["boxes"]["values"].shape[2] == 2
    assert len({batch.schema for batch in LOADERS["arrow"](data)}) == 1


def test_a_dictionary_is_hashed_once_and_its_strings_are_shared(tmp_path, monkeypatch):
    words = [None if n % 11 == 0 else f"word {n % 50}" for n in range(20_000)]
    source, hashed, hash_slices = parquet(tmp_path, word=words), [], hashing.hash_slices
    monkeypatch.setattr(hashing, "hash_slices", lambda *given: hashed.append(len(given[1])) or hash_slices(*given))
    assert plain(only_batch(source, {"word": decode.Hash(97)})) == {
        "word": [zlib.crc32((word or "").encode()) % 97 for word in words]
    }
    assert hashed == [51]  # and the null
    found = only_batch(source, None)["word"]
    assert found == words and len(set(map(id, found))) == 51


def test_padded_and_jagged_apply_to_what_a_transform_returns(tmp_path):
    def tokenise(record):
        return {"ids": list(record["text"].encode()), "text": torch.ones(len(record["text"]), 2), "none": None}

    source = parquet(tmp_path, text=["ab", "", "c"])
    columns = {"text": decode.Padded(9), "ids": decode.Jagged(), "none": decode.Padded(length=1)}
    assert plain(only_batch(source, columns, transform=tokenise)) == {
        "ids": {"values": [97, 98, 99], "offsets": [0, 2, 2, 3]},
        "text": {"values": [[[1, 1]] * 2, [[9, 9]] * 2, [[1, 1], [9, 9]]], "lengths": [2, 0, 1]},
        "none": {"values": [[0]] * 3, "lengths": [0] * 3},
    }
    with pytest.raises(TransformError, match="'idz', which the transform did not return"):
        only_batch(source, {"text": None, "idz": decode.Jagged()}, transform=tokenise)
    with pytest.raises(TransformError, match="Return a dict with that key"):
        only_batch(source, {"text": decode.Padded()}, transform=lambda record: ([1], 0))
    with pytest.raises(TransformError, match="'text' holds a str"):
        only_batch(source, {"text": decode.Jagged()}, transform=dict)


def test_a_transform_decides_the_type_that_is_padded(tmp_path):
    source = parquet(tmp_path, x=pa.array([[1], []], pa.list_(pa.uint16())))
    padded = only_batch(source, {"x": decode.Padded(-100)}, transform=lambda record: {"x": record["x"].astype(int)})
    assert padded["x"]["values"].tolist() == [[1], [-100]]
    with pytest.raises(TransformError, match="both int64 and uint64"):
        only_batch(source, {"x": decode.Jagged()}, transform=lambda record: {"x": [2 ** (62 + len(record["x"]))]})


@pytest.mark.parametrize("storage", ["tfrecord", "duckdb"])
def test_decimals_stack_as_floats(tmp_path, storage):
    source = store(tmp_path / "d", storage, pa.table({"price": [Decimal("9.10"), None]}))
    assert only_batch(source, {"x": decode.Stack(["price"], -1, "float64")})["x"].tolist() == [[9.1], [-1]]
    with pytest.raises(UsageError, match="with a float dtype"):
        only_batch(source, {"x": decode.Stack(["price"], -1, "int64")})


def test_columns_that_hold_only_nulls_fixed_arrays_and_paths(tmp_path):
    vector = pa.array([[1, 2], None], pa.list_(pa.int8(), 2))
    source = parquet(tmp_path, a=pa.nulls(2), b=pa.nulls(2), c=[[], []], d=vector, e=vector, f=[["x", None], None])
    columns = {"a": decode.Fill(0.5), "b": decode.Hash(5), "c": decode.Jagged(), "d": decode.Fill(7)}
    assert plain(only_batch(source, columns | {"e": decode.Padded(), "f": decode.Hash(2**32)})) == {
        "a": [0.5, 0.5],
        "b": [0, 0],
        "c": {"values": [], "offsets": [0, 0, 0]},
        "d": [[1, 2], [7, 7]],
        "e": {"values": [[1, 2], [0, 0]], "lengths": [2, 0]},
        "f": {"values": [zlib.crc32(b"x"), 0], "offsets": [0, 2, 2]},
    }
    assert plain(only_batch(Files(tmp_path), {"path": decode.Hash(2**32)})) == {"path": [zlib.crc32(b"a.parquet")]}


@pytest.mark.parametrize(("values", "dtype"), [([1.0, 1e300], "float32"), ([1, 300], "int8"), ([1.0, 0.5], "int64")])
def test_stack_names_the_record_whose_number_does_not_fit(tmp_path, values, dtype):
    source, columns = parquet(tmp_path, x=values), {"all": decode.Stack(["x"], dtype=dtype)}
    with pytest.raises(TransformError, match=f"column 'x' holds .*, which {dtype} cannot hold") as raised:
        only_batch(source, columns)
    assert raised.value.record_id == 1 and only_batch(source, columns, max_errors=1)["all"].tolist() == [[1], [1]]


@pytest.mark.parametrize(
    ("lists", "words"), [([[1], [2, None]], "holds a null"), ([[[1]], [[1, 2]]], "only an array's")]
)
def test_lists_that_cannot_be_joined_are_an_error(tmp_path, lists, words):
    with pytest.raises(SchemaError, match=words):
        only_batch(parquet(tmp_path, x=lists), {"x": decode.Jagged()})


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        (lambda: {"text": decode.Fill(0)}, "'text' is string.* These fit it: decode.Hash.$"),
        (lambda: {"x": decode.Hash(5)}, "These fit it: decode.Fill, decode.Stack.$"),
        (lambda: {"ids": decode.Image(8)}, "These fit it: decode.Jagged, decode.Padded.$"),
        (lambda: {"day": decode.Padded()}, "No decoder fits it"),
        (lambda: {"all": decode.Stack(["x", "text"])}, "'text' is string, and decode.Stack takes"),
        (lambda: {"all": decode.Stack(["x", "y"])}, "no column 'y'. Choose from"),
        (lambda: {"all": decode.Stack(["x"])}, "may hold nulls.*fill=0"),
        (lambda: {"x": decode.Fill(float("nan"))}, "int64, which cannot hold nan"),
        (lambda: {"ids": decode.Padded(0.5)}, "cannot hold 0.5"),
        (lambda: {"ids": decode.Jagged}, r"Write decode.Jagged\("),
        (lambda: decode.Jagged(), "a dict from names to decoders"),
        (lambda: decode.Stack({"x", "y"}), "order differs between processes"),
        (lambda: decode.Image(8, scale=(0.5, 1)), "go with crop='random'"),
        (lambda: decode.Stack("x"), "a list of column names"),
        (lambda: decode.Stack(["x"], dtype="string"), "Name a type of number"),
        (lambda: decode.Fill("zero"), "must be a number"),
        (lambda: decode.Hash(0), "at least 1"),
        (lambda: decode.Hash(2**32 + 1), "Give fewer"),
        (lambda: decode.Padded(length=0), "at least 1"),
        (lambda: decode.Image((8, 8, 3)), r"a side or \(H, W\)"),
        (lambda: decode.Image(10**5), "past the limit"),
        (lambda: decode.Image(8, crop="centre"), "Choose from"),
        (lambda: decode.Image(8, mode="BGR"), "Choose from"),
        (lambda: decode.Image(8, resize=4), "at least 8"),
        (lambda: decode.Image(8, crop="random", resize=9), "goes with crop='center'"),
        (lambda: decode.Image(8, scale=(1, 0.5)), "its least and its most"),
    ],
)
def test_a_wrong_decoder_is_refused_when_the_dataset_is_made(tmp_path, columns, words):
    source = parquet(tmp_path, text=["a", "b"], x=[1, None], ids=[[1], []], day=np.zeros(2, "datetime64[D]"))
    with pytest.raises(UsageError, match=words):
        ShardedIterableDataset(source, columns=columns())
