"""Moving batches to the trainer's device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from shardstream.errors import UsageError
from shardstream.training.outputs import map_tensors
from shardstream.training.pytorch import torch


def parse_device(device: Any) -> torch.device | None:
    try:
        return None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(
            f"device is {device!r}, which torch does not know. Write 'cuda', 'cuda:0' or 'cpu'."
        ) from error


def resolve(device: torch.device | None) -> torch.device | None:
    """Name the GPU that a bare "cuda" means to the calling thread. Other threads would take it for the first."""
    if device is None or device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise UsageError(f"device is '{device}', but torch finds no CUDA device here. Use device='cpu' or None.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def pinner(target: torch.device | None, pin_memory: bool) -> Callable[[Any], Any] | None:
    """What puts a batch in page-locked memory, if it is on its way to a GPU or that was asked for."""
    on_gpu = target is not None and target.type == "cuda"
    if not (on_gpu or (pin_memory and torch.cuda.is_available())):
        return None
    gpu = target if on_gpu else resolve(torch.device("cuda"))

    def pin(batch: Any) -> Any:
        with torch.cuda.device(gpu):  # or pinning would make a context on GPU 0 in every rank
            return _pin_object(batch) if _pins_itself(batch) else map_tensors(batch, _pin, _pin_object)

    return pin


def _pin(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory() if tensor.device.type == "cpu" else tensor


def _pins_itself(item: Any) -> bool:
    return hasattr(item, "pin_memory") and not isinstance(item, torch.Tensor)


def _pin_object(item: Any) -> Any:
    return item.pin_memory() if _pins_itself(item) else item


def moved(batches: Iterator[Any], device: torch.device | None) -> Iterator[Any]:
    if device is None or device.type == "cpu":
        return batches
    if device.type == "cuda":
        return _moved_ahead(batches, device)
    return (map_tensors(batch, lambda tensor: tensor.to(device), _mover(device)) for batch in batches)


def _mover(device: torch.device) -> Callable[[Any], Any]:
    """An object of the user's own moves itself. Its tensors are out of reach, so it cannot use the side stream."""

    def move(item: Any) -> Any:
        result = item.to(device) if callable(getattr(item, "to", None)) else None
        return item if result is None else result

    return move


def _moved_ahead(batches: Iterator[Any], gpu: torch.device) -> Iterator[Any]:
    """Copy each batch on a side stream while the one before it is being trained on."""
    side = torch.cuda.Stream(gpu)
    ahead: tuple[Any, Any] | None = None
    failure: Exception | None = None
    while True:
        try:
            batch = next(batches)
        except StopIteration:
            break
        except Exception as error:  # it belongs after the batch that is already on its way
            failure = error
            break
        with torch.cuda.stream(side):
            # torch's pinned allocator keeps the source from being reused until this copy has finished.
            copied = map_tensors(batch, lambda tensor: tensor.to(gpu, non_blocking=True))
        previous, ahead = ahead, (copied, side.record_event())
        if previous is not None:
            yield _hand_over(*previous, gpu)
    if ahead is not None:
        yield _hand_over(*ahead, gpu)
    if failure is not None:
        raise failure


def _hand_over(batch: Any, copied: Any, gpu: torch.device) -> Any:
    current = torch.cuda.current_stream(gpu)
    current.wait_event(copied)

    def claim(tensor: torch.Tensor) -> torch.Tensor:
        # The memory belongs to the side stream, which could otherwise reuse it while the trainer's kernels read it.
        tensor.record_stream(current)
        return tensor

    return map_tensors(batch, claim, _mover(gpu))
