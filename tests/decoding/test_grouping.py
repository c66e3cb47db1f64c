"""`Shuffle(group_by=...)` pads little, and keeps the splits and both kinds of resume."""

import json
import random
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

from shardstream import CheckpointError, Mix, ShardedIterableDataset, Shuffle, StreamLoader, UsageError, decode
from shardstream.order.settings import OrderSettings, Position
from tests.decoding.tables import LOADERS, STORAGES, plain, store
from tests.inspection.commands import as_json
from tests.order.layouts import all_batches, extent, random_extents, random_topology, real_ids

LENGTHS = np.random.default_rng(0).lognormal(3, 1, 3200).astype(int)


def documents(count):
    lengths = LENGTHS[:count].tolist()
    tokens = [[n] * length if length else None for n, length in enumerate(lengths)]
    return pa.table({"tokens": tokens, "text": ["x" * length for length in lengths], "length": lengths})


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return store(tmp_path_factory.mktemp("documents") / "data", "pyarrow", documents(3200))


def dataset(source, group_by="tokens", buffer="256MB", **settings):
    settings = {"batch_size": 16, "with_ids": True, "columns": {"tokens": decode.Padded()}} | settings
    return ShardedIterableDataset(source, shuffle=Shuffle(buffer, group_by=group_by), **settings)


def ids(batches):
    return [batch["__id__"].tolist() for batch in batches]


def padding(batches):
    return 1 - sum(LENGTHS[batch].sum() for batch in batches) / sum(LENGTHS[b].max() * len(b) for b in batches)


@pytest.mark.parametrize("seed", range(150))
def test_the_order_gives_every_draw_once_through_any_chain_of_topologies(seed):
    chance = random.Random(seed)
    layouts, drop_last = random_extents(chance, mixed=seed % 3 == 0), seed % 4 == 0
    shuffle = Shuffle(chance.choice([4000, 40_000, 2**28]), group_by="x")
    settings = OrderSettings(shuffle, seed, drop_last, drop_last or chance.random() < 0.7)
    position, seen = Position().on(random_topology(chance)), []
    # The draws of the epoch follow from its first topology, whether it is grouped or not.
    ungrouped = OrderSettings(Shuffle(shuffle.buffer_bytes), seed)
    draws = Counter(id for rank in all_batches(layouts, ungrouped, position) for id in real_ids(rank))
    for last in (False, False, True):
        ranks = all_batches(layouts, settings, position)
        if not drop_last:
            assert Counter(seen + [id for rank in ranks for id in real_ids(rank)]) == draws
        assert len(set(map(len, ranks))) == 1 or not settings.even
        if last or not (steps := chance.randint(min(1, len(ranks[0])), len(ranks[0]))):
            break
        assert all_batches(layouts, settings, position.after(steps)) == [rank[steps:] for rank in ranks]
        seen += [id for rank in ranks for id in real_ids(rank[:steps])]
        position = position.after(steps).on(random_topology(chance))
    seen += [id for rank in ranks for id in real_ids(rank)]
    assert len(layouts) > 1 or len(set(seen)) == len(seen)


def test_little_is_padded_also_after_a_resume_and_batches_come_in_random_order(source):
    loader = StreamLoader(dataset(source))
    first, second = ids(loader), ids(loader)
    assert padding(ids(StreamLoader(dataset(source, None)))) > 0.65 and padding(first) < 0.1
    assert abs(np.corrcoef([LENGTHS[batch].max() for batch in first], range(200))[0, 1]) < 0.2
    assert not set(map(frozenset, first)) & set(map(frozenset, second))
    seen, rest = ids(islice(loader, 13)), []
    for rank in range(2):
        resumed = dataset(source, batch_size=10, rank=rank, world_size=2)
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        rest += ids(StreamLoader(resumed))
    assert padding(rest) < 0.1 and sorted(id for batch in seen + rest for id in batch) == list(range(3200))


def test_what_drop_last_leaves_out_is_of_any_length(source):
    loader = StreamLoader(dataset(source, batch_size=1100, drop_last=True, columns=[]))
    dropped = np.setdiff1d(np.arange(3200), ids(loader))
    assert len(dropped) == 1000 and abs(np.median(LENGTHS[dropped]) - np.median(LENGTHS)) <= 3


@pytest.mark.parametrize("storage", STORAGES)
def test_the_order_is_the_same_for_any_columns_loader_and_kind_of_length(tmp_path, storage):
    source = store(tmp_path / "d", storage, documents(300))
    grouped = {"buffer": 60_000, "batch_size": 4}
    batches = list(map(plain, StreamLoader(dataset(source, **grouped))))
    order = [batch["__id__"] for batch in batches]
    assert padding(order) < 0.8 * padding(ids(StreamLoader(dataset(source, None, **grouped))))
    for batch in batches:
        width = max(batch["tokens"]["lengths"])
        assert batch["tokens"]["values"] == [[n] * LENGTHS[n] + [0] * (width - LENGTHS[n]) for n in batch["__id__"]]
    for column, load in zip(("tokens", "text", "length", "text"), LOADERS.values(), strict=True):
        found = list(map(plain, load(dataset(source, column, columns=["length"], **grouped))))
        assert [batch["__id__"] for batch in found] == order and list(found[0]) == ["length", "__id__", "__pad__"]


def test_a_mix_with_workers_resumes_the_same_batches(tmp_path):
    mix = Mix({store(tmp_path / kind, kind, documents(200)): 1 for kind in ("tfrecord", "duckdb")})
    whole = list(map(plain, StreamLoader(dataset(mix, buffer=200_000), num_workers=2)))
    pairs = [pair for batch in whole for pair in zip(batch["__source__"], batch["__id__"], strict=True)]
    assert len(set(pairs)) == 400 and all(b["tokens"]["lengths"] == LENGTHS[b["__id__"]].tolist() for b in whole)
    loader = StreamLoader(dataset(mix, buffer=200_000), num_workers=2)
    loader.skip(7)
    assert list(map(plain, loader)) == whole[7:]


def test_the_checkpoint_names_the_column_and_inspect_follows_it(source, tmp_path):
    batches = iter(loader := StreamLoader(dataset(source)))
    state = next(batches) and loader.state_dict()
    for saved, other in ((state, "text"), (state, None), (StreamLoader(dataset(source, None)).state_dict(), "text")):
        with pytest.raises(CheckpointError, match=f"group_by is {saved.get('group_by')!r}, but .* is {other!r}"):
            dataset(source, other).load_state_dict(saved)
    (tmp_path / "state.json").write_text(json.dumps(state))
    flags = ["--shuffle", "--group-by", "tokens", "--batch-size", 16, "--step", 1]
    wanted = next(batches)["__id__"].tolist()
    for given in (flags, ["--checkpoint", tmp_path / "state.json", "--step", 0]):
        assert [
            record["id"] for record in as_json("inspect", source, *given)["step"]["batches"][0]["records"]
        ] == wanted


def test_grouping_needs_a_batch_size(source):
    with pytest.raises(UsageError, match="batch_size"):
        dataset(source, batch_size=None)


def test_the_grouped_order_never_changes():
    layouts, settings = [extent((900, 7, 100))], OrderSettings(Shuffle(100_000, group_by="x"), 3)
    position = Position.from_json({"epoch": 1, "stages": [[1, 1, 2, 9], [2, 1, 3, 5]]})
    assert real_ids(all_batches(layouts, settings, position)[1][:3]) == [134, 281, 387, 88, 141, 247, 395, 236, 648]


@pytest.mark.parametrize(
    ("column", "columns", "words"),
    [
        ("nothing", None, "no column 'nothing'"),
        ("pair", None, "no lengths to group by"),
        ("raw", {"raw": "int8"}, "other"),
    ],
)
def test_a_column_without_lengths_is_refused(tmp_path, column, columns, words):
    table = pa.table({"pair": pa.array([[1, 2]], pa.list_(pa.int8(), 2)), "raw": [b"a"]})
    with pytest.raises(UsageError, match=words):
        dataset(store(tmp_path / "d", "pyarrow", table), column, columns=columns)
