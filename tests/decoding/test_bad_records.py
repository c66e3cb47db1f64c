"""`max_errors` replaces bad records, and changes nothing else."""

import random
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pytest

from shardstream import (
    DamagedError,
    Mix,
    ShardedDataset,
    ShardedIterableDataset,
    Shuffle,
    StreamLoader,
    TransformError,
    decode,
)
from tests.decoding.tables import LOADERS, plain, store
from tests.support.datasets import numbered

# `x` is `n`, but for a fraction where the decoder should fail.
COLUMNS = {"n": None, "x": decode.Stack(["x"], dtype="int64")}


def fail_on(bad, record):
    if record["n"] in bad:
        raise ValueError("no good")
    record["x"] += 1000  # in place, which a stand-in must not inherit
    return record | {"x": record["x"] - 1000}


def with_fractions(folder, count, bad, storage="pyarrow"):
    table = pa.table({"n": range(count), "x": [n + 0.5 * (n in bad) for n in range(count)]})
    return store(folder, storage, table, group_rows=8)


def rows_of(batches):
    found = []
    for batch in map(plain, batches):
        assert batch["__id__"] == batch["n"] == [x for (x,) in batch["x"]]
        found.append(list(zip(batch["n"], batch["__pad__"], strict=True)))
    return found


@pytest.mark.parametrize("seed", range(10))
def test_only_the_bad_records_change_through_resumes_on_other_topologies(tmp_path, seed):
    chance, count = random.Random(seed), 90
    undecodable, refused = set(chance.sample(range(count), 12)), set(chance.sample(range(count), 12 * (seed % 2)))
    storage = chance.choice(["pyarrow", "tfrecord"])
    clean = with_fractions(tmp_path / "clean", count, (), storage)
    dirty = with_fractions(tmp_path / "dirty", count, undecodable, storage)
    bad, shuffle = undecodable | refused, chance.choice([False, True, Shuffle(3000), Shuffle(3000, group_by="n")])
    sides = [
        (clean, {}),
        (dirty, {"max_errors": len(bad), "transform": partial(fail_on, refused) if refused else None}),
    ]
    states, seen = [None, None], []
    for steps in (2, 1, None):
        ranks, size, kind = chance.choice([1, 2, 4]), chance.choice([1, 3, 4]), chance.choice(list(LOADERS))
        workers, before = 2 * (ranks == 1 and seed < 4), list(states)
        for rank in range(ranks):
            found = []
            for side, (source, settings) in enumerate(sides):
                given = {"batch_size": size, "shuffle": shuffle, "rank": rank, "world_size": ranks} | settings
                data = ShardedIterableDataset(source, columns=COLUMNS, with_ids=True, **given)
                if before[side]:
                    data.load_state_dict(before[side])
                found.append(rows_of(islice(loader := LOADERS[kind](data, workers), steps)))
                states[side] = data.state_dict(steps=len(found[-1]))
            for wanted, batch in zip(*found, strict=True):
                for (n, pad), row in zip(wanted, batch, strict=True):
                    assert (row[0] not in bad and row[1]) if n in bad else row == (n, pad)
            real = [n for batch in found[0] for n, pad in batch if not pad]
            assert kind == "stock" or loader.stats()["replaced"] == len(bad.intersection(real))
            assert states[0]["stages"] == states[1]["stages"]
            seen += real
    assert sorted(seen) == list(range(count))


@pytest.mark.parametrize(("kind", "workers"), [("threads", 0), ("threads", 1), ("stock", 0), ("stock", 1)])
@pytest.mark.parametrize("max_errors", [0, 2])
def test_the_error_past_the_limit_comes_at_its_step_with_its_id(tmp_path, kind, workers, max_errors):
    source = with_fractions(tmp_path / "d", 40, {5, 9, 17})
    data = ShardedIterableDataset(source, batch_size=2, columns=COLUMNS, max_errors=max_errors)
    taken, fatal = [], 17 if max_errors else 5
    batches = iter(LOADERS[kind](data, workers))
    with pytest.raises(TransformError, match="max_errors") as raised:
        taken.extend(batches)
    if kind == "stock" and workers:
        batches._shutdown_workers()  # left to the garbage collector, this takes five seconds
    assert (raised.value.record_id, len(taken)) == (fatal, fatal // 2)


def test_each_worker_has_its_own_limit_in_each_pass_and_each_error_is_logged(tmp_path, caplog):
    data = ShardedIterableDataset(
        with_fractions(tmp_path / "d", 40, {3, 33}), batch_size=2, columns=COLUMNS, max_errors=1
    )
    with StreamLoader(data, num_workers=2, persistent_workers=True) as loader:
        assert len(list(loader)) == len(list(loader)) == 20 and loader.stats()["replaced"] == 4
    assert [TransformError(entry.message).record_id for entry in caplog.records] == [3, 33] * 2
    batches = iter(loader := StreamLoader(data))
    assert len(list(islice(batches, 2))) == 2
    loader.skip(1)  # which restarts the reading, but not the count
    with pytest.raises(TransformError, match="record 33"):
        list(batches)


def test_record_id_is_the_place_in_the_source_and_none_for_a_batch(tmp_path):
    clean, dirty = with_fractions(tmp_path / "a", 10, ()), with_fractions(tmp_path / "b", 10, {7})
    for read in (
        lambda: list(StreamLoader(ShardedIterableDataset(Mix({clean: 1, dirty: 1}), columns=COLUMNS))),
        lambda: ShardedDataset(dirty, columns=COLUMNS).__getitems__([9, 7, 2]),
        lambda: ShardedDataset(clean, transform=partial(fail_on, {7}))[7],
    ):
        with pytest.raises(TransformError) as raised:
            read()
        assert raised.value.record_id == 7
    with pytest.raises(TransformError) as raised:
        list(StreamLoader(ShardedIterableDataset(clean, max_errors=9), batch_transform=lambda batch: read()))
    assert raised.value.record_id is None


def test_what_is_never_replaced(tmp_path):
    source = numbered(tmp_path, [30], filler_bytes=100)

    def read(transform=None):
        return list(StreamLoader(ShardedIterableDataset(source, max_errors=1000, transform=transform)))

    with pytest.raises(TransformError, match="returned None"):
        read(lambda record: None if record["n"] == 3 else record)
    with pytest.raises(TransformError, match="No record can stand in for it, as 29 others fail too"):
        read(lambda record: 1 / 0)
    (shard,) = Path(source).glob("*.tfrecord")
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    with pytest.raises(DamagedError):
        read()
