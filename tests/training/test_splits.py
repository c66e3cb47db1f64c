"""Splits and lengths on real DataLoaders."""

import pickle
import warnings
from itertools import islice
from random import Random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import DataLoader

from shardstream import ShardedIterableDataset, Shuffle, UsageError
from tests.support.datasets import numbered
from tests.training.loading import add_noise, dataset, fast, numbers, real, stock

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def run_ranks(source, world_size, workers, loader=stock, **arguments):
    ranks = []
    for rank in range(world_size):
        made = loader(dataset(source, rank=rank, world_size=world_size, **arguments), workers)
        ranks.append(list(made))
        assert len(ranks[-1]) == len(made)
        assert all(len(batch["n"]) == made.batch_size for batch in ranks[-1][:-1])
        assert all(batch["n"].equal(batch["__id__"]) for batch in ranks[-1])
    return ranks


def all_real(ranks):
    return sorted(n for batches in ranks for n in real(batches))


def pads(ranks):
    return sum(int(batch["__pad__"].sum()) for batches in ranks for batch in batches)


@pytest.mark.parametrize(("world_size", "steps", "kept", "padded"), [(10, 12, 960, 0), (16, 7, 896, 8)])
def test_a_thousand_records_in_sixteen_files(thousand, world_size, steps, kept, padded):
    ranks = run_ranks(thousand, world_size, 2, shuffle=True, drop_last=True)
    assert {len(batches) for batches in ranks} == {steps}
    assert len(set(all_real(ranks))) == len(all_real(ranks)) == kept
    ranks = run_ranks(thousand, world_size, 2, shuffle=True)
    assert {len(batches) for batches in ranks} == {steps + 1}
    assert all_real(ranks) == list(range(1000)) and pads(ranks) == padded


def test_skewed_shards_split_evenly(tmp_path, format):
    ranks = run_ranks(numbered(tmp_path, [10, 10, 10, 1000], format), 4, 2, shuffle=True)
    assert {len(batches) for batches in ranks} == {33}
    assert all_real(ranks) == list(range(1030))


@pytest.mark.parametrize("shuffle", [False, True, Shuffle(8000)])
def test_skewed_row_groups_split_evenly(tmp_path, shuffle):
    with pq.ParquetWriter(tmp_path / "skewed.parquet", pa.schema([("n", pa.int64())])) as writer:
        for start, stop in [(0, 1), (1, 8), (8, 1008)]:
            writer.write_table(pa.table({"n": np.arange(start, stop)}))
    ranks = run_ranks(tmp_path, 4, 0, shuffle=shuffle)
    assert {len(batches) for batches in ranks} == {32}
    assert all_real(ranks) == list(range(1008))


@pytest.mark.parametrize("loader", [stock, fast])
@pytest.mark.parametrize(("records", "padded"), [(101, 3), (3, 1)])
def test_fewer_shards_or_records_than_consumers(tmp_path, loader, records, padded):
    ranks = run_ranks(numbered(tmp_path, [records]), 4, 2, loader, shuffle=True)
    assert all_real(ranks) == list(range(records)) and pads(ranks) == padded


def test_a_metric_that_ignores_pads_is_the_same_on_any_number_of_ranks(tmp_path):
    source = numbered(tmp_path, [1003])
    for world_size in (1, 3, 8):
        assert np.mean(all_real(run_ranks(source, world_size, 0))) == 501


def test_taking_exactly_len_batches_from_eight_workers_gives_every_id(tmp_path):
    loader = stock(dataset(numbered(tmp_path, [12_500] * 4), batch_size=384, shuffle=True), 8)
    assert sorted(real(islice(loader, len(loader)))) == list(range(50_000))


def test_the_table_holds_on_random_files(tmp_path, format):
    for seed in range(25):
        random = Random(seed)
        sizes = [random.choice([1, 2, 30, random.randint(1, 200)]) for _ in range(random.randint(1, 5))]
        compression = random.choice([None, "gzip"])
        source = numbered(tmp_path / str(seed), sizes, format, filler_bytes=200, compression=compression)
        world_size, even = random.randint(1, 5), random.random() < 0.5
        shuffle = random.choice([False, True, Shuffle(5000), Shuffle(60_000)])
        settings = {"batch_size": random.choice([1, 4, 16]), "shuffle": shuffle, "even": even, "seed": seed}
        ranks = run_ranks(source, world_size, 0, fast, **settings)
        assert all_real(ranks) == list(range(sum(sizes)))
        assert pads(ranks) == (-sum(sizes) % world_size if even else 0)
        assert [numbers(r) for r in ranks] == [numbers(r) for r in run_ranks(source, world_size, 0, stock, **settings)]


def test_no_workers_and_one_worker_agree(thousand):
    train = dataset(thousand, shuffle=Shuffle(50_000), rank=1, world_size=3)
    assert numbers(stock(train, 0)) == numbers(stock(train, 1)) == numbers(fast(train, 1))
    assert real(stock(dataset(thousand, rank=1, world_size=3), 1)) == list(range(334, 667))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_set_epoch_reaches_persistent_workers(hundred, method):
    train = dataset(hundred, shuffle=True)
    persistent = stock(train, 2, persistent_workers=True, multiprocessing_context=method)
    orders = []
    for epoch in range(3):
        train.set_epoch(epoch)
        orders.append(numbers(persistent))
        assert orders[-1] == numbers(stock(train, 2))
    assert orders[0] != orders[1] != orders[2] != orders[0]


@pytest.mark.parametrize("persistent", [False, True])
def test_one_pass_never_mixes_epochs(hundred, persistent):
    train = dataset(hundred, shuffle=True)
    loader = stock(train, 3, persistent_workers=persistent)
    for epoch in range(6):
        batches = iter(loader)
        train.set_epoch(epoch + 1)
        assert sorted(real(batches)) == list(range(101))


def test_replicas_of_a_data_rank_get_the_same_batches_and_seeds(hundred):
    def noise(rank, loader, workers, epoch=0):
        train = dataset(hundred, shuffle=True, transform=add_noise, rank=rank, world_size=2)
        train.set_epoch(epoch)
        return np.concatenate([batch["noise"] for batch in loader(train, workers)])

    assert np.array_equal(noise(0, stock, 2), noise(0, fast, 2))
    assert np.array_equal(noise(0, stock, 0), noise(0, fast, 0))
    draws = np.concatenate([noise(0, fast, 2), noise(1, fast, 2), noise(0, fast, 2, epoch=1)])
    assert len(np.unique(draws)) == draws.size


def test_the_rank_is_found_when_used_and_is_not_frozen_by_pickling(hundred, monkeypatch):
    train = dataset(hundred)
    assert len(train) == 101
    copy = pickle.loads(pickle.dumps(train))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(train) == 51 and real(stock(copy)) == list(range(51, 101))
    copy.set_epoch(4)
    assert train.epoch == 0


def test_several_workers_and_no_batch_size_earn_one_warning(hundred):
    def note_warnings(_):
        warnings.simplefilter("error")

    loader = DataLoader(ShardedIterableDataset(hundred), batch_size=8, num_workers=2, worker_init_fn=note_warnings)
    with pytest.raises(UserWarning, match="batch_size"):
        list(loader)
    assert sorted(n for batch in numbers(loader) for n in batch) == list(range(101))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"drop_last": True, "even": False}, "Choose one"),
        ({"drop_last": True, "batch_size": 64, "rank": 0, "world_size": 2}, "leaves no batch"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"rank": 2, "world_size": 2}, "count from 0"),
        ({"rank": 1}, "go together"),
        ({"shuffle": 1000}, "shuffle must be"),
        ({"seed": None}, "seed must be"),
        ({"columns": "n"}, "list of names"),
        ({"columns": ["m"]}, "no column 'm'"),
    ],
)
def test_arguments_that_cannot_work_say_why(hundred, arguments, message):
    with pytest.raises(UsageError, match=message):
        dataset(hundred, **arguments)


def test_drop_last_raises_when_the_ranks_found_later_leave_no_batch(hundred, monkeypatch):
    train = dataset(hundred, batch_size=64, drop_last=True)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for use in (len, iter, lambda train: iter(fast(train))):
        with pytest.raises(UsageError, match="leaves no batch"):
            use(train)
