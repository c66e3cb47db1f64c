"""Racing planners, attempts, committers and appends, on stores that honour create-only writes."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardstream import BuildError, ShardWriter, build
from shardstream.building import inputs, lease
from shardstream.storage import Store
from tests.building.helpers import manifest_of, numbers, read, strays


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(call) for call in calls]
    return [future.exception() or future.result() for future in futures]


def meet_at(monkeypatch, part, parties):
    """Hold each thread's first `create` of a path with `part` in it until all have got there."""
    barrier, create, seen = threading.Barrier(parties), Store.create, set()

    def meeting(self, path, data):
        if part in path and threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            barrier.wait(60)
        return create(self, path, data)

    monkeypatch.setattr(Store, "create", meeting)


def randomly(record):
    """Each attempt gives an input another number of copies, all with one tag."""
    copies, tag = random.randint(1, 3), random.getrandbits(60)
    return [{"n": record["n"], "copies": copies, "tag": tag}] * copies


def assert_each_input_once(columns, count):
    attempts = set(zip(columns["n"], columns["copies"], columns["tag"], strict=True))
    assert sorted(n for n, _, _ in attempts) == list(range(count))
    assert len(columns["n"]) == sum(copies for _, copies, _ in attempts)


@pytest.mark.parametrize("point", ["/plans/", "/receipts/", "/manifest-"])
def test_three_runs_that_meet_at_a_commit_point_publish_each_input_once(tmp_path, place, monkeypatch, point):
    source = numbers(tmp_path / "in.jsonl", 60)
    settings = {"transform": randomly, "workers": 1, "task_size": 200, "storage_options": place.options}
    meet_at(monkeypatch, point, 3)
    results = together(*[lambda: build(source, place.url, **settings)] * 3)
    assert [result.version for result in results] == [1, 1, 1]
    assert_each_input_once(read(place.url, place.options), 60)
    assert build(source, place.url, **settings).state == "unchanged"
    assert not strays(place.url, place.options)


def test_an_attempt_that_wakes_after_the_commit_changes_nothing(tmp_path, place, monkeypatch):
    source, asleep, wake = numbers(tmp_path / "in.jsonl", 60), threading.Event(), threading.Event()
    settings = {"transform": randomly, "workers": 1, "task_size": 200, "shard_size": 1000}
    settings["storage_options"] = place.options
    write, create, sleeper = Store.write, Store.create, []

    def writing(self, path):
        if not sleeper:
            sleeper.append(threading.get_ident())
            asleep.set()
            wake.wait(60)
        return write(self, path)

    def creating(self, path, data):
        if "/receipts/" in path and sleeper == [threading.get_ident()]:
            raise SystemExit  # dies with its shards written
        return create(self, path, data)

    monkeypatch.setattr(Store, "write", writing)
    monkeypatch.setattr(Store, "create", creating)
    with ThreadPoolExecutor(1) as pool:
        late = pool.submit(build, source, place.url, **settings)
        assert asleep.wait(60)
        build(source, place.url, **settings)
        before = read(place.url, place.options)
        wake.set()
        assert isinstance(late.exception(), SystemExit)
    assert strays(place.url, place.options)
    assert build(source, place.url, **settings).state == "unchanged"
    assert not strays(place.url, place.options)
    assert read(place.url, place.options) == before
    assert_each_input_once(before, 60)


def test_a_retried_write_that_had_gone_through_is_adopted(tmp_path, monkeypatch):
    create = Store.create
    monkeypatch.setattr(Store, "create", lambda self, path, data: create(self, path, data) and False)
    out = tmp_path / "out"
    build(numbers(tmp_path / "a.jsonl", 40), out, task_size=100)
    build(numbers(tmp_path / "b.jsonl", 10, first=40), out, append=True)
    with ShardWriter(out, append=True) as writer:
        writer.write({"n": 50})
    assert (manifest_of(out).version, read(out)["n"]) == (3, list(range(51)))


def test_of_two_planners_with_other_settings_one_is_refused(tmp_path, place, monkeypatch):
    source = numbers(tmp_path / "in.jsonl", 20)
    meet_at(monkeypatch, "/plans/", 2)
    results = together(
        lambda: build(source, place.url, "parquet", task_size=100, storage_options=place.options),
        lambda: build(source, place.url, "tfrecord", task_size=100, storage_options=place.options),
    )
    (refusal,) = [result for result in results if isinstance(result, BuildError)]
    assert "format was" in str(refusal)
    assert read(place.url, place.options)["n"] == list(range(20))


def test_concurrent_appends_all_arrive(tmp_path, place, monkeypatch):
    settings = {"task_size": "1MB", "storage_options": place.options}
    build(numbers(tmp_path / "0.jsonl", 10), place.url, **settings)
    sources = [numbers(tmp_path / f"{part}.jsonl", 10, first=10 * part) for part in (1, 2, 3)]
    meet_at(monkeypatch, "/manifest-", 4)
    calls = [lambda source=source: build(source, place.url, append=True, **settings) for source in sources]
    assert not [result for result in together(*calls, calls[0]) if isinstance(result, Exception)]
    assert manifest_of(place.url, place.options).version == 4
    assert sorted(read(place.url, place.options)["n"]) == list(range(40))


def test_a_superseded_append_cannot_publish_after_its_successor(tmp_path, monkeypatch):
    out, source = tmp_path / "out", numbers(tmp_path / "b.jsonl", 10, first=10)
    build(numbers(tmp_path / "a.jsonl", 10), out)
    create = Store.create

    def overtaken(self, path, data):
        if "/manifest-" in path:
            monkeypatch.undo()
            build(source, out, append=True, shard_size="1MB", restart=True)
        return create(self, path, data)

    monkeypatch.setattr(Store, "create", overtaken)
    with pytest.raises(BuildError, match="taken over"):
        build(source, out, append=True)
    assert read(out)["n"] == list(range(20))


def test_array_machines_that_start_at_once_list_the_source_once(tmp_path, place, monkeypatch):
    source, listings, plan_source = numbers(tmp_path / "in.jsonl", 90), [], inputs.plan_source
    monkeypatch.setattr(
        inputs, "plan_source", lambda *args, **kwargs: listings.append(1) or plan_source(*args, **kwargs)
    )
    settings = {"task_count": 4, "task_size": 100, "storage_options": place.options}
    results = together(
        *[lambda index=index: build(source, place.url, task_index=index, **settings) for index in range(4)]
    )
    assert "published" in [result.state for result in results]
    assert len(listings) == 1
    assert read(place.url, place.options)["n"] == list(range(90))


def test_a_planner_that_died_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.2)
    source, out = numbers(tmp_path / "in.jsonl", 20), tmp_path / "out"
    Store(out).create("_shardstream/work/0-1-00000000/lease/7", b"")
    stages = []
    for index in range(2):
        build(source, out, task_index=index, task_count=2, task_size=50, progress=lambda now: stages.append(now.stage))
    assert stages[0] == "waiting for the plan"
    assert read(out)["n"] == list(range(20))
    assert not strays(out)


@pytest.mark.parametrize("point", ["/plans/", "/manifest-000002"])
def test_a_loser_whose_temporary_file_the_winner_cleared_away_carries_on(tmp_path, monkeypatch, point):
    out, link, source = tmp_path / "out", os.link, numbers(tmp_path / "b.jsonl", 5, first=5)
    build(numbers(tmp_path / "a.jsonl", 5), out)

    def overtaken(temporary, path):
        if point in path:
            monkeypatch.undo()
            build(source if point == "/plans/" else [{"n": 10}], out, append=True)
            assert not os.path.exists(temporary)
        link(temporary, path)

    monkeypatch.setattr(os, "link", overtaken)
    build(source, out, append=True)
    assert sorted(read(out)["n"]) == list(range(10 if point == "/plans/" else 11))
