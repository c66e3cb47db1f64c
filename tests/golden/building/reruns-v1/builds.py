"""The builds in this folder, as release 0.1.0 ran them. An unfinished one has had the first of two machines."""

import os
from pathlib import Path

import shardstream

LAB = {"a": 3}
RECORDS = [{"n": n} for n in range(4)]


def labelled(row):
    return {"n": row["n"] + LAB["a"]}


def run(name, out, **options):
    """From this folder. The files' path and time are part of a plan, so they are made the same in every copy."""
    for path in Path("days").glob("*/*"):
        os.utime(path, (0, 0))
    source = "/proc/self/cwd/days" if name == "partitions" else RECORDS
    transform = {"file": "prepare.py:double", "callable": labelled}.get(name)
    return shardstream.build(source, out, transform=transform, task_size="0.01KB", workers=1, **options)
