"""How a build scales: a worker's memory with the input's size, speed with workers, and planning with files.

    python benchmarks/build_scaling.py [memory] [workers] [planning]

Each figure is a ratio within one run, or a peak of resident memory. Every build runs in a fresh process.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

# VmHWM starts afresh in a new program, whereas getrusage would report the peak of the parent that started it.
MEASURED_BUILD = """
import json, re, sys, shardstream
shardstream.build(**json.loads(sys.argv[1]))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
TRANSFORMS = """
def same(record):
    return record

def heavy(record):
    total = 0
    for number in range(100_000):
        total += number * number % 7
    return {"n": record["n"], "total": total}
"""


def measured_build(folder: Path, **arguments) -> tuple[float, float]:
    """The seconds that a build takes, start-up included, and its first process's peak memory in MB."""
    out = folder / "out"
    started = time.perf_counter()
    command = [sys.executable, "-c", MEASURED_BUILD, json.dumps({"out": str(out), **arguments})]
    peak = int(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout) / 1024
    seconds = time.perf_counter() - started
    shutil.rmtree(out)
    return seconds, peak


def write_blobs(path: Path, megabytes: int) -> str:
    random = np.random.default_rng(0)
    with pq.ParquetWriter(path, pa.schema({"blob": pa.binary()}), compression="none") as writer:
        for _ in range(megabytes // 4):
            writer.write_table(pa.table({"blob": [random.bytes(8192) for _ in range(512)]}))
    return str(path)


def memory(folder: Path, megabytes: int = 200) -> dict[str, float]:
    """With workers=1 the measured process is the worker."""
    cases = {"plain": {}, "transform": {"transform": f"{folder}/transforms.py:same"}, "shuffle": {"shuffle": True}}
    figures = {}
    for scale in (1, 10):
        source = write_blobs(folder / "blobs.parquet", scale * megabytes)
        for name, arguments in cases.items():
            figures[f"{name}_{scale}x_mb"] = measured_build(folder, source=source, workers=1, **arguments)[1]
    return figures | {f"{name}_ratio": figures[f"{name}_10x_mb"] / figures[f"{name}_1x_mb"] for name in cases}


def workers(folder: Path, records: int = 8000, rounds: int = 3) -> dict[str, float]:
    source = folder / "numbers.jsonl"
    source.write_text("".join(f'{{"n": {n}}}\n' for n in range(records)))
    arguments = {"source": str(source), "transform": f"{folder}/transforms.py:heavy"}
    pairs = [[measured_build(folder, workers=count, **arguments)[0] for count in (1, 2)] for _ in range(rounds)]
    one, two = map(statistics.median, zip(*pairs, strict=True))
    return {"one_worker_s": one, "two_workers_s": two, "speedup": statistics.median(a / b for a, b in pairs)}


def planning(folder: Path, files: int = 1_000_000) -> dict[str, float]:
    """One machine of a large array job: it lists, stores the whole plan, and runs a single task."""
    source = folder / "files"
    for number in range(files):
        path = source / f"class-{number // 1000:04}" / f"image-{number:07}.bin"
        if number % 1000 == 0:
            path.parent.mkdir(parents=True)
            first = path
            first.write_bytes(b"\0x")
        else:
            path.hardlink_to(first)
    arguments = {"input_format": "files", "label_from_folder": True, "task_index": 0, "task_count": 100_000}
    seconds, peak = measured_build(folder, source=str(source), workers=1, **arguments)
    return {"files": files, "seconds": seconds, "peak_mb": peak}


BENCHMARKS = {"memory": memory, "workers": workers, "planning": planning}


def main(names=tuple(BENCHMARKS)) -> dict[str, dict[str, float]]:
    figures = {}
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "transforms.py").write_text(TRANSFORMS)
            figures[name] = BENCHMARKS[name](Path(folder))
        print(f"{name}: " + ", ".join(f"{key} {value:,.2f}" for key, value in figures[name].items()), flush=True)
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="|".join(BENCHMARKS))
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"unknown benchmark {unknown.pop()!r}")
    main(names)
