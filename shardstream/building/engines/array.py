"""Array jobs: machine I of N runs every N-th task. The scheduler says which machine this is."""

from __future__ import annotations

import os

from shardstream.errors import UsageError
from shardstream.runtime.arguments import whole_number

INDEX_VARIABLES = (
    "SLURM_ARRAY_TASK_ID",
    "JOB_COMPLETION_INDEX",  # Kubernetes, completionMode: Indexed
    "BATCH_TASK_INDEX",  # Google Batch
    "CLOUD_RUN_TASK_INDEX",
    "AWS_BATCH_JOB_ARRAY_INDEX",
)


def find_share(index: int | None, count: int | None) -> tuple[int, int]:
    """This machine's index, and the number of machines.

    The count is never taken from the scheduler: Slurm's is that of the indexes submitted, as in `--array=2,5,9`.
    """
    if count is None:
        if index is not None:
            raise UsageError("--task-index needs --task-count, the number of machines in the array job.")
        return 0, 1
    count = whole_number("--task-count", count, 1)
    name, index = (
        ("--task-index", whole_number("--task-index", index)) if index is not None else _index_from_scheduler(count)
    )
    if index >= count:
        raise UsageError(f"{name} is {index}, but with --task-count {count} the indexes run from 0 to {count - 1}.")
    return index, count


def _index_from_scheduler(count: int) -> tuple[str, int]:
    found = {name: os.environ[name].strip() for name in INDEX_VARIABLES if os.environ.get(name)}
    if not found and count == 1:
        return "--task-index", 0
    if not found:
        raise UsageError(f"--task-count needs --task-index, or one of these variables: {', '.join(INDEX_VARIABLES)}.")
    name, text = next(iter(found.items()))
    if len(set(found.values())) > 1 or not (text.isdecimal() and len(text) < 10):
        shown = " and ".join(f"{name}={text}" for name, text in found.items())
        raise UsageError(f"this machine's index cannot be told from {shown}. Give --task-index.")
    highest = os.environ.get("SLURM_ARRAY_TASK_MAX", "")
    if name == "SLURM_ARRAY_TASK_ID" and highest.isdecimal() and int(highest) >= count:
        raise UsageError(
            f"this Slurm array runs up to {highest}. With --task-count {count}, use --array=0-{count - 1}."
        )
    return name, int(text)
