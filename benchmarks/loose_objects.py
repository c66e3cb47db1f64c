"""Loose objects at 30 ms a request: `Files` against fetching one at a time, and listing against paging.

    python -m benchmarks.loose_objects

The server runs on loopback, in another process. Each figure is the median of runs in which the two sides take turns.
"""

import argparse
import hashlib
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tests.support.loopback import stay_on_loopback
from tests.support.servers import server_process

LATENCY = 0.03
OBJECT_BYTES = 10_000
OBJECTS = 4_000
OBJECTS_ONE_AT_A_TIME = 40
KEY_STYLES = {
    "numbered": lambda number: f"img_{number:07d}.jpg",
    "hashed": lambda number: hashlib.sha256(str(number).encode()).hexdigest()[:32] + ".jpg",
}


def in_turn(ours: Callable[[], int], theirs: Callable[[], int], runs: int) -> dict[str, float]:
    """Items a second of each side, which returns how many it handled. Both have been run once before."""
    rates: tuple[list[float], list[float]] = [], []
    for _ in range(runs):
        for side, taken in zip((ours, theirs), rates, strict=True):
            began = time.perf_counter()
            taken.append(side() / (time.perf_counter() - began))
    rate, baseline = map(statistics.median, rates)
    return {"rate": round(rate), "baseline": round(baseline), "ratio": round(rate / baseline, 2)}


def streaming(folder: Path, protocol: str, runs: int) -> dict[str, float]:
    from shardstream import Files, ShardedIterableDataset, StreamLoader
    from shardstream.storage import Store

    with server_process(folder, protocol, latency=LATENCY) as (url, options):
        dataset = ShardedIterableDataset(Files(url), batch_size=64, shuffle=True, storage_options=options)
        loader, store = StreamLoader(dataset), Store(url, options)
        paths = [entry.path for entry in store.list()[:OBJECTS_ONE_AT_A_TIME]]

        def epoch() -> int:
            return sum(len(batch["data"]) for batch in loader)

        if epoch() != OBJECTS:
            raise RuntimeError("the epoch lost objects")
        return in_turn(epoch, lambda: len([store.read(path) for path in paths]), runs)


def listing(folder: Path, protocol: str, style: str, count: int, runs: int) -> dict[str, float]:
    """The baseline is the same client held to one request at a time, which is faster than gcsfs's or s3fs's `find`."""
    from shardstream.storage import Store

    keys = sorted(map(KEY_STYLES[style], range(count)))
    (folder / "keys.txt").write_text("".join(f"flat/{key}\n" for key in keys))
    with server_process(folder, protocol, latency=LATENCY, listing=folder / "keys.txt") as (url, options):
        parallel, paged = Store(f"{url}/flat", options), Store(f"{url}/flat", {**options, "max_requests": 1})
        if [entry.path for entry in parallel.list()] != keys:
            raise RuntimeError("the listing is wrong")
        requests = parallel.counters()["requests"]
        return in_turn(lambda: len(parallel.list()), lambda: len(paged.list()), runs) | {"requests": requests}


def main(runs: int = 5) -> dict[str, dict[str, float]]:
    stay_on_loopback()
    figures = {}

    def report(name: str, found: dict[str, float]) -> None:
        figures[name] = found
        print(f"{name:40} {json.dumps(found)}", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        objects = Path(scratch, "objects")
        objects.mkdir()
        generator = random.Random(0)
        for number in range(OBJECTS):
            (objects / KEY_STYLES["numbered"](number)).write_bytes(generator.randbytes(OBJECT_BYTES))
        for protocol in ("gs", "s3"):
            report(f"stream 10 KB objects, {protocol}", streaming(objects, protocol, runs))
            for style in KEY_STYLES:
                report(f"list 200,000 {style} keys, {protocol}", listing(Path(scratch), protocol, style, 200_000, runs))
            report(f"list 1,000 keys, {protocol}", listing(Path(scratch), protocol, "numbered", 1_000, 5 * runs))
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=5)
    main(parser.parse_args().runs)
