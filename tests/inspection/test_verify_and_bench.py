import pytest

from shardstream import StreamLoader
from shardstream.tools import bench
from tests.inspection.commands import ESCAPES, as_json, run, text
from tests.support.datasets import numbered


@pytest.mark.parametrize("format", ["tfrecord", "parquet"])
def test_verify_lists_all_damage_and_strays(tmp_path, format):
    numbered(tmp_path, [100] * 4, format, filler_bytes=100)
    (tmp_path / f"left{ESCAPES}.{format}").write_bytes(b"over")
    sound = run("verify", tmp_path)
    assert "stray: left\\x1b[2J" in sound.stdout and "OK: " in sound.stdout and "400 records" in sound.stdout
    assert "verifying: 100%" in sound.stderr

    flipped = tmp_path / f"part-00001.{format}"
    data = bytearray(flipped.read_bytes())
    data[len(data) // 2] ^= 1
    flipped.write_bytes(data)
    assert "No record was read" in text("verify", tmp_path, "--quick")
    (tmp_path / f"part-00003.{format}").unlink()
    shown = text("verify", tmp_path, code=1)
    assert "DAMAGED" in shown and flipped.name in shown and f"part-00003.{format}: the shard is missing" in shown
    quick = as_json("verify", tmp_path, "--quick", code=1)
    assert (quick["ok"], len(quick["damage"]), len(quick["strays"])) == (False, 1, 1)


def test_bench_counts_what_the_server_sent(tmp_path, serve):
    numbered(tmp_path, [300, 200], filler_bytes=100)
    server = serve(tmp_path)
    found = as_json("bench", server.url, "--batch-size", 64, "--workers", 2, "--step-time", 0, "--epochs", 2)
    assert [(epoch["epoch"], epoch["steps"], epoch["records"]) for epoch in found["epochs"]] == [
        (0, 8, 500),
        (1, 8, 500),
    ]
    reads = [request for request in server.log if "manifest" not in request.path]
    assert sum(epoch["requests"] for epoch in found["epochs"]) == len(reads)
    assert sum(epoch["bytes"] for epoch in found["epochs"]) == sum(request.bytes for request in reads)


def test_bench_arithmetic_on_a_scripted_clock(tmp_path, monkeypatch):
    class Clock:
        now = 0.0

        def perf_counter(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    clock, next_batch = Clock(), StreamLoader._next_batch
    monkeypatch.setattr(bench, "time", clock)
    monkeypatch.setattr(StreamLoader, "_next_batch", lambda *args: (clock.sleep(1), next_batch(*args))[1])
    words = "bench", numbered(tmp_path, [100]), "--batch-size", 10, "--step-time", 3, "--steps", 4, "--epochs", 2
    found = as_json(*words)
    assert (found["first_batch_seconds"], found["wait_share"]) == (1, 0.25)
    assert [(epoch["seconds"], epoch["records_per_second"]) for epoch in found["epochs"]] == [(16, 2.5)] * 2
    assert "The GPU would wait 25.0% of the time" in text(*words)
    assert "step time" in text("bench", tmp_path, "--step-time", "nan", code=2)
