"""What the training side takes from torch, with stand-ins where it is not installed. `torch` is then None."""

from __future__ import annotations

from typing import TYPE_CHECKING, Generic, TypeVar

try:
    import torch
    from torch.utils.data import Dataset, IterableDataset, get_worker_info
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    if not TYPE_CHECKING:
        torch = None

        class Dataset(Generic[TypeVar("Record")]):
            """The base of our datasets."""

        IterableDataset = Dataset

        def get_worker_info() -> None:
            return None


__all__ = ["Dataset", "IterableDataset", "get_worker_info", "torch"]
