"""What launchers and loaders that wrap ours leave to be seen, in the environment or on the call stack."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

# For each launcher, the variables that hold a process's number and the count of processes.
_LAUNCHERS = (
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # a batch script has SLURM_NTASKS too, but is one process
    ("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MVAPICH", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("MPI", "PMI_RANK", "PMI_SIZE"),
    ("Horovod", "HOROVOD_RANK", "HOROVOD_SIZE"),
    ("jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    ("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ("PALS", "PALS_RANKID", "PALS_LOCAL_SIZE"),
    ("PMIx", "PMIX_RANK", "PMIX_SIZE"),
    ("a launcher", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("a launcher", "NODE_RANK", "NNODES"),
)
_STOCK_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader")


def other_processes() -> str | None:
    """The sign, if there is one, that this process is one of several. They may be ranks, or separate jobs."""
    for launcher, *names in _LAUNCHERS:
        number, count = (os.environ.get(name, "").strip() for name in names)
        if number.isdecimal() and (int(number) > 0 or (count.isdecimal() and int(count) > 1)):
            shown = ", ".join(f"{name}={os.environ[name].strip()}" for name in names if name in os.environ)
            return f"{launcher} has started several processes ({shown})"
    jax_started = getattr(sys.modules.get("jax.distributed"), "is_initialized", lambda: False)()
    if jax_started and (processes := sys.modules["jax"].process_count()) > 1:
        return f"JAX runs on {processes} processes (see jax.process_index())"
    return None


def callers_in(*modules: str) -> Iterator[FrameType]:
    """The frames on this thread's stack that run code of those modules. A forked process keeps its parent's."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in modules:
            yield frame
        frame = frame.f_back


class StockSettings(NamedTuple):
    """What a DataLoader does not tell its dataset."""

    in_order: bool = True
    prefetch_factor: int = 2


def stock_settings() -> StockSettings | None:
    """Those of the DataLoader that is starting a worker, or that has forked this one."""
    for frame in callers_in(*_STOCK_LOADERS):
        if hasattr(loader := frame.f_locals.get("loader"), "prefetch_factor"):
            return StockSettings(bool(getattr(loader, "in_order", True)), getattr(loader, "prefetch_factor", 0) or 0)
    return None
