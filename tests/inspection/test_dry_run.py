"""The dry run against real runs, with requests and bytes counted at the server."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardstream import Files, ShardedIterableDataset, Shuffle, StreamLoader
from shardstream.columns.schema import Column
from shardstream.manifest import Manifest, Segment, Shard, encode_manifest, manifest_path
from shardstream.tools.inspection import dryrun
from tests.inspection.commands import as_json, option_flags, text
from tests.support.datasets import numbered

SIZES = [200, 1, 500, 302]
RUNS = {
    "padded": {"world_size": 4, "workers": 0, "batch_size": 32},
    "dropped": {"world_size": 2, "workers": 2, "batch_size": 50, "shuffle": True, "drop_last": True, "seed": 7},
    "uneven": {"world_size": 2, "workers": 0, "batch_size": 501, "even": False, "shuffle": True, "epoch": 3},
    "windows": {"world_size": 2, "workers": 0, "batch_size": 64, "shuffle": True, "buffer_bytes": 150_000},
}


def flags(run):
    words = {name.replace("_", "-"): value for name, value in run.items()}
    return [{True: f"--{k}", False: f"--no-{k}"}[v] if isinstance(v, bool) else f"--{k}={v}" for k, v in words.items()]


def loaders(source, options, *, world_size, workers, epoch=0, buffer_bytes=None, **arguments):
    if buffer_bytes:
        arguments["shuffle"] = Shuffle(buffer_bytes)
    for rank in range(world_size):
        dataset = ShardedIterableDataset(
            source, rank=rank, world_size=world_size, with_ids=True, storage_options=options, **arguments
        )
        dataset.set_epoch(epoch)
        yield StreamLoader(dataset, num_workers=workers)


def drain(loader):
    return [list(zip(batch["__id__"].tolist(), batch["__pad__"].tolist(), strict=True)) for batch in loader]


def named(step):
    return [[(draw["id"], draw["pad"]) for draw in batch["records"]] for batch in step["batches"]]


def compare(server, run, *, files=False, slack=0.03):
    """Check the dry run against a real one, and return it with the real batches of each rank."""
    predicted = as_json("inspect", server.url, *["--files"] * files, *flags(run), *option_flags(server.options))
    dry, opened = predicted["dry_run"], list(loaders(Files(server.url) if files else server.url, server.options, **run))
    server.log.clear()
    ranks = [drain(loader) for loader in opened]
    draws = [draw for batches in ranks for batch in batches for draw in batch]
    assert (dry["min_steps"], dry["steps"]) == (min(map(len, ranks)), max(map(len, ranks)))
    assert (dry["records"], dry["last_batch"]) == (len(draws), len(ranks[0][-1]))
    assert dry["padded"] == sum(pad for _, pad in draws)
    assert dry["dropped"] == predicted["records"] - len({id for id, _ in draws})
    assert dry["requests"] == pytest.approx(len(server.log), rel=slack * ("requests" in dry["estimates"]))
    assert dry["bytes"] == pytest.approx(server.bytes_sent, rel=slack)
    return dry, ranks


@pytest.mark.parametrize("format", ["tfrecord", "parquet"])
@pytest.mark.parametrize("name", RUNS)
def test_figures_and_steps_equal_a_real_runs(tmp_path, serve, format, name):
    numbered(tmp_path, SIZES, format, filler_bytes=300)
    dry, ranks = compare(serve(tmp_path), RUNS[name])
    assert dry["estimates"] == ["bytes", "memory_bytes"]
    for step in {0, 1, dry["steps"] // 2, dry["steps"] - 1}:
        found = as_json("inspect", tmp_path, *flags(RUNS[name]), "--step", step)["step"]
        assert named(found) == [batches[step] if step < len(batches) else [] for batches in ranks]
        for draw in found["batches"][0]["records"]:
            assert sum(SIZES[: int(draw["shard"][5:10])]) + draw["place"] == draw["id"]


@pytest.mark.parametrize("format", ["tfrecord", "parquet"])
def test_shards_in_place(tmp_path, serve, format):
    numbered(tmp_path, SIZES, format, filler_bytes=300)
    shutil.rmtree(tmp_path / "_shardstream")
    assert "requests" not in compare(serve(tmp_path, "s3"), RUNS["windows"])[0]["estimates"]


def test_loose_files(tmp_path, serve):
    for number in range(61):
        (tmp_path / f"{number}.bin").write_bytes(bytes(500))
    assert "requests" not in compare(serve(tmp_path, "s3"), RUNS["padded"], files=True)[0]["estimates"]


@pytest.mark.parametrize("format", ["tfrecord", "parquet"])
def test_units_read_front_to_back_are_estimates(tmp_path, serve, format):
    if format == "tfrecord":
        numbered(tmp_path, [3000, 3000], filler_bytes=1000, compression="gzip")
    else:
        numbered(tmp_path / "small", [6000], format, filler_bytes=1000)
        pq.write_table(pq.read_table(tmp_path / "small" / "part-00000.parquet"), tmp_path / "one.parquet")
        shutil.rmtree(tmp_path / "small")
    run = RUNS["windows"] | {"world_size": 3, "buffer_bytes": 2**21}
    dry, _ = compare(serve(tmp_path, "s3"), run, slack=0.3)
    assert "requests" in dry["estimates"]


def test_it_reads_only_the_manifest(tmp_path, serve):
    numbered(tmp_path, SIZES)
    server = serve(tmp_path)
    shown = text("inspect", server.url, *flags(RUNS["padded"]))
    assert "steps 8 a rank; the last batch holds 27" in shown and "0 dropped, 1 padded" in shown
    assert "(pad)" in text("inspect", server.url, *flags(RUNS["padded"]), "--step", 7)
    assert all("manifest" in request.path for request in server.log)


def test_steps_after_an_elastic_resume(tmp_path):
    data, saved = numbered(tmp_path / "data", SIZES), tmp_path / "state.json"
    before = {"world_size": 3, "workers": 2, "batch_size": 20, "shuffle": True, "seed": 5, "epoch": 2}
    loader = next(loaders(data, None, **before))
    seen = [batch["__id__"].tolist() for _, batch in zip(range(7), loader, strict=False)]
    saved.write_text(json.dumps(loader.state_dict()))
    earlier = as_json("inspect", data, "--checkpoint", saved, "--step", -2, "--rank", 0)["step"]
    assert [id for id, _ in named(earlier)[0]] == seen[5]

    after = {"world_size": 2, "workers": 0, "batch_size": 33}
    ranks = []
    for loader in loaders(data, None, **before | after):
        loader.load_state_dict(json.loads(saved.read_text()))
        ranks.append(drain(loader))
    for step in (0, len(ranks[0]) - 1):
        found = as_json("inspect", data, "--checkpoint", saved, *flags(after), "--step", step)
        assert named(found["step"]) == [batches[step] for batches in ranks]
    assert (found["dry_run"]["steps"], found["dry_run"]["padded"]) == (len(ranks[0]), 1)
    assert "checkpoint's seed is 5" in text("inspect", data, "--checkpoint", saved, "--seed", 6, code=1)
    saved.write_bytes(b"PK\x03\x04\x80")
    assert "json.dump" in text("inspect", data, "--checkpoint", saved, code=1)


def test_sampled_lanes_come_close_to_all_lanes(tmp_path, monkeypatch):
    numbered(tmp_path, [5000] * 4, filler_bytes=100)
    words = "inspect", tmp_path, "--world-size=8", "--workers=4", "--batch-size=16", "--shuffle"
    whole = as_json(*words)["dry_run"]
    monkeypatch.setattr(dryrun, "MAX_SIMULATED_RECORDS", 10_000)
    sampled = as_json(*words)["dry_run"]
    assert (whole["played_lanes"], sampled["played_lanes"]) == (32, 8)
    for name in ("bytes", "requests", "memory_bytes", "blocks_a_window"):
        assert name in sampled["estimates"] and sampled[name] == pytest.approx(whole[name], rel=0.1)
    assert "from playing 8 of 32 workers" in text(*words)


def test_the_start_of_a_lane_comes_close_to_all_of_it(tmp_path, monkeypatch):
    numbered(tmp_path, [2000] * 8, "parquet", filler_bytes=100)
    words = "inspect", tmp_path, "--batch-size=16", "--shuffle", "--buffer-bytes=256KB"
    whole = as_json(*words)["dry_run"]
    monkeypatch.setattr(dryrun, "MAX_SIMULATED_WINDOWS", 4)
    sampled = as_json(*words)["dry_run"]
    assert sampled["played_share"] < 0.5
    for name in ("bytes", "requests", "windows_a_lane"):
        assert sampled[name] == pytest.approx(whole[name], rel=0.1)


def test_ten_billion_records(tmp_path):
    segments = (Segment(10**6, 64, 10**9),)
    shards = [Shard(f"{number}.tfrecord", 10**6, 10**9, segments, "0" * 16, index="0" * 16) for number in range(10**4)]
    path = Path(tmp_path, manifest_path(1))
    path.parent.mkdir()
    path.write_bytes(encode_manifest(Manifest.of("tfrecord", (Column("n", pa.int64()),), shards)))
    words = "--world-size=512", "--workers=8", "--batch-size=100", "--shuffle", "--step=190000", "--rank=511"
    found = as_json("inspect", tmp_path, *words)
    dry = found["dry_run"]
    assert (dry["steps"], dry["padded"], len(named(found["step"])[0])) == (195_313, 0, 100)
    assert dry["bytes"] == pytest.approx(10**13, rel=0.05)
    assert dry["memory_bytes"] == pytest.approx(256 * 2**20, rel=0.1)
