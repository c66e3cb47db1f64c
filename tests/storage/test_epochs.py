"""Whole epochs from stores that fail, that are read-only, and that are shared with worker processes."""

import gc

import pytest
from torch.utils.data import DataLoader

from shardstream import Files, ShardedIterableDataset, Shuffle, StoreError, StreamLoader
from tests.support.datasets import numbered
from tests.support.servers import MIXED

SIZES = [150, 10, 240]
SHUFFLE = Shuffle(buffer_bytes=2**20, block_bytes=2**15)

every_client = pytest.mark.parametrize("protocol", ["http", "s3", "gs"])


@pytest.fixture(scope="module", params=["tfrecord", "parquet"])
def folder(request, tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("dataset"), SIZES, request.param, filler_bytes=10_000)


def dataset(source, options=None):
    return ShardedIterableDataset(source, batch_size=16, shuffle=SHUFFLE, with_ids=True, storage_options=options)


def epoch(batches):
    return [{name: list(values) for name, values in batch.items()} for batch in batches]


@every_client
def test_an_epoch_is_the_same_with_a_fifth_of_requests_failing(folder, serve, protocol):
    server = serve(folder, protocol)
    server.fail_randomly(0.2, seed=1)
    clean = epoch(StreamLoader(dataset(folder)))
    assert sorted(int(number) for batch in clean for number in batch["n"]) == list(range(sum(SIZES)))
    assert epoch(StreamLoader(dataset(server.url, server.impatient))) == clean
    assert len({request.fault for request in server.log}) > len(MIXED) // 2


@pytest.mark.parametrize("protocol", ["s3", "gs"])
def test_loose_objects_are_the_same_with_a_fifth_of_requests_failing(tmp_path, serve, protocol):
    for number in range(150):
        (tmp_path / f"{number}.bin").write_bytes(b"%d," % number * number)
    server = serve(tmp_path, protocol, page_size=10)
    server.fail_randomly(0.2, seed=2)
    clean = epoch(StreamLoader(dataset(Files(tmp_path))))
    assert epoch(StreamLoader(dataset(Files(server.url), server.impatient))) == clean


def test_only_the_failed_range_is_fetched_again(folder, serve):
    server = serve(folder)

    def ranges_fetched():
        server.log.clear()
        batches = epoch(StreamLoader(dataset(server.url, server.options)))
        return batches, sorted((request.path, request.range) for request in server.log)

    clean, wanted = ranges_fetched()
    for fault in ("cut", 429, 503, "short"):
        server.inject(fault, path="part-00002")
    batches, fetched = ranges_fetched()
    failed = [(request.path, request.range) for request in server.log if request.fault]
    assert batches == clean
    assert len(failed) == 4 and fetched == sorted(wanted + failed)


def test_a_bit_flipped_on_the_way_is_fetched_again(folder, serve):
    server = serve(folder)
    opened = dataset(server.url, server.options)
    server.inject("none", times=6)
    server.inject("flip", times=2)
    assert epoch(StreamLoader(opened)) == epoch(StreamLoader(dataset(folder)))


def test_a_lasting_failure_names_the_object(folder, serve):
    server = serve(folder)
    server.inject(503, times=None, path="part-00001")
    with pytest.raises(StoreError, match=rf"{server.url}/.*part-00001"):
        epoch(StreamLoader(dataset(server.url, {**server.options, "max_attempts": 2})))


def collect_garbage(_worker):
    gc.collect()


@pytest.mark.parametrize(("protocol", "method"), [("http", "fork"), ("s3", "fork"), ("gs", "fork"), ("gs", "spawn")])
def test_the_parent_reads_before_and_after_its_workers_and_nobody_writes(tmp_path, serve, protocol, method):
    server = serve(numbered(tmp_path, SIZES), protocol, read_only=True)
    opened = dataset(server.url, {**server.options, "max_attempts": 1})
    before = [int(record["n"]) for record in opened]
    workers = DataLoader(
        opened, 16, num_workers=1 + (method == "fork"), multiprocessing_context=method, worker_init_fn=collect_garbage
    )
    assert sorted(number for batch in workers for number in batch["n"].tolist()) == list(range(sum(SIZES)))
    assert [int(record["n"]) for record in opened] == before
    assert {request.method for request in server.log} == {"GET"}
